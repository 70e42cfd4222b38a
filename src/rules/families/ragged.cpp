// Ops whose samples have several lengths, which a tensor of integers gives.
#include "rules/families.h"

namespace tutti {
namespace {

constexpr int64_t kMaxMode = 2;

/// Only the offsets tell which indices belong to which bag, so a table is split by its columns.
void embedding_bag(RuleBuilder& s) {
  const Dims table = s.take("weight", 2);
  s.fix(table[0]);
  require(s.rank("indices") == 1 && s.rank("offsets") == 1);
  const Dim bags = s.fixed(s.size("offsets", 0) - (s.flag("include_last_offset") ? 1 : 0));
  const Dim indices = s.fixed(s.size("indices", 0));
  require(s.size_of(bags) > 0);
  s.result({bags, table[1]});
  s.result({s.flag("for_backward") ? indices : s.fixed(0)}, Reduce::kSame);
  s.result({s.flag("for_backward") ? bags : s.fixed(0)}, Reduce::kSame);
  const bool has_maxima = s.flag("for_backward") && s.integer("mode") == kMaxMode;
  s.result(has_maxima ? Dims{bags, table[1]} : Dims{s.fixed(0)}, Reduce::kSame);
  s.table("weight", {indices, table[1]});
}

/// Returns the dimensions of the output's gradient.
Dims bag_gradient(RuleBuilder& s) {
  const Dims grad = s.take("grad", 2);
  s.fix(grad[0]);
  require(s.rank("indices") == 1 && s.shape("offset2bag") == s.shape("indices"));
  return grad;
}

void embedding_bag_backward(RuleBuilder& s) {
  const Dims grad = bag_gradient(s);
  s.match("bag_size", {grad[0]});
  if (s.integer("mode") == kMaxMode) s.match("maximum_indices", grad);
  require(!s.has("per_sample_weights") || s.shape("per_sample_weights") == s.shape("indices"));
  s.result({s.fixed(s.integer("num_weights")), grad[1]});
}

void sample_weights_backward(RuleBuilder& s) {
  const Dims grad = bag_gradient(s);
  const Dim indices = s.fixed(s.size("indices", 0));
  s.match("weight", {s.fixed(s.size("weight", 0)), grad[1]});
  s.result({indices});
  s.flops(2 * s.numel_of({indices, grad[1]}));
}

/// Returns the dimensions of the log-probabilities, and those of the forward variables.
std::pair<Dims, Dims> ctc_dims(RuleBuilder& s) {
  constexpr double kFlopsPerState = 40;
  const Dims scores = s.take("log_probs", 3);
  const Dim& batch = scores[1];
  s.fix(Dims{scores[0], scores[2]});
  s.match("targets", {batch, s.fixed(s.size("targets", -1))});
  s.match("lengths", {batch, s.fixed(2)});
  const Dims alpha{batch, scores[0], s.fixed(2 * s.size("targets", -1) + 1)};
  s.flops(kFlopsPerState * s.numel_of(alpha));
  return {scores, alpha};
}

void ctc_loss(RuleBuilder& s) {
  const auto [scores, alpha] = ctc_dims(s);
  s.result({scores[1]});
  s.result(alpha);
}

void ctc_loss_backward(RuleBuilder& s) {
  const auto [scores, alpha] = ctc_dims(s);
  s.match("grad", {scores[1]});
  s.match("loss", {scores[1]});
  s.match("log_alpha", alpha);
  s.result(scores);
}

}  // namespace

void add_ragged_rules(RuleTable& table) {
  table.add("tutti::embedding_bag", {.describe = embedding_bag, .fallible = true, .is_lookup = true});
  table.add("_embedding_bag_dense_backward", {.describe = embedding_bag_backward, .fallible = true});
  table.add("_embedding_bag_per_sample_weights_backward", {.describe = sample_weights_backward, .fallible = true});
  table.add("tutti::ctc_loss", {.describe = ctc_loss, .fallible = true});
  table.add("tutti::ctc_loss_backward", {.describe = ctc_loss_backward, .fallible = true});
}

}  // namespace tutti
