// Matmuls of matrices and vectors, and distances between all pairs of rows.
#include "rules/families.h"
#include "rules/families/shapes.h"

namespace tutti {
namespace {

/// `... m k, ... k n -> ... m n`
Dims describe_matmul(RuleBuilder& s, const char* left, const char* right, int rank) {
  const Dims a = s.take(left, rank);
  const Dim n = s.factor(s.size(right, -1));
  s.match(right, part(a, 0, rank - 2) + Dims{a.back(), n});
  s.compute_bound_flops(2 * s.numel_of(a + Dims{n}));
  const Dims out = part(a, 0, rank - 1) + Dims{n};
  s.result(out);
  return out;
}

void add_to(RuleBuilder& s, const Dims& result) {
  s.broadcast("self", result);
  s.addend("self");
}

/// `m k, k -> m`, and `k, k ->`
Dims multiply_vector(RuleBuilder& s, const char* left, const char* right, int rank) {
  const Dims a = s.take(left, rank);
  s.match(right, {a.back()});
  s.compute_bound_flops(2 * s.numel_of(a));
  const Dims out = part(a, 0, rank - 1);
  s.result(out);
  return out;
}

/// `b m k, b k n -> m n`
void add_summed_products(RuleBuilder& s) {
  const Dims a = s.take("batch1", 3);
  const Dim n = s.factor(s.size("batch2", -1));
  s.match("batch2", {a[0], a[2], n});
  s.compute_bound_flops(2 * s.numel_of(a + Dims{n}));
  add_to(s, {a[1], n});
  s.result({a[1], n});
}

void add_outer_product(RuleBuilder& s) {
  const Dims rows = s.take("vec1", 1);
  const Dims out = rows + s.take("vec2", 1);
  s.broadcast("self", out);
  s.result(out);
}

/// `... m k, ... n k -> ... m n`. Returns the dimensions of `x1` and of the distances.
std::pair<Dims, Dims> distance_dims(RuleBuilder& s) {
  const Dims first = take_planes(s, "x1", 1);
  const Dim n = s.factor(s.size("x2", -2));
  s.match("x2", part(first, 0, s.rank("x1") - 2) + Dims{n, first.back()});
  s.compute_bound_flops(3 * s.numel_of(first + Dims{n}));
  return {first, replaced(first, s.rank("x1") - 1, n)};
}

void distances_backward(RuleBuilder& s) {
  const auto [first, distances] = distance_dims(s);
  // The name differs between versions of PyTorch.
  s.match(s.has("grad") ? "grad" : "grad_output", distances);
  s.match("cdist", distances);
  s.result(first);
}

}  // namespace

void add_matmul_rules(RuleTable& table) {
  const auto add = [&](std::string_view names, void (*describe)(RuleBuilder&), WideSums sums = WideSums::kFromCopies) {
    table.add(names, {.describe = describe, .any_strides = true, .wide_sums = sums});
  };
  add("mm", [](RuleBuilder& s) { describe_matmul(s, "self", "mat2", 2); }, WideSums::kByOutDtype);
  add("bmm", [](RuleBuilder& s) { describe_matmul(s, "self", "mat2", 3); }, WideSums::kByOutDtype);
  add("addmm", [](RuleBuilder& s) { add_to(s, describe_matmul(s, "mat1", "mat2", 2)); }, WideSums::kByOutDtype);
  add("baddbmm", [](RuleBuilder& s) { add_to(s, describe_matmul(s, "batch1", "batch2", 3)); }, WideSums::kByOutDtype);
  add("addbmm", add_summed_products);
  add("mv", [](RuleBuilder& s) { multiply_vector(s, "self", "vec", 2); });
  add("addmv", [](RuleBuilder& s) { add_to(s, multiply_vector(s, "mat", "vec", 2)); });
  add("dot", [](RuleBuilder& s) { multiply_vector(s, "self", "tensor", 1); });
  add("vdot", [](RuleBuilder& s) { multiply_vector(s, "self", "other", 1); });
  add("addr", add_outer_product);
  table.add("_cdist_forward", {.describe = [](RuleBuilder& s) { s.result(distance_dims(s).second); }});
  table.add("_cdist_backward", {.describe = distances_backward});
}

}  // namespace tutti
