#include "plan/text.h"

#include <algorithm>
#include <array>
#include <sstream>

namespace tutti {
namespace {

std::string first_result_text(const Node& node) {
  const auto result = std::ranges::find_if(node.outputs, [](ValueId value) { return value != kNoValue; });
  return result == node.outputs.end() ? "_" : "%" + std::to_string(*result);
}

std::string split_text(const Splits& splits, size_t node) {
  constexpr std::array kRoles{"", " as the batch", " as the weights"};
  const std::optional<Split>& split = splits.splits[node];
  if (!split) return "whole";
  return "factor " + factor_text(split->factor, split->outer, split->size, split->inner) +
         kRoles.at(static_cast<size_t>(splits.roles[node]));
}

void print_step(std::ostream& out, const Plan& plan, int index) {
  const Node& node = plan.program.nodes[index];
  const Step& step = plan.steps[index];
  out << to_text(plan.program, node);
  for (const Step::Wait& wait : step.waits) out << "; after step " << wait.count << " of device " << wait.device;
  for (const int event : step.events) out << "; after the event of " << first_result_text(plan.program.nodes[event]);
  for (size_t i = 0; i < step.reuses.size(); ++i) {
    const int operand = step.reuses[i].operand;
    if (operand >= 0) out << "; %" << node.outputs[i] << " overwrites %" << node.inputs[operand];
  }
  out << (step.deferred ? "; deferred\n" : "\n");
}

}  // namespace

std::string to_text(const Analysis& analysis, const ByAxis<Splits>& splits) {
  const bool has_inner = std::ranges::any_of(splits[kInner].splits, &std::optional<Split>::has_value);
  std::ostringstream out;
  for (size_t n = 0; n < analysis.graph.nodes.size(); ++n) {
    if (analysis.is_view[n]) continue;
    out << first_result_text(analysis.graph.nodes[n]) << " = " << analysis.graph.nodes[n].op.name() << ": "
        << split_text(splits[kOuter], n) << (has_inner ? " x " + split_text(splits[kInner], n) : "") << '\n';
  }
  return out.str();
}

std::string to_text(const Analysis& analysis, const DeviceMap& device_map) {
  std::ostringstream out;
  for (size_t stage = 0; stage < device_map.stages.size(); ++stage) {
    out << "stage " << stage << " on";
    for (const int device : device_map.stages[stage]) out << ' ' << device;
    out << '\n';
  }
  for (size_t n = 0; n < device_map.ops.size(); ++n) {
    if (analysis.is_view[n]) continue;
    const OpPlacement& op = device_map.ops[n];
    const auto& [outer, inner] = op.axes;
    out << first_result_text(analysis.graph.nodes[n]) << " = " << analysis.graph.nodes[n].op.name() << ": stage "
        << op.stage << " on";
    const size_t each = outer.shards->size() / op.micro_batches;
    for (int i = 0; i < op.micro_batches; ++i)
      out << (i > 0 ? " |" : "")
          << shards_text(std::span(*outer.shards).subspan(i * each, each), outer.split.has_value());
    if (device_map.config.inner_width > 1) out << " x" << shards_text(*inner.shards, inner.split.has_value());
    out << '\n';
  }
  return out.str();
}

std::string to_text(const Shardings& shardings) {
  const Graph& graph = shardings.analysis.graph;
  std::ostringstream out;
  const auto print = [&](ValueId value) {
    if (value == kNoValue) return;
    out << '%' << value << ": " << to_text(graph.values[value]) << ' ' << to_text(sharding_of(shardings.of(value)))
        << '\n';
  };
  std::ranges::for_each(graph.inputs, print);
  for (const Node& node : graph.nodes) std::ranges::for_each(node.outputs, print);
  return out.str();
}

std::string to_text(const Analysis& analysis, const DeviceMap& device_map, const Schedule& schedule) {
  std::vector<std::string> lines(device_map.stages.size());
  for (const Task& task : schedule.order) {
    const OpPlacement& op = device_map.ops[task.node];
    lines[op.stage] += ' ' + first_result_text(analysis.graph.nodes[task.node]);
    if (op.micro_batches > 1) lines[op.stage] += '/' + std::to_string(task.micro_batch);
  }
  std::ostringstream out;
  for (size_t stage = 0; stage < lines.size(); ++stage) out << "stage " << stage << ':' << lines[stage] << '\n';
  return out.str();
}

std::string to_text(const Plan& plan) {
  std::ostringstream out;
  for (int device = kHost; device < std::ssize(plan.device_nodes); ++device) {
    const std::vector<int>& stream = device == kHost ? plan.host_nodes : plan.device_nodes[device];
    if (stream.empty()) continue;
    out << (device == kHost                   ? "host"
            : plan.groups.size_of(device) > 1 ? "devices"
                                              : "device " + std::to_string(device));
    for (int i = 0; i < plan.groups.size_of(device) && plan.groups.size_of(device) > 1; ++i)
      out << ' ' << plan.groups.members[device][i];
    out << '\n';
    for (size_t position = 0; position < stream.size(); ++position) {
      out << "  " << position + 1 << ". ";
      print_step(out, plan, stream[position]);
    }
  }
  return out.str();
}

}  // namespace tutti
