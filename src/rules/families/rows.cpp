// Ops that scan, sort or otherwise need each row along one dimension whole.
#include "rules/families.h"
#include "rules/families/shapes.h"

namespace tutti {
namespace {

void values_and_indices(RuleBuilder& s, const Dims& dims) {
  s.result(dims);
  s.result(dims);
}

void top_k(RuleBuilder& s) {
  const int along = named_dim(s, "self");
  const Dims in = take_rows(s, "self");
  values_and_indices(s, replaced(in, along, s.fixed(s.integer("k"))));
}

void cross(RuleBuilder& s) {
  const Dims dims = s.broadcast_all();
  require(s.rank("self") == s.rank("other"));
  s.fix(dims[named_dim(s, "self")]);
  s.result(dims);
}

/// A row is the values and then their gates. Returns the dimensions of `self`, and of one such half.
std::pair<Dims, Dims> gated_dims(RuleBuilder& s) {
  const int along = named_dim(s, "self");
  Shape sizes = s.shape("self");
  sizes[along] /= 2;
  const Dims half = s.factors(sizes);
  const Dims both = replaced(half, along, merged(s.fixed(2), half[along]));
  s.match("self", both);
  return {both, half};
}

void glu_backward(RuleBuilder& s) {
  const auto [both, half] = gated_dims(s);
  s.match("grad_output", half);
  s.result(both);
}

/// Each value is looked for in one sorted row: the only one, or that with the same leading indices.
void search_sorted(RuleBuilder& s) {
  const Dims values = s.take("self");
  if (s.rank("sorted_sequence") > 1) {
    const Dims rows = resized(s, values, last_sizes(s, "sorted_sequence", 1));
    s.match("sorted_sequence", rows);
    s.match("sorter", rows);
  }
  s.result(values);
}

}  // namespace

void add_row_rules(RuleTable& table) {
  table.add("cumsum cumprod _logcumsumexp", {.describe = [](RuleBuilder& s) { s.result(take_rows(s, "self")); }});
  table.add("sort.stable cummax cummin",
            {.describe = [](RuleBuilder& s) { values_and_indices(s, take_rows(s, "self")); }});
  table.add("topk", {.describe = top_k});
  table.add("linalg_cross", {.describe = cross});
  table.add("glu", {.describe = [](RuleBuilder& s) { s.result(gated_dims(s).second); }});
  table.add("glu_backward", {.describe = glu_backward});
  table.add("searchsorted.Tensor", {.describe = search_sorted, .fallible = true});
  table.add("bucketize.Tensor", {.describe = [](RuleBuilder& s) { s.result(s.take("self")); }});
  table.add("isin.Tensor_Tensor isin.Tensor_Scalar",
            {.describe = [](RuleBuilder& s) { s.result(s.take("elements")); }});
}

}  // namespace tutti
