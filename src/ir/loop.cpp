#include "ir/loop.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tutti {
namespace {

/// Whether a cast from `narrow` to `wide` and back changes nothing.
bool holds_exactly(DType wide, DType narrow) {
  return wide == arithmetic_dtype(narrow) || narrow == DType::kBool || (wide == DType::kDouble && is_floating(narrow));
}

class Rebuilder {
 public:
  Rebuilder(const Loop& loop, std::span<const int> replaced)
      : loop_(loop),
        replaced_(replaced),
        ids_(loop.terms.size(), -1),
        result_{.sizes = loop.sizes, .outer = loop.outer} {}

  Loop run() && {
    result_.terms.reserve(loop_.terms.size());
    for (const Store& store : loop_.stores) result_.stores.push_back({visit(store.term), store.index, store.access});
    return std::move(result_);
  }

 private:
  int visit(int id) {
    if (!replaced_.empty() && replaced_[id] >= 0) return visit(replaced_[id]);
    if (ids_[id] >= 0) return ids_[id];
    TypedTerm term = loop_.terms[id];
    // A cast that is undone would be left behind unused.
    if (term.opcode == Opcode::kCast) {
      int source = term.operands[0];
      while (!replaced_.empty() && replaced_[source] >= 0) source = replaced_[source];
      const TypedTerm& widening = loop_.terms[source];
      if (widening.opcode == Opcode::kCast && loop_.terms[widening.operands[0]].dtype == term.dtype &&
          holds_exactly(widening.dtype, term.dtype)) {
        return ids_[id] = visit(widening.operands[0]);
      }
    }
    for (int i = 0; i < arity(term.opcode); ++i) term.operands[i] = visit(term.operands[i]);
    return ids_[id] = result_.add(std::move(term));
  }

  const Loop& loop_;
  std::span<const int> replaced_;
  std::vector<int> ids_;
  Loop result_;
};

}  // namespace

int Loop::add(TypedTerm term) {
  const int first = term.operands[0];
  if (term.opcode == Opcode::kCopy || (term.opcode == Opcode::kCast && terms[first].dtype == term.dtype) ||
      (term.is_reduction() && dims_of(term.access) == 0)) {
    return first;
  }
  const auto found = std::ranges::find(terms, term);
  if (found != terms.end()) return static_cast<int>(found - terms.begin());
  terms.push_back(std::move(term));
  return static_cast<int>(terms.size()) - 1;
}

bool Loop::has_row_reductions() const {
  return std::ranges::any_of(terms,
                             [&](const TypedTerm& term) { return term.is_reduction() && !reduces_columns(term); });
}

bool Loop::has_column_reductions() const {
  return std::ranges::any_of(terms, [&](const TypedTerm& term) { return reduces_columns(term); });
}

bool is_loop_dtype(DType dtype) {
  return is_floating(dtype) || dtype == DType::kBool || (dtype >= DType::kByte && dtype <= DType::kLong);
}

DType arithmetic_dtype(DType dtype) {
  return is_floating(dtype) || dtype == DType::kBool ? widened(dtype) : DType::kLong;
}

DimMask dims_of(const Access& access) {
  DimMask dims = 0;
  for (size_t dim = 0; dim < access.strides.size(); ++dim) dims |= DimMask{access.strides[dim] != 0} << dim;
  return dims;
}

Access in_strides(const Access& access, std::span<const int64_t> shape, std::span<const int64_t> strides) {
  const auto position_of = [&](int64_t element) {
    int64_t position = 0;
    for (size_t dim = shape.size(); dim-- > 0 && element != 0; element /= shape[dim])
      position += element % shape[dim] * strides[dim];
    return position;
  };
  Access real{position_of(access.offset), access.strides};
  for (int64_t& stride : real.strides) stride = position_of(stride);
  return real;
}

std::vector<DimMask> variation_of(const Loop& loop) {
  std::vector<DimMask> variation;
  variation.reserve(loop.terms.size());
  for (const TypedTerm& term : loop.terms) {
    DimMask dims = term.has_position() ? dims_of(term.access) : 0;
    for (const int operand : term.reads()) dims |= variation[operand];
    variation.push_back(term.is_reduction() ? dims & ~dims_of(term.access) : dims);
  }
  return variation;
}

bool is_needed_within(const Loop& loop, DimMask dims) {
  const std::vector<DimMask> variation = variation_of(loop);
  std::vector<bool> follows(loop.terms.size());
  for (size_t id = 0; id < follows.size(); ++id) {
    const TypedTerm& term = loop.terms[id];
    follows[id] = std::ranges::any_of(term.reads(), [&](int operand) { return follows[operand]; });
    if (follows[id] && (term.is_reduction() || (variation[id] & dims) != 0)) return true;
    follows[id] = follows[id] || (term.is_reduction() && dims_of(term.access) == dims);
  }
  return std::ranges::any_of(
      loop.stores, [&](const Store& store) { return follows[store.term] && (dims_of(store.access) & dims) != 0; });
}

Loop rebuilt(const Loop& loop, std::span<const int> replaced) { return Rebuilder(loop, replaced).run(); }

void reorder_dims(Loop& loop, std::span<const int> order) {
  const auto reorder = [&](Ints& values) {
    Ints ordered;
    ordered.reserve(order.size());
    for (const int dim : order) ordered.push_back(values[dim]);
    values = std::move(ordered);
  };
  reorder(loop.sizes);
  loop.for_each_access([&](Access& access) { reorder(access.strides); });
}

Ints structure_of(const Loop& loop) {
  Ints key;
  for (const TypedTerm& term : loop.terms) {
    key.insert(key.end(), {static_cast<int64_t>(term.opcode), static_cast<int64_t>(term.dtype)});
    key.insert(key.end(), term.reads().begin(), term.reads().end());
    if (term.opcode == Opcode::kLiteral) key.push_back(std::bit_cast<int64_t>(term.value));
    if (term.is_reduction()) key.push_back(loop.reduces_columns(term) ? 1 : 0);
  }
  for (const Store& store : loop.stores) key.push_back(-1 - store.term);
  return key;
}

const char* shape_name(const Loop& loop) {
  const bool rows = loop.has_row_reductions();
  const bool columns = loop.has_column_reductions();
  return rows ? (columns ? "row_column" : "row") : (columns ? "column" : "pointwise");
}

std::string to_text(const Loop& loop) {
  return shape_name(loop) + (" " + to_text(loop.sizes)) + ", " + std::to_string(loop.terms.size()) + " terms";
}

}  // namespace tutti
