#include "rules/call_view.h"

namespace tutti {

void require(bool condition) {
  if (!condition) throw Declined{};
}

int wrap_dim(int64_t dim, int rank) {
  require(dim >= -rank && dim < rank);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

Ints CallView::integers(std::string_view name) const {
  if (!has(name)) return {};
  if (const auto* one = std::get_if<int64_t>(node_.find(name))) return {*one};
  return get<Ints>(name);
}

Ints CallView::integers(std::string_view name, int count) const {
  Ints values = integers(name);
  if (values.size() == 1) values.resize(count, values.front());
  require(std::ssize(values) == count);
  return values;
}

double CallView::constant(std::string_view name, double otherwise) const {
  if (!has(name)) return otherwise;
  if (const auto* whole = std::get_if<int64_t>(node_.find(name))) return static_cast<double>(*whole);
  return get<double>(name);
}

int CallView::index_of(Tensor tensor) const {
  if (tensor.name == nullptr) return tensor.index;
  return has(tensor.name) ? get<Operand>(tensor.name).index : -1;
}

const Type& CallView::type(Tensor tensor) const {
  const int index = index_of(tensor);
  require(index >= 0);
  return operands_[index];
}

}  // namespace tutti
