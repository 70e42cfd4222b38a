#include "plan/lower/builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tutti {

PlanBuilder::PlanBuilder(const spmd::Program& source, const Cluster& devices, Grids& known_grids, Plan& plan)
    : program(source),
      cluster(devices),
      grids(known_grids),
      plan_(plan),
      everyone_(cluster.size() + 1),
      slot_(everyone_.size()) {
  std::iota(everyone_.begin(), everyone_.end(), kHost);
  for (int device = 0; device < cluster.size(); ++device)
    slot_[device + 1] = leader_of(device) == device ? static_cast<int>(slots_++) : slot_[leader_of(device) + 1];
  of_values_.assign(program.values.size() * slots_, kNoValue);
}

const std::vector<int>& PlanBuilder::leaders_of(const Grid& grid) {
  const auto [entry, is_new] = leaders_.try_emplace(&grid);
  if (is_new)
    std::ranges::copy_if(grid.devices, std::back_inserter(entry->second), [&](int d) { return leader_of(d) == d; });
  return entry->second;
}

std::span<const int> PlanBuilder::members_of(int leader) const {
  if (plan_.groups.size_of(leader) == 1) return std::span(everyone_).subspan(leader + 1, 1);
  return plan_.groups.members[leader];
}

Type PlanBuilder::local_type(ValueId value, int device) const {
  Type type = program.values[value].type;
  for (const int axis : kMeshAxes) {
    const PlacementView& placement = program.values[value].sharding[axis];
    if (placement.is_sharded())
      type = shard_type(std::move(type), placement.shard_dim, grid_of(value).shard(device, axis));
  }
  return type;
}

ShardDim PlanBuilder::local_dim(const ShardDim& shard_dim, ValueId value, int device, int axis) const {
  const PlacementView& other = program.values[value].sharding[1 - axis];
  return other.is_sharded() ? within_shard(shard_dim, other.shard_dim, grid_of(value).shard(device, 1 - axis))
                            : shard_dim;
}

ValueId& PlanBuilder::part(ValueId value, int device) { return of_values_[value * slots_ + slot_[device + 1]]; }

ValueId PlanBuilder::new_part(Type type, int device) {
  parts_.push_back({device});
  return plan_.program.add_value(std::move(type));
}

void PlanBuilder::append(Node node) {
  node.origin = origin;
  plan_.program.nodes.push_back(std::move(node));
}

ValueId PlanBuilder::emit(Node node, std::vector<ValueId> inputs, Type type, int device) {
  const ValueId result = new_part(std::move(type), device);
  node.inputs = std::move(inputs);
  node.outputs = {result};
  node.device = device;
  append(std::move(node));
  return result;
}

ValueId PlanBuilder::emit_view(Node node, ValueId operand, Type type) {
  const bool is_dense = parts_[operand].is_dense && (node.op == OpKind::kPermute || node.op == OpKind::kReshape);
  const ValueId view = emit(std::move(node), {operand}, std::move(type), device_of(operand));
  parts_[view].is_dense = is_dense;
  return view;
}

void PlanBuilder::vary(Node& node, int leader, const std::function<std::vector<Arg>(int)>& of) {
  Variation variation;
  for (const int device : members_of(leader)) variation.push_back(of(device));
  for (const Arg& arg : variation.front()) node.set(arg.name, arg.value);
  if (variation.size() == 1) return;
  node.set(kVaries, std::ssize(plan_.variations));
  plan_.variations.push_back(std::move(variation));
}

ValueId PlanBuilder::narrow(ValueId part, const ShardDim& shard_dim, int leader,
                            const std::function<Shard(int)>& range_of) {
  const Shard own = range_of(leader);
  if (own.length() == shard_dim.size) return part;
  Node node{OpKind::kNarrow, {{"self", Operand{0}}, {"shard_dim", to_ints(shard_dim)}}};
  vary(node, leader, [&](int device) {
    const Shard range = range_of(device);
    return std::vector<Arg>{{"begin", range.begin}, {"end", range.end}};
  });
  // Strides are known only roughly before the run, so it is not taken to be dense.
  return emit_view(std::move(node), part, shard_type(type_of(part), shard_dim, own));
}

ValueId PlanBuilder::narrow(ValueId part, const ShardDim& shard_dim, const Shard& range) {
  return narrow(part, shard_dim, device_of(part), [&](int /*device*/) { return range; });
}

ValueId PlanBuilder::convert(ValueId part, DType dtype) {
  Type type = type_of(part);
  if (type.dtype == dtype) return part;
  type.dtype = dtype;
  type.dense = true;
  Node node{OpKind::kConvert, {{"self", Operand{0}}, {"dtype", static_cast<int64_t>(dtype)}, {"order", type.order}}};
  node.work = Work::kMemoryBound;
  return emit(std::move(node), {part}, std::move(type), device_of(part));
}

ValueId PlanBuilder::accumulate(ValueId total, ValueId part, Reduce reduce) {
  if (total == kNoValue) return part;
  Node node{reducer_of(reduce), {{"self", Operand{0}}, {"other", Operand{1}}}};
  node.work = Work::kReduction;
  node.flops = static_cast<double>(type_of(total).numel());
  return emit(std::move(node), {total, part}, type_of(total), device_of(total));
}

ValueId PlanBuilder::zeros(const Type& type, int device) {
  Node node{OpKind::kFull, {{"size", type.shape}, {"value", int64_t{0}}, {"dtype", static_cast<int64_t>(type.dtype)}}};
  node.work = Work::kMemoryBound;
  return emit(std::move(node), {}, {type.dtype, type.shape}, device);
}

ValueId PlanBuilder::send(ValueId part, bool in_order) {
  if (!in_order && parts_[part].sent != kNoValue) return parts_[part].sent;
  Node node{OpKind::kSend, {{"self", Operand{0}}}};
  Type type = type_of(part);
  if (in_order) {
    node.set("in_order", true);
    type.dense = true;
  }
  const ValueId sent = emit(std::move(node), {part}, std::move(type), device_of(part));
  if (!in_order) parts_[part].sent = sent;
  return sent;
}

ValueId PlanBuilder::transfer(ValueId part, int device, const std::function<int(int)>& source_of) {
  const int from = device_of(part);
  if (from == device && !source_of) return part;
  // What goes to another machine is read when it is made. But a group's devices must be alike, wherever they are.
  const bool is_ready = cluster.crosses(from, device) && parts_[part].is_dense && !cluster.has_collectives();
  if (!cluster.shared_memory && from != kHost && !is_ready) part = send(part, false);
  Node node{OpKind::kTransfer, {{"self", Operand{0}}, {"from", int64_t{from}}}};
  if (source_of) vary(node, device, [&](int member) { return std::vector<Arg>{{"from", int64_t{source_of(member)}}}; });
  return emit(std::move(node), {part}, type_of(part), device);
}

}  // namespace tutti
