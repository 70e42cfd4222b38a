#include "rules/signature.h"

namespace tutti {

int64_t Signature::size_of(const Dim& dim) const {
  int64_t size = 1;
  for (const int factor : dim) size *= factors[factor].size;
  return size;
}

Shape Signature::shape_of(const Dims& dims) const {
  Shape shape;
  shape.reserve(dims.size());
  for (const Dim& dim : dims) shape.push_back(size_of(dim));
  return shape;
}

std::optional<Axis> Signature::axis_of(const Dims& dims, const Cut& cut) const {
  int64_t outer = 1;
  for (const int factor : dims[cut.dim]) {
    const int64_t size = factors[factor].size;
    if (size == 0 || cut.outer % outer != 0) break;
    const int64_t within = cut.outer / outer;
    if (size % (within * cut.size) == 0) {
      if (factors[factor].split != Split::kAny) break;
      return Axis{factor, within, cut.size, size / (within * cut.size)};
    }
    outer *= size;
  }
  return std::nullopt;
}

std::optional<Cut> Signature::cut_of(const Dims& dims, const Axis& axis) const {
  for (int dim = 0; dim < std::ssize(dims); ++dim) {
    int64_t outer = 1;
    for (const int factor : dims[dim]) {
      if (factor == axis.factor) {
        outer *= axis.outer;
        if (outer == 0) return std::nullopt;
        return Cut{dim, outer, axis.size, size_of(dims[dim]) / (outer * axis.size)};
      }
      outer *= factors[factor].size;
    }
  }
  return std::nullopt;
}

void Signature::write_sizes(Node& node) const {
  for (const SizeArg& arg : size_args) {
    const ArgValue* value = node.find(arg.name);
    if (value == nullptr) continue;
    if (std::holds_alternative<int64_t>(*value)) {
      node.set(arg.name, size_of(arg.dims.front()));
    } else {
      node.set(arg.name, shape_of(arg.dims));
    }
  }
}

}  // namespace tutti
