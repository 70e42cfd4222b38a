#include "ir/lineage.h"

#include <algorithm>

namespace tutti {
namespace {

bool any_marked(const std::vector<ValueId>& values, const std::vector<bool>& marks) {
  return std::ranges::any_of(values, [&](ValueId value) { return value != kNoValue && marks[value]; });
}

/// For each value, whether it is a parameter's new version that follows from a gradient.
std::vector<bool> descents_of(const Graph& graph, const Lineage& lineage) {
  std::vector<bool> is_parameter(graph.values.size());
  std::vector<bool> from_gradient(graph.values.size());
  std::vector<bool> descents(graph.values.size());
  for (const ValueId input : lineage.parameters) is_parameter[input] = true;
  for (const ValueId input : lineage.gradients) from_gradient[input] = true;
  for (size_t op = 0; op < graph.nodes.size(); ++op) {
    const SectionKind kind = lineage.kinds[lineage.sections[op]];
    const bool follows = kind == SectionKind::kAfterBackward && any_marked(graph.nodes[op].inputs, from_gradient);
    for (const ValueId output : graph.nodes[op].outputs) {
      if (output == kNoValue) continue;
      const ValueId before = lineage.predecessors[output];
      is_parameter[output] = before != kNoValue && is_parameter[before];
      descents[output] = follows && is_parameter[output];
      // What the script goes on to do with the new parameter is no part of the step.
      from_gradient[output] = (follows && !descents[output]) || kind == SectionKind::kBackward;
    }
  }
  return descents;
}

}  // namespace

Lineage Lineage::plain(const Graph& graph) {
  return {{SectionKind::kOrdinary},
          std::vector<int>(graph.nodes.size()),
          std::vector<ValueId>(graph.values.size(), kNoValue)};
}

ValueId Lineage::first_version(ValueId value) const {
  while (predecessors[value] != kNoValue) value = predecessors[value];
  return value;
}

std::vector<int> steps_of(const Graph& graph, const Lineage& lineage) {
  const std::vector<int> producer = producers(graph);
  const auto is_write = [&](ValueId value) { return value != kNoValue && lineage.predecessors[value] != kNoValue; };
  std::vector<bool> feeds_step = descents_of(graph, lineage);
  std::vector<int> steps(graph.nodes.size(), kNoStep);
  for (size_t op = steps.size(); op-- > 0;) {
    const Node& node = graph.nodes[op];
    const int section = lineage.sections[op];
    if (lineage.kinds[section] == SectionKind::kStep) steps[op] = section;
    if (!any_marked(node.outputs, feeds_step)) continue;
    if (std::ranges::any_of(node.outputs, is_write)) steps[op] = section;
    for (const ValueId input : node.inputs) {
      if (producer[input] >= 0 && lineage.sections[producer[input]] == section) feeds_step[input] = true;
    }
  }
  return steps;
}

std::vector<bool> updated_inputs(const Graph& graph, const Lineage& lineage) {
  const std::vector<int> steps = steps_of(graph, lineage);
  const std::vector<int> producer = producers(graph);
  std::vector<bool> is_updated(graph.values.size());
  for (ValueId version : graph.outputs) {
    bool by_step = false;
    for (; lineage.predecessors[version] != kNoValue; version = lineage.predecessors[version])
      by_step = by_step || steps[producer[version]] != kNoStep;
    if (by_step) is_updated[version] = true;
  }
  std::vector<bool> updated;
  updated.reserve(graph.inputs.size());
  for (const ValueId input : graph.inputs) updated.push_back(is_updated[input]);
  return updated;
}

}  // namespace tutti
