// Losses. A mean divides by the whole batch's count or weight, never by a shard's.
#include "rules/families.h"

namespace tutti {
namespace {

// `at::Reduction`
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;
constexpr int64_t kSum = 2;

/// Appends the result of a loss that has one term for each index of `terms`.
void reduce_terms(RuleBuilder& s, const Dims& terms) {
  if (s.integer("reduction") == kNone) return s.result(terms);
  s.limit(terms, Splittable::kRewritten);
  s.result({});
}

void rewrite_loss(Rewriter& r) {
  const auto results = r.call_again({{"reduction", kNone}}, r.result_type(0).dtype);
  r.replace(0, r.unary(r.integer("reduction") == kMean ? "aten::mean" : "aten::sum", results[0]));
  for (int i = 1; i < std::ssize(results); ++i) r.replace(i, results[i]);
}

/// Appends the gradient of `self`, which has these `dims`, for such a loss.
void spread_gradient(RuleBuilder& s, const Dims& terms, const Dims& dims) {
  if (s.integer("reduction") == kNone) {
    s.match("grad_output", terms);
  } else {
    require(s.type("grad_output").numel() == 1 && s.rank("grad_output") <= std::ssize(dims));
  }
  if (s.integer("reduction") == kMean) s.limit(terms, Splittable::kRewritten);
  s.result(dims);
}

/// The gradient of the sum is `count` times that of the mean, which under loss scaling overflows 16 bits.
void divide_summed_gradient(Rewriter& r, int64_t count) {
  Rewriter::Args changes{{"reduction", kSum}};
  for (const char* name : {"grad_output", "self", "target", "weight", "is_target"}) {
    if (r.has(name)) changes.emplace_back(name, r.convert(r.input(name), widened(r.type(name).dtype)));
  }
  const auto summed = r.call_again(changes, widened(r.result_type(0).dtype)).front();
  r.replace(0, r.divide(summed, static_cast<double>(count)));
}

/// A loss of each element of `self` against the same element of `target`.
void elementwise_loss(RuleBuilder& s) { reduce_terms(s, s.broadcast_all()); }

void elementwise_loss_backward(RuleBuilder& s) {
  const Dims dims = s.take("self");
  s.broadcast("target", dims);
  spread_gradient(s, dims, dims);
}

void rewrite_elementwise_backward(Rewriter& r) { divide_summed_gradient(r, r.type("self").numel()); }

/// The kernels squeeze `self` and `target`, so they would broadcast differently in a shard of size 1.
Dims probabilities(RuleBuilder& s) {
  const Dims dims = s.take("self");
  s.match("target", dims);
  s.broadcast("weight", dims);
  return dims;
}

void binary_cross_entropy_backward(RuleBuilder& s) {
  const Dims dims = probabilities(s);
  spread_gradient(s, dims, dims);
}

/// A row of scores for each sample, with one label or a row of them.
Dims margin_scores(RuleBuilder& s) {
  const Dims scores = s.take("self", 2);
  s.fix(scores[1]);
  s.match("target", part(scores, 0, s.rank("target")));
  s.match("is_target", scores);
  require(s.rank("target") > 0);
  return scores;
}

void multilabel_margin_loss(RuleBuilder& s) {
  const Dims scores = margin_scores(s);
  reduce_terms(s, {scores[0]});
  s.result(scores);
}

void margin_loss_backward(RuleBuilder& s) {
  const Dims scores = margin_scores(s);
  spread_gradient(s, {scores[0]}, scores);
}

/// Returns the dimensions of the scores, which are the labels' with the classes after the first.
Dims scores_for(RuleBuilder& s, const Dims& labels) {
  require(!labels.empty());
  const Dims scores = Dims{labels[0], s.fixed(s.size("self", 1))} + part(labels, 1, s.rank("target"));
  s.match("self", scores);
  return scores;
}

void nll_loss(RuleBuilder& s) {
  const Dims labels = s.take("target");
  scores_for(s, labels);
  s.flops(s.numel_of(labels));
  const int64_t reduction = s.integer("reduction");
  const DType dtype = s.type("self").dtype;
  if (reduction == kMean || (reduction == kSum && widened(dtype) != dtype)) s.limit(labels, Splittable::kRewritten);
  s.result(reduction == kNone ? labels : Dims{});
  s.result({}, reduction == kNone ? Reduce::kSame : Reduce::kSum);
}

void rewrite_nll_loss(Rewriter& r) {
  const DType wide = widened(r.result_type(0).dtype);
  const auto each = r.call_again({{"reduction", kNone}}).front();
  const auto sum = r.call("aten::sum", {{"self", each}, {"dtype", static_cast<int64_t>(wide)}}, wide);
  // From the labels alone, so that the backward pass of one shard needn't wait for the forward pass of another.
  const auto weight = r.call("tutti::label_weight",
                             {{"target", r.input("target")},
                              {"weight", r.input("weight")},
                              {"ignore_index", r.arg("ignore_index")},
                              {"dtype", static_cast<int64_t>(wide)}},
                             wide);
  r.replace(0, r.integer("reduction") == kMean ? r.binary("aten::div.Tensor", sum, weight) : sum);
  r.replace(1, weight);
}

void label_weight(RuleBuilder& s) {
  s.take("target");
  s.result({});
}

void nll_loss_backward(RuleBuilder& s) {
  const Dims labels = s.take("target");
  if (s.integer("reduction") == kNone) s.match("grad_output", labels);
  s.result(scores_for(s, labels));
}

}  // namespace

void add_loss_rules(RuleTable& table) {
  table.add("mse_loss smooth_l1_loss huber_loss soft_margin_loss",
            {.describe = elementwise_loss, .rewrite = rewrite_loss, .any_strides = true, .needs_scratch = true});
  table.add("mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward",
            {.describe = elementwise_loss_backward, .rewrite = rewrite_elementwise_backward, .any_strides = true});
  table.add("binary_cross_entropy", {.describe = [](RuleBuilder& s) { reduce_terms(s, probabilities(s)); },
                                     .rewrite = rewrite_loss,
                                     .fallible = true,
                                     .needs_scratch = true});
  table.add("binary_cross_entropy_backward",
            {.describe = binary_cross_entropy_backward, .rewrite = rewrite_elementwise_backward});
  table.add("multi_margin_loss", {.describe = [](RuleBuilder& s) { reduce_terms(s, {margin_scores(s)[0]}); },
                                  .rewrite = rewrite_loss,
                                  .fallible = true});
  table.add("multilabel_margin_loss_forward",
            {.describe = multilabel_margin_loss, .rewrite = rewrite_loss, .fallible = true});
  table.add("multi_margin_loss_backward multilabel_margin_loss_backward",
            {.describe = margin_loss_backward,
             .rewrite = [](Rewriter& r) { divide_summed_gradient(r, r.shape("self")[0]); },
             .fallible = true});
  table.add("nll_loss_forward nll_loss2d_forward",
            {.describe = nll_loss, .rewrite = rewrite_nll_loss, .fallible = true});
  table.add("nll_loss_backward nll_loss2d_backward", {.describe = nll_loss_backward, .fallible = true});
  table.add("tutti::label_weight", {.describe = label_weight, .any_strides = true, .fallible = true});
}

}  // namespace tutti
