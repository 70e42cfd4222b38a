// Losses. A mean divides by the whole batch's count or weight, never by a piece's.
#include "rules/families.h"

namespace tutti {
namespace {

// `at::Reduction`
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;
constexpr int64_t kSum = 2;

/// A loss of each element of `self` against the same element of `target`.
void elementwise_loss(Sketch& s) {
  const Dims dims = s.broadcast_all();
  if (s.integer("reduction") == kNone) return s.result(dims);
  s.limit(dims, Split::kRewritten);
  s.result({});
}

void rewrite_elementwise_loss(Rewriter& r) {
  const auto each = r.call_again({{"reduction", kNone}}, r.result_type(0).dtype).front();
  r.replace(0, r.unary(r.integer("reduction") == kMean ? "aten::mean" : "aten::sum", each));
}

void elementwise_loss_backward(Sketch& s) {
  const Dims dims = s.take("self");
  for (const char* name : {"grad_output", "target", "weight"}) s.broadcast(name, dims);
  if (s.integer("reduction") == kMean) s.limit(dims, Split::kRewritten);
  s.result(dims);
}

void rewrite_elementwise_loss_backward(Rewriter& r) {
  const auto summed = r.call_again({{"reduction", kSum}}, r.result_type(0).dtype).front();
  r.replace(0, r.divide(summed, static_cast<double>(r.type("self").numel())));
}

Terms::Expr squared_error(Terms& t) {
  require(t.integer("reduction") == kNone);
  const auto error = t["self"] - t["target"];
  return error * error;
}

Terms::Expr squared_error_backward(Terms& t) {
  require(t.integer("reduction") != kMean);
  return t.number(2) * (t["self"] - t["target"]) * t["grad_output"];
}

/// Returns the dimensions of the scores, which are the labels' with the classes after the first.
Dims scores_for(Sketch& s, const Dims& labels) {
  require(!labels.empty());
  const Dims scores = Dims{labels[0], s.fixed(s.size("self", 1))} + part(labels, 1, s.rank("target"));
  s.match("self", scores);
  return scores;
}

void nll_loss(Sketch& s) {
  const Dims labels = s.take("target");
  scores_for(s, labels);
  s.flops(s.numel_of(labels));
  const int64_t reduction = s.integer("reduction");
  if (reduction == kMean) s.limit(labels, Split::kRewritten);
  s.result(reduction == kNone ? labels : Dims{});
  s.result({}, reduction == kNone ? Reduce::kSame : Reduce::kSum);
}

void rewrite_nll_loss(Rewriter& r) {
  const DType wide = widened(r.result_type(0).dtype);
  const auto each = r.call_again({{"reduction", kNone}}).front();
  const auto sum = r.call("aten::sum", {{"self", each}, {"dtype", static_cast<int64_t>(wide)}}, wide);
  // From the labels alone, so that the backward pass of one piece needn't wait for the forward pass of another.
  const auto weight = r.call("tutti::label_weight",
                             {{"target", r.input("target")},
                              {"weight", r.input("weight")},
                              {"ignore_index", r.arg("ignore_index")},
                              {"dtype", static_cast<int64_t>(wide)}},
                             wide);
  r.replace(0, r.binary("aten::div.Tensor", sum, weight));
  r.replace(1, weight);
}

void label_weight(Sketch& s) {
  s.take("target");
  s.result({});
}

void nll_loss_backward(Sketch& s) {
  const Dims labels = s.take("target");
  if (s.integer("reduction") == kNone) s.match("grad_output", labels);
  s.result(scores_for(s, labels));
}

}  // namespace

void add_loss_rules(RuleTable& table) {
  table.add("mse_loss", {.sketch = elementwise_loss,
                         .rewrite = rewrite_elementwise_loss,
                         .formula = squared_error,
                         .any_strides = true});
  table.add("mse_loss_backward", {.sketch = elementwise_loss_backward,
                                  .rewrite = rewrite_elementwise_loss_backward,
                                  .formula = squared_error_backward,
                                  .any_strides = true});
  table.add("nll_loss_forward nll_loss2d_forward", {.sketch = nll_loss, .rewrite = rewrite_nll_loss, .fallible = true});
  table.add("nll_loss_backward nll_loss2d_backward", {.sketch = nll_loss_backward, .fallible = true});
  table.add("tutti::label_weight", {.sketch = label_weight, .any_strides = true, .fallible = true});
}

}  // namespace tutti
