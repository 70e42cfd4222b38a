#include "plan/optimize/commit.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "plan/optimize/indexed_writes.h"

namespace tutti {
namespace {

bool can_overwrite(const Node& node) {
  return node.op == OpKind::kGenerated || node.op == OpKind::kFused || node.op == OpKind::kChain ||
         node.op == OpKind::kScatter || writes_in_place(node);
}

bool has_any(const std::vector<ValueId>& values, const std::vector<bool>& marks) {
  return std::ranges::any_of(values, [&](ValueId value) { return value != kNoValue && marks[value]; });
}

void mark_all(const std::vector<ValueId>& values, std::vector<bool>& marks) {
  for (const ValueId value : values) {
    if (value != kNoValue) marks[value] = true;
  }
}

/// For each node. What reads a deferred node's result is deferred too, so one with any other reader cannot be.
std::vector<bool> deferred_nodes(const Problem& problem, const Plan& plan) {
  const Graph& program = plan.program;
  const auto is_updated = [&](int input) { return input >= 0 && problem.inputs[input].updated; };
  std::vector<bool> is_old(program.values.size());
  std::vector<bool> feeds_update(is_old.size());
  const std::vector<int> input_of = plan.input_owners();
  const std::vector<int> output_of = plan.output_owners();
  for (const ValueId part : program.inputs)
    is_old[part] = is_updated(input_of[part]) && problem.inputs[input_of[part]].donated;
  for (const ValueId part : program.outputs) feeds_update[part] = is_updated(problem.replaces[output_of[part]]);

  std::vector<bool> is_needed_early(is_old.size());
  std::vector<bool> deferred(program.nodes.size());
  for (size_t n = deferred.size(); n-- > 0;) {
    const Node& node = program.nodes[n];
    deferred[n] = can_defer(node) && !has_any(node.outputs, is_needed_early);
    if (!deferred[n]) mark_all(node.inputs, is_needed_early);
    if (has_any(node.outputs, feeds_update)) mark_all(node.inputs, feeds_update);
  }
  std::vector<bool> is_late(is_old.size());
  for (size_t n = 0; n < deferred.size(); ++n) {
    const Node& node = program.nodes[n];
    const bool reads_old = has_any(node.inputs, is_old);
    if (reads_old && node.work == Work::kNone) mark_all(node.outputs, is_old);
    const bool updates = reads_old && can_overwrite(node) && has_any(node.outputs, feeds_update);
    deferred[n] = deferred[n] && (updates || has_any(node.inputs, is_late));
    if (deferred[n]) mark_all(node.outputs, is_late);
  }
  return deferred;
}

}  // namespace

bool can_defer(const Node& node) {
  constexpr std::array kViews{OpKind::kPermute, OpKind::kReshape, OpKind::kExpand, OpKind::kSlice};
  return node.device != kHost && (can_overwrite(node) || std::ranges::count(kViews, node.op) > 0);
}

void defer_updates(const Problem& problem, Plan& plan) {
  const std::vector<bool> deferred = deferred_nodes(problem, plan);
  std::vector<Node> nodes = std::exchange(plan.program.nodes, {});
  plan.program.nodes.reserve(nodes.size() + problem.cluster.size());
  std::set<int> committing;
  for (const bool late : {false, true}) {
    for (size_t n = 0; n < nodes.size(); ++n) {
      if (deferred[n] != late) continue;
      if (late) committing.insert(nodes[n].device);
      plan.program.nodes.push_back(std::move(nodes[n]));
      plan.steps.emplace_back().deferred = late;
    }
  }
  for (const int device : committing) plan.program.nodes.push_back({.op = OpKind::kCommit, .device = device});
  plan.steps.resize(plan.program.nodes.size());
}

}  // namespace tutti
