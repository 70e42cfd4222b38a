// Sums, means, norms and moments.
#include <algorithm>
#include <cmath>

#include "rules/families.h"

namespace tutti {
namespace {

using Expr = Terms::Expr;

/// Runs the loop over `self`, and returns the dimensions that `dim` names. None at all means every one.
Ints reduce_self(Terms& t) {
  t.run_over(t.shape("self"));
  if (t.rank("self") == 0) return {};
  Ints dims = t.integers("dim");
  for (int64_t& dim : dims) dim = wrap_dim(dim, t.rank("self"));
  std::ranges::sort(dims);
  return dims.empty() ? t.other_dims({}) : dims;
}

template <bool kMean>
Expr total(Terms& t) {
  const Ints dims = reduce_self(t);
  const Expr sum = t.sum(t.as("self", t.result_type(0).dtype), dims);
  return t.give(0, kMean ? sum / t.argument(t.count(dims)) : sum, t.other_dims(dims));
}

template <bool kLeast>
Expr extreme(Terms& t) {
  const Ints dims = reduce_self(t);
  const Expr largest = t.reduce(Opcode::kLargest, kLeast ? -t["self"] : t["self"], dims);
  return t.give(0, kLeast ? -largest : largest, t.other_dims(dims));
}

/// Without `kRoot`, the norm to the power of its order.
template <bool kRoot>
Expr vector_norm(Terms& t) {
  const Ints dims = reduce_self(t);
  const double order = t.constant(t.has("p") ? "p" : "ord", 2);
  const Expr self = t["self"];
  require(order == 1 || order == 2 || (kRoot && order == INFINITY));
  // The square of one element might overflow for nothing.
  if (kRoot && t.count(dims) == 1) return t.give(0, t.apply(Opcode::kAbs, self), t.other_dims(dims));
  const Expr norm = t.reduce(order == INFINITY ? Opcode::kLargest : Opcode::kSum,
                             order == 2 ? self * self : t.apply(Opcode::kAbs, self), dims);
  return t.give(0, kRoot && order == 2 ? t.apply(Opcode::kSqrt, norm) : norm, t.other_dims(dims));
}

/// Where one of the count, the mean and the sum of squared deviations lies, beside the others.
Access moment(const Terms& t, const Ints& kept, int which) {
  Access access = t.access_along(kept);
  access.offset = which * static_cast<int64_t>(t.count(kept));
  return access;
}

/// In one pass. A double holds the square of a float exactly, so the subtraction loses no digit that the data has.
Expr moments(Terms& t) {
  require(widened(t.type("self").dtype) == DType::kFloat);
  const Ints dims = reduce_self(t);
  const Ints kept = t.other_dims(dims);
  const Expr self = t["self"];
  const Expr count = t.argument(t.count(dims));
  const Expr sum = t.sum(self, dims);
  const Expr mean = sum / count;
  t.store(0, count, moment(t, kept, 0));
  t.store(0, mean, moment(t, kept, 1));
  return t.store(0, t.apply(Opcode::kMax, t.sum(self * self, dims) - sum * mean, t.number(0)), moment(t, kept, 2));
}

/// Runs the loop over what `self` has moments of.
Ints over_moments(Terms& t) {
  t.run_over({t.shape("self").begin() + 1, t.shape("self").end()});
  return t.other_dims({});
}

Expr merge_moments(Terms& t) {
  const Ints all = over_moments(t);
  const auto own = [&](int which) { return t.load("self", moment(t, all, which)); };
  const auto other = [&](int which) { return t.load("other", moment(t, all, which)); };
  const Expr count = own(0) + other(0);
  const Expr gap = other(1) - own(1);
  const Expr shift = gap * other(0) / count;
  t.store(0, count, moment(t, all, 0));
  t.store(0, own(1) + shift, moment(t, all, 1));
  return t.store(0, own(2) + other(2) + gap * shift * own(0), moment(t, all, 2));
}

/// In one pass, about the first mean, which is near enough to the others to lose no digits.
Expr reduce_moments(Terms& t) {
  Shape sizes = t.shape("self");
  sizes.erase(sizes.begin() + 1);
  t.run_over(sizes);
  const Ints kept = t.other_dims({0});
  const auto of = [&](bool each, int which) {
    Access access = moment(t, kept, which);
    access.strides[0] = each ? 3 * static_cast<int64_t>(t.count(kept)) : 0;
    return t.load("self", access);
  };
  const Expr gap = of(true, 1) - of(false, 1);
  const Expr count = t.sum(of(true, 0), {0});
  const Expr gaps = t.sum(of(true, 0) * gap, {0});
  const Expr squares = t.sum(of(true, 2) + of(true, 0) * gap * gap, {0});
  t.store(0, count, moment(t, kept, 0));
  t.store(0, of(false, 1) + gaps / count, moment(t, kept, 1));
  return t.store(0, t.apply(Opcode::kMax, squares - gaps * gaps / count, t.number(0)), moment(t, kept, 2));
}

Expr mean_and_m2(Terms& t) {
  const Ints all = over_moments(t);
  t.give(0, t.load("self", moment(t, all, 1)), all);
  return t.give(1, t.load("self", moment(t, all, 2)), all);
}

}  // namespace

void add_reduction_formulas(RuleTable& table) {
  table.add_formula("sum sum.dim_IntList", total<false>);
  table.add_formula("mean mean.dim", total<true>);
  table.add_formula("max amax", extreme<false>);
  table.add_formula("min amin", extreme<true>);
  table.add_formula("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", vector_norm<true>);
  table.add_formula("tutti::power_sum", vector_norm<false>);
  table.add_formula("tutti::moments", moments);
  table.add_formula("tutti::merge_moments", merge_moments);
  table.add_formula("tutti::reduce_moments", reduce_moments);
  table.add_formula("tutti::mean_and_m2", mean_and_m2);
}

}  // namespace tutti
