#include "observe/report/activity.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "observe/names.h"

namespace tutti {
namespace {

std::vector<Phase> phases_of(const Graph& program) {
  int last_backward = -1;
  for (const Node& node : program.nodes) {
    if (node.origin.backward) last_backward = std::max(last_backward, node.origin.op);
  }
  const auto phase_of = [&](const Node& node) {
    if (node.op.kind() >= OpKind::kConcat && node.op.kind() <= OpKind::kCollective) return Phase::kExchange;
    if (last_backward >= 0 && node.origin.op > last_backward) return Phase::kUpdate;
    if (node.work == Work::kReduction) return Phase::kExchange;
    return node.origin.backward ? Phase::kBackward : Phase::kForward;
  };
  std::vector<Phase> phases(program.nodes.size());
  std::ranges::transform(program.nodes, phases.begin(), phase_of);
  return phases;
}

/// Fills in `modules`, and returns each of the problem's inputs' module, or -1.
std::vector<int> group(const StepRecord& step, std::vector<Activity::Module>& modules) {
  std::vector<int> module_of(step.plan->input_shardings.size(), -1);
  std::unordered_map<std::string, int> known;
  for (const StepRecord::Parameter& parameter : step.parameters) {
    if (!parameter.is_weight()) continue;
    const std::string layer(layer_of(parameter.name));
    const int next = static_cast<int>(modules.size());
    const int module = layer.empty() ? next : known.try_emplace(layer, next).first->second;
    if (module == next)
      modules.push_back({!layer.empty() ? layer : parameter.name.empty() ? to_text(parameter.type) : parameter.name});
    modules[module].parameters.push_back(&parameter);
    module_of[parameter.input] = module;
  }
  return module_of;
}

}  // namespace

std::string_view name_of(Phase phase) {
  return std::array{"forward", "backward", "update", "exchange"}[static_cast<size_t>(phase)];
}

Activity::Activity(const StepRecord& step)
    : phases(phases_of(step.plan->program)), module_of(phases.size(), -1), memory(step.plan->forecast.bytes_by_node) {
  const Graph& program = step.plan->program;
  const std::vector<int> module_of_input = group(step, modules);
  // For each value, the module whose parameter it is, however that has been viewed, moved or changed by itself.
  std::vector<int> holders = step.plan->input_owners();
  for (int& holder : holders) holder = holder < 0 ? -1 : module_of_input[holder];

  std::unordered_map<int64_t, int> by_sequence;
  for (size_t n = 0; n < program.nodes.size(); ++n) {
    const Node& node = program.nodes[n];
    if (phases[n] == Phase::kUpdate) continue;
    for (const ValueId input : node.inputs) module_of[n] = std::max(module_of[n], holders[input]);
    const bool only_moves = node.work == Work::kNone || node.op == OpKind::kConcat || node.op == OpKind::kConvert;
    // An instance norm repeats its weights for each sample.
    if (only_moves || (node.inputs.size() == 1 && !node.origin.backward)) {
      for (const ValueId output : node.outputs) {
        if (output != kNoValue) holders[output] = module_of[n];
      }
    }
    if (only_moves) continue;
    if (!node.origin.backward && module_of[n] >= 0 && node.origin.layer >= 0) {
      by_sequence.try_emplace(node.origin.layer, module_of[n]);
    } else if (const auto forward = by_sequence.find(node.origin.layer);
               forward != by_sequence.end() && node.origin.backward) {
      module_of[n] = forward->second;
    }
  }
}

}  // namespace tutti
