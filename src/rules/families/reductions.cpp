// Ops that reduce some dimensions of one tensor.
#include <cmath>

#include "rules/families.h"

namespace tutti {
namespace {

/// For each dimension of `self`, whether the argument `dim` names it. No dimension at all means every one.
std::vector<bool> reduced_dims(const CallView& call) {
  const int rank = call.rank("self");
  const Ints named = call.integers("dim");
  std::vector<bool> reduced(rank, named.empty());
  if (rank == 0) return reduced;
  for (const int64_t dim : named) reduced[wrap_dim(dim, rank)] = true;
  return reduced;
}

/// Returns the dimensions of the result. Those that are reduced get `split`.
Dims reduce(Sketch& s, Split split) {
  const Dims in = s.take("self");
  const std::vector<bool> reduced = reduced_dims(s);
  Dims out;
  for (size_t dim = 0; dim < in.size(); ++dim) {
    if (!reduced[dim]) {
      out.push_back(in[dim]);
      continue;
    }
    s.limit(in[dim], split);
    if (s.flag("keepdim")) out.emplace_back();
  }
  return out;
}

/// Rounding each partial sum to 16 bits would lose more than another order of summation does.
Split sum_split(const Sketch& s) {
  const auto dtype = static_cast<DType>(s.integer("dtype", static_cast<int64_t>(s.type("self").dtype)));
  return widened(dtype) == dtype ? Split::kAny : Split::kRewritten;
}

Rewriter::Value wide_sum(Rewriter& r) {
  const DType dtype = r.result_type(0).dtype;
  return r.call("aten::sum.dim_IntList",
                {{"self", r.convert(r.input("self"), dtype)},
                 {"dim", r.integers("dim")},
                 {"keepdim", r.flag("keepdim")},
                 {"dtype", static_cast<int64_t>(widened(dtype))}},
                widened(dtype));
}

void rewrite_mean(Rewriter& r) {
  const int64_t count = r.type("self").numel() / r.result_type(0).numel();
  r.replace(0, r.divide(wide_sum(r), static_cast<double>(count)));
}

void vector_norm(Sketch& s) {
  const double order = s.constant("ord", 2);
  if (std::isinf(order)) return s.result(reduce(s, Split::kAny), order > 0 ? Reduce::kMax : Reduce::kMin);
  s.result(reduce(s, order > 0 && is_floating(s.type("self").dtype) ? Split::kRewritten : Split::kNever));
}

void rewrite_vector_norm(Rewriter& r) {
  const double order = r.constant("ord", 2);
  const auto powers =
      r.call("tutti::power_sum", {{"self", r.convert(r.input("self"), widened(r.result_type(0).dtype))},
                                  {"ord", order},
                                  {"dim", r.integers("dim")},
                                  {"keepdim", r.flag("keepdim")}});
  r.replace(0, r.call("aten::pow.Tensor_Scalar", {{"self", powers}, {"exponent", 1 / order}}));
}

void moments(Sketch& s) {
  s.result(Dims{s.fixed(3)} + reduce(s, Split::kAny), Reduce::kMoments);
  s.flops(3 * static_cast<double>(s.type("self").numel()));
}

void mean_and_m2(Sketch& s) {
  const Dims in = s.take("self");
  s.fix(in.front());
  s.result(part(in, 1, s.rank("self")));
  s.result(part(in, 1, s.rank("self")));
}

void merge_moments(Sketch& s) {
  const Dims dims = s.take("self");
  s.fix(dims.front());
  s.match("other", dims);
  s.result(dims);
}

}  // namespace

void add_reduction_rules(RuleTable& table) {
  table.add("sum sum.dim_IntList", {.sketch = [](Sketch& s) { s.result(reduce(s, sum_split(s))); },
                                    .rewrite = [](Rewriter& r) { r.replace(0, wide_sum(r)); },
                                    .any_strides = true});
  table.add("mean mean.dim", {.sketch = [](Sketch& s) { s.result(reduce(s, Split::kRewritten)); },
                              .rewrite = rewrite_mean,
                              .any_strides = true});
  table.add("linalg_vector_norm",
            {.sketch = vector_norm, .rewrite = rewrite_vector_norm, .constants = {"ord"}, .any_strides = true});
  table.add("tutti::power_sum", {.sketch = [](Sketch& s) { s.result(reduce(s, Split::kAny)); }, .any_strides = true});
  table.add("tutti::moments", {.sketch = moments, .any_strides = true});
  table.add("tutti::merge_moments", {.sketch = merge_moments, .any_strides = true});
  table.add("tutti::mean_and_m2", {.sketch = mean_and_m2, .any_strides = true});
}

}  // namespace tutti
