// Ops that normalise each row on its own.
#include "rules/families.h"

namespace tutti {
namespace {

/// Returns the dimensions of `rows`, of which the one that the argument `dim` names must stay whole.
Dims along_dim(Sketch& s, const char* rows) {
  const Dims dims = s.take(rows);
  if (!dims.empty()) s.fix(dims[wrap_dim(s.integer("dim"), s.rank(rows))]);
  s.flops(4 * s.numel_of(dims));
  return dims;
}

void softmax(Sketch& s) { s.result(along_dim(s, "self")); }

void softmax_backward(Sketch& s) {
  const Dims dims = along_dim(s, "output");
  s.match("grad_output", dims);
  s.result(dims);
}

struct LayerNormDims {
  Dims input;
  Dims features;
  Dims statistics;
};

LayerNormDims layer_norm_dims(Sketch& s) {
  const Dims input = s.take("input");
  const int rows = s.rank("input") - static_cast<int>(s.integers("normalized_shape").size());
  const Dims features = part(input, rows, s.rank("input"));
  s.fix(features);
  s.flops(8 * s.numel_of(input));
  return {input, features, part(input, 0, rows) + Dims(features.size())};
}

void layer_norm(Sketch& s) {
  const LayerNormDims dims = layer_norm_dims(s);
  s.result(dims.input);
  s.result(dims.statistics);
  s.result(dims.statistics);
}

void layer_norm_backward(Sketch& s) {
  const LayerNormDims dims = layer_norm_dims(s);
  s.match("grad_out", dims.input);
  s.match("mean", dims.statistics);
  s.match("rstd", dims.statistics);
  const std::vector<bool>& wanted = s.flags("output_mask");
  s.result_if(wanted[0], dims.input);
  s.result_if(wanted[1], dims.features);
  s.result_if(wanted[2], dims.features);
}

}  // namespace

void add_norm_rules(RuleTable& table) {
  table.add("_softmax _log_softmax _safe_softmax", {.sketch = softmax});
  table.add("_softmax_backward_data _log_softmax_backward_data", {.sketch = softmax_backward});
  table.add("native_layer_norm", {.sketch = layer_norm});
  table.add("native_layer_norm_backward", {.sketch = layer_norm_backward});
}

}  // namespace tutti
