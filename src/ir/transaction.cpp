#include "ir/transaction.h"

#include <algorithm>
#include <iterator>

namespace tutti {
namespace {

void keep_first(CauseId& known, CauseId cause) {
  if (known == kNoCause) known = cause;
}

/// A broadcast or a slice takes no room.
int64_t bytes_made(const Graph& graph, int op) {
  int64_t bytes = 0;
  for (const ValueId output : graph.nodes[op].outputs) {
    if (output != kNoValue && graph.values[output].dense) bytes += graph.values[output].bytes();
  }
  return bytes;
}

}  // namespace

Transaction::Transaction(const Graph& graph, const Lineage& lineage)
    : graph_(graph),
      lineage_(lineage),
      producer_(producers(graph)),
      step_of_(steps_of(graph, lineage)),
      at_hand_(graph.values.size()),
      failed_ops_(graph.nodes.size(), kNoCause),
      failed_inputs_(graph.values.size(), kNoCause),
      dropped_steps_(lineage.kinds.size(), kNoCause) {}

void Transaction::fail_op(int op, CauseId cause) { keep_first(failed_ops_[op], latest_ = cause); }

void Transaction::fail_input(ValueId input, CauseId cause) { keep_first(failed_inputs_[input], latest_ = cause); }

void Transaction::drop_step(int section, CauseId cause) { keep_first(dropped_steps_[section], latest_ = cause); }

void Transaction::drop_steps(CauseId cause) {
  for (int section = 0; section < std::ssize(dropped_steps_); ++section) drop_step(section, cause);
}

void Transaction::fail_from(int first, CauseId cause) {
  for (int op = first; op < std::ssize(failed_ops_); ++op) fail_op(op, cause);
}

void Transaction::fail_unfinished(CauseId cause) {
  can_run_ = false;
  latest_ = cause;
  std::vector<bool> was_made = at_hand_;
  const auto is_made = [&](ValueId value) { return value != kNoValue && was_made[value]; };
  for (int op = static_cast<int>(graph_.nodes.size()); op-- > 0;) {
    const Node& node = graph_.nodes[op];
    if (std::ranges::none_of(node.outputs, is_made)) {
      fail_op(op, cause);
      continue;
    }
    for (const ValueId input : node.inputs) was_made[input] = true;
  }
}

/// One sweep in the ops' order. It notes in `steps` those that it finds a dropped op in.
std::vector<CauseId> Transaction::causes_of_ops(std::vector<CauseId>& steps) const {
  const auto is_write = [&](ValueId value) { return value != kNoValue && lineage_.predecessors[value] != kNoValue; };
  std::vector<CauseId> causes(graph_.nodes.size(), kNoCause);
  std::vector<CauseId> layers(lineage_.layers.size(), kNoCause);
  for (size_t op = 0; op < causes.size(); ++op) {
    const Node& node = graph_.nodes[op];
    // An op that fails on what a failed one gave it is not the one to name.
    for (const ValueId input : node.inputs)
      keep_first(causes[op], producer_[input] < 0 ? failed_inputs_[input] : causes[producer_[input]]);
    // A gradient need not read its forward op's result, as that of a sum does not.
    const int layer = layers.empty() ? -1 : lineage_.layers[op];
    if (layer >= 0 && node.origin.backward) keep_first(causes[op], layers[layer]);
    keep_first(causes[op], failed_ops_[op]);
    if (layer >= 0 && !node.origin.backward) keep_first(layers[layer], causes[op]);
    if (step_of_[op] == kNoStep) continue;
    keep_first(steps[step_of_[op]], causes[op]);
    // The zeros that an optimizer's state begins as are what the state goes back to.
    if (!node.inputs.empty() || std::ranges::any_of(node.outputs, is_write))
      keep_first(causes[op], steps[step_of_[op]]);
  }
  return causes;
}

Ruling Transaction::judge(std::vector<CauseId> causes) const {
  std::vector<bool> obtainable = at_hand_;
  for (size_t op = 0; op < causes.size() && can_run_; ++op) {
    const Node& node = graph_.nodes[op];
    if (!std::ranges::all_of(node.inputs, [&](ValueId input) { return obtainable[input]; })) continue;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) obtainable[output] = true;
    }
  }
  Ruling ruling{.outputs = {}, .ops = causes};
  for (ValueId version : graph_.outputs) {
    Ruling::Output& output = ruling.outputs.emplace_back();
    for (; version != kNoValue && producer_[version] >= 0 && causes[producer_[version]] != kNoCause;
         version = lineage_.predecessors[version]) {
      output.cause = causes[producer_[version]];
    }
    if (version == kNoValue) continue;
    if (obtainable[version]) {
      output.version = version;
      continue;
    }
    output.is_lost = failed_inputs_[version] == kNoCause;
    keep_first(output.cause, latest_);
    if (producer_[version] >= 0) ruling.ops[producer_[version]] = output.cause;
  }
  return ruling;
}

void Transaction::find_ops_to_run(Ruling& ruling) const {
  std::vector<bool> needed(graph_.values.size());
  for (const Ruling::Output& output : ruling.outputs) {
    if (output.version == kNoValue || at_hand_[output.version] || needed[output.version]) continue;
    needed[output.version] = true;
    ruling.missing.push_back(output.version);
  }
  const auto is_needed = [&](ValueId value) { return value != kNoValue && needed[value]; };
  for (int op = static_cast<int>(graph_.nodes.size()); op-- > 0;) {
    if (std::ranges::none_of(graph_.nodes[op].outputs, is_needed)) continue;
    ruling.to_run.push_back(op);
    for (const ValueId input : graph_.nodes[op].inputs) needed[input] = !at_hand_[input];
  }
  std::ranges::reverse(ruling.to_run);
}

Ruling Transaction::ruling() const {
  for (std::vector<CauseId> steps = dropped_steps_;;) {
    const std::vector<CauseId> before = steps;
    std::vector<CauseId> causes = causes_of_ops(steps);
    if (steps != before) continue;
    Ruling ruling = judge(std::move(causes));
    // A step with a lost result cannot be whole.
    for (size_t op = 0; op < ruling.ops.size(); ++op) {
      if (step_of_[op] != kNoStep) keep_first(steps[step_of_[op]], ruling.ops[op]);
    }
    if (steps != before) continue;
    find_ops_to_run(ruling);
    return ruling;
  }
}

/// The places after each op that makes a version of an output. A backward pass or a step has only one, at its end.
std::vector<int> Transaction::ends_of_results() const {
  std::vector<int> section_ends(lineage_.kinds.size());
  for (int op = 0; op < std::ssize(lineage_.sections); ++op) section_ends[lineage_.sections[op]] = op + 1;
  std::vector<int> ends{0, static_cast<int>(graph_.nodes.size())};
  for (ValueId version : graph_.outputs) {
    for (; version != kNoValue && producer_[version] >= 0; version = lineage_.predecessors[version]) {
      const int op = producer_[version];
      const int section = lineage_.sections[op];
      const bool is_part = step_of_[op] != kNoStep || lineage_.kinds[section] == SectionKind::kBackward;
      ends.push_back(is_part ? section_ends[section] : op + 1);
    }
  }
  std::ranges::sort(ends);
  ends.erase(std::ranges::unique(ends).begin(), ends.end());
  return ends;
}

void Transaction::narrow(CauseId cause, const std::function<bool(const Ruling&)>& fits, bool and_later) {
  const auto up_to = [&](int end) {
    Transaction part = *this;
    part.fail_from(end, cause);
    return part.ruling();
  };
  const std::vector<int> ends = ends_of_results();
  // The first end leaves no op to run, and the last is known not to fit.
  const auto too_much = std::partition_point(ends.begin() + 1, ends.end() - 1, [&](int end) {
    const Ruling ruling = up_to(end);
    return ruling.to_run.empty() || fits(ruling);
  });
  const int fitting = *std::prev(too_much);
  std::vector<int> added;
  std::ranges::set_difference(up_to(*too_much).to_run, up_to(fitting).to_run, std::back_inserter(added));
  if (and_later || added.empty()) return fail_from(fitting, cause);

  const int largest = std::ranges::max(added, {}, [&](int op) { return bytes_made(graph_, op); });
  fail_op(largest, cause);
  const int section = lineage_.sections[largest];
  for (int op = 0; op < std::ssize(failed_ops_) && lineage_.kinds[section] == SectionKind::kBackward; ++op) {
    if (lineage_.sections[op] == section) fail_op(op, cause);
  }
}

}  // namespace tutti
