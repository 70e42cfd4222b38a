#include "plan/verify.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>

#include "ir/collective.h"

namespace tutti {
namespace {

void expect(bool holds, const Node& node, const char* fault) {
  if (!holds) throw std::logic_error("tutti: malformed plan at " + node.op.name() + ": " + fault);
}

void expect(bool holds, ValueId value, const char* fault) {
  if (!holds) throw std::logic_error("tutti: malformed plan at %" + std::to_string(value) + ": " + fault);
}

bool covers_once(const Shards& shards, int64_t size) {
  int64_t end = 0;
  for (const Shard& shard : shards) {
    if (shard.begin != end || shard.end <= shard.begin) return false;
    end = shard.end;
  }
  return end == size;
}

/// Calls `action(part, device)` for each part of a program's inputs or outputs.
void for_each_part(const std::vector<ValueId>& values, const std::vector<Part>& parts, const auto& action) {
  if (values.size() != parts.size()) throw std::logic_error("tutti: malformed plan: its shardings have other parts");
  for (size_t i = 0; i < parts.size(); ++i) action(values[i], parts[i].device);
}

}  // namespace

void verify(const Analysis& analysis, const ByAxis<Splits>& splits) {
  for (size_t n = 0; n < analysis.graph.nodes.size(); ++n) {
    const Node& node = analysis.graph.nodes[n];
    const ByAxis<std::optional<Split>> both{splits[kOuter].splits.at(n), splits[kInner].splits.at(n)};
    for (const std::optional<Split>& split : both) {
      if (!split) continue;
      expect(analysis.signatures[n].has_value(), node, "it is split, but has no rule");
      const std::vector<Factor>& factors = analysis.signatures[n]->factors;
      expect(split->factor >= 0 && split->factor < std::ssize(factors), node, "it has no such factor");
      const bool is_special = analysis.signatures[n]->stencil_of(split->factor) != nullptr ||
                              analysis.signatures[n]->placed_of(split->factor) != nullptr;
      expect(factors[split->factor].split == Splittable::kAny || is_special, node,
             "its rule forbids splitting that factor");
      expect(factors[split->factor].size == split->outer * split->size * split->inner, node,
             "its factor has another size");
    }
    expect(!both[kOuter] || !both[kInner] || are_disjoint(*both[kOuter], *both[kInner]), node,
           "both axes split one factor");
  }
}

void verify(const Analysis& analysis, const DeviceMap& device_map) {
  for (size_t n = 0; n < analysis.graph.nodes.size(); ++n) {
    if (analysis.is_view[n]) continue;
    const Node& node = analysis.graph.nodes[n];
    const OpPlacement& op = device_map.ops.at(n);
    expect(op.stage >= 0 && op.stage < std::ssize(device_map.stages), node, "it is in no stage");
    for (const Shard& row : *op.axes[kOuter].shards) {
      for (const Shard& column : *op.axes[kInner].shards)
        expect(std::ranges::count(device_map.stages[op.stage], row.device + column.device) > 0, node,
               "it is outside its stage");
    }
    expect(op.micro_batches >= 1 && op.micro_batches <= device_map.micro_batches &&
               op.axes[kOuter].shards->size() % op.micro_batches == 0,
           node, "its micro-batches differ in their number of shards");
    for (const auto& [split, shards, role] : op.axes) {
      expect(split ? covers_once(*shards, split->size) : shards->size() == 1 || analysis.is_repeatable[n], node,
             "its shards do not cover it once");
    }
  }
}

void verify(const Shardings& shardings) {
  const Graph& graph = shardings.analysis.graph;
  const auto check = [&](ValueId value, const ShardingView& sharding) {
    const auto is_known = [&](int device) { return device >= kHost && device < shardings.problem.cluster.size(); };
    const std::vector<int> devices = sharding_of(sharding).devices();
    expect(!devices.empty() && std::ranges::all_of(devices, is_known), value, "it is on no device");
    const Shape& shape = graph.values[value].shape;
    for (const PlacementView& placement : sharding) {
      if (!placement.is_sharded()) continue;
      const auto [dim, outer, size, inner] = placement.shard_dim;
      expect(dim >= 0 && dim < std::ssize(shape) && shape[dim] == outer * size * inner, value,
             "it is sharded along a dimension that it lacks");
      expect(covers_once(*placement.shards, size), value, "its shards do not cover it once");
    }
    expect(are_disjoint(sharding[kOuter], sharding[kInner]), value, "both axes shard one factor");
  };
  for (const ValueId input : graph.inputs) check(input, shardings.of(input));
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    const bool computes = !shardings.analysis.is_view[n];
    for (int i = 0; i < std::ssize(node.inputs) && computes; ++i) check(node.inputs[i], shardings.needed(n, i));
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      check(output, shardings.of(output));
      if (computes) check(output, shardings.as_made(output));
    }
  }
}

void verify(const Shardings& shardings, const Schedule& schedule) {
  const Analysis& analysis = shardings.analysis;
  const std::vector<Effort> efforts = efforts_of(shardings);
  std::vector<std::vector<bool>> done;
  done.reserve(efforts.size());
  for (size_t n = 0; n < efforts.size(); ++n)
    done.emplace_back(shardings.device_map.ops[n].micro_batches, analysis.is_view[n]);
  const auto is_over = [&](int node) { return std::ranges::count(done[node], false) == 0; };
  for (const auto [index, micro_batch] : schedule.order) {
    const Node& node = analysis.graph.nodes.at(index);
    expect(micro_batch >= 0 && micro_batch < std::ssize(done[index]) && !done[index][micro_batch], node,
           "it runs too often");
    for (const Effort::Need& need : efforts[index].needs)
      expect(need.aligned ? done[need.producer][micro_batch] : is_over(need.producer), node,
             "it runs before its operand");
    done[index][micro_batch] = true;
  }
  for (int n = 0; n < std::ssize(done); ++n) expect(is_over(n), analysis.graph.nodes[n], "it never runs");
}

void verify_program(const Plan& plan) {
  const Graph& program = plan.program;
  verify(program);
  std::vector<int> homes(program.values.size());
  for_each_part(program.inputs, plan.input_parts(), [&](ValueId part, int device) { homes[part] = device; });
  for (const Node& node : program.nodes) {
    std::set<int> sources;
    for (const auto [from, bytes] : inflows_of(program, node)) sources.insert(plan.groups.leader_of(from));
    if (node.op != OpKind::kTransfer) sources.insert(node.device);
    // A group's members may pull from groups that its leader does not.
    const auto* varies = node.op == OpKind::kCollective ? std::get_if<int64_t>(node.find(kVaries)) : nullptr;
    for (const std::vector<Arg>& args : varies == nullptr ? Variation() : plan.variations[*varies]) {
      const Node own{.op = node.op, .args = args};
      for (const Pulls::Copy& copy : body_of<Pulls>(own).copies) sources.insert(plan.groups.leader_of(copy.from));
    }
    for (const ValueId input : node.inputs)
      expect(sources.contains(homes[input]), node, "it reads from another device");
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) homes[output] = node.device;
    }
  }
  for_each_part(program.outputs, plan.output_parts(), [&](ValueId part, int device) {
    expect(homes[part] == device, part, "it is not where its sharding says");
  });
}

}  // namespace tutti
