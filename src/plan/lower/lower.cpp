#include "plan/lower/lower.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plan/lower/collectives.h"
#include "plan/lower/halos.h"
#include "plan/propagate/quantized.h"
#include "rules/table.h"

namespace tutti {
namespace {

class Lowering {
 public:
  Lowering(const spmd::Program& program, const Shardings& shardings, Grids& grids, DeviceGroups groups)
      : program_(program),
        analysis_(shardings.analysis),
        graph_(analysis_.graph),
        cluster_(shardings.problem.cluster),
        has_loaded_inputs_(std::ranges::any_of(shardings.problem.inputs, &Problem::Input::is_loaded)),
        plan_(plan_with(std::move(groups))),
        builder_(program, cluster_, grids, plan_),
        pending_(program.values.size(), -1),
        is_gathered_(program.values.size()) {}

  Plan run() && {
    for (const std::vector<ValueId>& input : program_.inputs)
      std::ranges::for_each(input, [&](ValueId v) { add_input(v); });
    for (const spmd::Instruction& instruction : program_.instructions) {
      for (; !relays_.empty() && relays_.begin()->first <= &instruction; relays_.erase(relays_.begin()))
        relays_.begin()->second();
      for (const ValueId operand : instruction.operands) complete(operand);
      builder_.origin = instruction.origin;
      std::visit([&](const auto& what) { this->add(what, instruction); }, instruction.what);
    }
    for (const std::vector<ValueId>& output : program_.outputs) add_output(output);
    for (size_t i = 0; i < program_.inputs.size(); ++i)
      plan_.gathered.push_back(is_gathered_[program_.inputs[i].front()] && program_.input_shardings[i].has_one_axis());
    drop_dead_nodes(plan_.program);
    unpack_quantized_matmuls(plan_.program);
    return std::move(plan_);
  }

 private:
  Plan plan_with(DeviceGroups groups) const {
    Plan plan;
    plan.groups = std::move(groups);
    plan.input_shardings = program_.input_shardings;
    plan.output_shardings = program_.output_shardings;
    return plan;
  }

  const std::vector<int>& leaders_of(ValueId value) { return builder_.leaders_of(builder_.grid_of(value)); }

  void add_input(ValueId value) {
    for (const int leader : leaders_of(value))
      plan_.program.inputs.push_back(builder_.part(value, leader) =
                                         builder_.new_part(builder_.local_type(value, leader), leader));
  }

  void add_output(const std::vector<ValueId>& micro_batches) {
    for (const ValueId value : micro_batches) {
      complete(value);
      for (const int leader : leaders_of(value)) plan_.program.outputs.push_back(builder_.part(value, leader));
    }
  }

  /// Appends what is left of the collective that makes the value.
  void complete(ValueId value) {
    if (pending_[value] < 0) return;
    if (const std::function<void()> finish = std::exchange(completions_[pending_[value]], {})) finish();
  }

  void add(const spmd::Wait& /*wait*/, const spmd::Instruction& /*instruction*/) {}

  void add(const spmd::Collective& collective, const spmd::Instruction& instruction) {
    if (collective.kind == CollectiveKind::kAllGather) {
      for (const ValueId operand : instruction.operands) is_gathered_[operand] = true;
    }
    if (!can_pull(builder_, instruction)) return expand_into_transfers(builder_, instruction);
    for (const ValueId result : instruction.results) pending_[result] = static_cast<int>(completions_.size());
    auto [relay, finish] = start_pulls(builder_, instruction);
    if (relay) relays_.emplace(place_of_relay(instruction), std::move(relay));
    completions_.push_back(std::move(finish));
  }

  /// The leg within a machine is short, and gets one matmul to go beside. The other gets all the rest.
  const spmd::Instruction* place_of_relay(const spmd::Instruction& collective) {
    const int device = builder_.grid_of(collective.results.front()).devices.front();
    const auto is_result = [&](ValueId value) { return pending_[value] == pending_[collective.results.front()]; };
    const spmd::Instruction* place = &collective + 1;
    for (const spmd::Instruction& next :
         std::span(place, program_.instructions.data() + program_.instructions.size())) {
      if (std::ranges::any_of(next.operands, is_result)) break;
      const auto* compute = next.as<spmd::Compute>();
      if (compute == nullptr || !is_compute_bound(analysis_.work(compute->node)) ||
          !builder_.grids.of(compute->shards).has(device))
        continue;
      if (reduces(collective.as<spmd::Collective>()->kind)) return &next + 1;
      place = &next;
    }
    return place;
  }

  /// For an instruction with one result.
  template <typename Make>
  void on_each_leader(const spmd::Instruction& instruction, Make make) {
    for (const int leader : leaders_of(instruction.results.front())) {
      const ValueId part = make(leader);
      builder_.part(instruction.results.front(), leader) = part;
    }
  }

  void add(const spmd::Convert& /*convert*/, const spmd::Instruction& instruction) {
    on_each_leader(instruction, [&](int leader) {
      return builder_.convert(builder_.part(instruction.operands.front(), leader),
                              program_.values[instruction.results.front()].type.dtype);
    });
  }

  void add(const spmd::Accumulate& accumulate, const spmd::Instruction& instruction) {
    on_each_leader(instruction, [&](int leader) {
      return builder_.accumulate(builder_.part(instruction.operands[0], leader),
                                 builder_.part(instruction.operands[1], leader), accumulate.reduce);
    });
  }

  ValueId own_range(ValueId part, const ShardDim& shard_dim, ValueId result, int axis, int leader) {
    return builder_.narrow(part, shard_dim, leader,
                           [&](int device) { return builder_.grid_of(result).shard(device, axis); });
  }

  void add(const spmd::Narrow& narrow, const spmd::Instruction& instruction) {
    const ValueId result = instruction.results.front();
    const ShardDim& shard_dim = program_.values[result].sharding[narrow.axis].shard_dim;
    on_each_leader(instruction, [&](int leader) {
      return own_range(builder_.part(instruction.operands.front(), leader),
                       builder_.local_dim(shard_dim, result, leader, narrow.axis), result, narrow.axis, leader);
    });
  }

  void add(const spmd::Upload& /*upload*/, const spmd::Instruction& instruction) {
    const ValueId result = instruction.results.front();
    const auto& [outer, inner] = program_.values[result].sharding;
    // What all the devices of another machine need crosses once, unless they stand for a group or load it themselves.
    const bool lands_once = !cluster_.has_collectives() && !has_loaded_inputs_;
    std::map<int, ValueId> landed;
    on_each_leader(instruction, [&](int leader) {
      ValueId part = builder_.part(instruction.operands.front(), kHost);
      if (outer.is_sharded()) part = own_range(part, outer.shard_dim, result, kOuter, leader);
      if (inner.is_sharded())
        part = own_range(part, builder_.local_dim(inner.shard_dim, result, leader, kInner), result, kInner, leader);
      if (outer.is_sharded() || inner.is_sharded() || !cluster_.crosses(kHost, leader) || !lands_once)
        return builder_.transfer(part, leader);
      const auto [there, is_new] = landed.try_emplace(cluster_.rank_of(leader));
      if (is_new) there->second = builder_.transfer(part, leader);
      return builder_.transfer(there->second, leader);
    });
  }

  void add(const spmd::Compute& compute, const spmd::Instruction& instruction) {
    const Grid& grid = builder_.grids.of(compute.shards);
    for (const int leader : builder_.leaders_of(grid)) {
      std::optional<HaloShard> halo;
      if (compute.splits[kOuter] || compute.splits[kInner])
        halo.emplace(builder_, *analysis_.signatures[compute.node], compute, leader);
      if (halo && !halo->has_stencil()) halo.reset();
      Node node = localised(compute, grid, leader, halo);
      if (analysis_.is_view[compute.node]) {
        const ValueId result = instruction.results.front();
        const ValueId view = builder_.emit_view(std::move(node), builder_.part(instruction.operands.front(), leader),
                                                builder_.local_type(result, leader));
        builder_.part(result, leader) = view;
        continue;
      }
      for (const ValueId operand : instruction.operands) node.inputs.push_back(builder_.part(operand, leader));
      for (size_t i = 0; halo && i < node.inputs.size(); ++i) node.inputs[i] = halo->padded(node.inputs[i], i);
      if (node.op.is_builtin() && node.find("shard") != nullptr) take_rows(node, compute);
      const auto comes_later = [&](int axis) { return compute.sums_along[axis] && grid.shard(leader, axis).begin > 0; };
      if (std::ranges::any_of(kMeshAxes, comes_later))
        node.inputs[compute.addend] = builder_.zeros(Type(builder_.type_of(node.inputs[compute.addend])), leader);
      add_shard(std::move(node), compute, instruction.results, leader, halo);
    }
  }

  /// The node with the arguments and the arithmetic of one device's shard.
  Node localised(const spmd::Compute& compute, const Grid& grid, int leader, const std::optional<HaloShard>& halo) {
    const Node& whole = graph_.nodes[compute.node];
    Node node{.op = whole.op,
              .args = whole.args,
              .device = leader,
              .work = analysis_.work(compute.node),
              .flops = analysis_.flops(compute.node)};
    if (!compute.splits[kOuter] && !compute.splits[kInner]) return node;
    const Signature& signature = *analysis_.signatures[compute.node];
    std::vector<std::pair<Split, int64_t>> lengths;
    for (const int axis : kMeshAxes) {
      const std::optional<Split>& split = compute.splits[axis];
      if (!split) continue;
      const int64_t length = grid.shard(leader, axis).length();
      node.flops *= static_cast<double>(length) / static_cast<double>(split->size);
      if (signature.stencil_of(split->factor) == nullptr) {
        lengths.emplace_back(*split, length);
      } else {
        plan_.takes_new_sizes = false;
      }
      if (const Signature::Placed* placed = signature.placed_of(split->factor)) {
        builder_.vary(node, leader, [&](int device) {
          const Shard& own = grid.shard(device, axis);
          return std::vector<Arg>{{"shard", Ints{placed->dim, own.begin * split->inner, own.end * split->inner,
                                                 split->size * split->inner}}};
        });
      }
      if (!analysis_.needs_window[compute.node]) continue;
      const ShardDim along = signature.shard_dim_of(signature.results.front().dims, *split).value();
      const int64_t stride =
          along.inner * product(std::span(graph_.values[whole.outputs.front()].shape).subspan(along.dim + 1));
      builder_.vary(node, leader, [&](int device) {
        return std::vector<Arg>{{"window", Ints{stride, along.size, grid.shard(device, axis).begin, length}}};
      });
    }
    if (halo) halo->add_lengths(lengths);
    signature.write_sizes(node, lengths);
    return node;
  }

  /// A shard of a table's rows cannot tell a bad index from another shard's, so a guard comes first.
  void take_rows(Node& node, const spmd::Compute& compute) {
    const Op& op = graph_.nodes[compute.node].op;
    const char* const on_rows = find_rule(op.name())->on_rows;
    if (on_rows == nullptr) return;
    ValueId& indices = node.inputs[std::get<Operand>(*node.find("indices")).index];
    Type type = builder_.type_of(indices);
    type.dense = true;
    Node guard{.op = OpKind::kGuard,
               .args = {{"self", Operand{0}},
                        {"size", std::get<Ints>(*node.find("shard")).back()},
                        {"ignore_index", std::monostate{}},
                        {"stands_for", op.name()}},
               .work = Work::kMemoryBound};
    indices = builder_.emit(std::move(guard), {indices}, std::move(type), node.device);
    node.op = on_rows;
  }

  /// How a shard of the node comes by partial sums that are wider than its results. None if it has no such sums.
  std::optional<WideSums> wide_sums_of(const Node& whole, const std::vector<ValueId>& results, int device) const {
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] == kNoValue) continue;
      const DType dtype = graph_.values[whole.outputs[i]].dtype;
      if (program_.values[results[i]].type.dtype == dtype) continue;
      const WideSums way = find_rule(whole.op.name())->wide_sums;
      if (way == WideSums::kRounded) return way;
      if (!cluster_.devices[device].accelerator) return WideSums::kFromCopies;
      if (way != WideSums::kRoundedIfBFloat16) return way;
      return dtype == DType::kBFloat16 ? WideSums::kRounded : WideSums::kFromCopies;
    }
    return std::nullopt;
  }

  void add_shard(Node node, const spmd::Compute& compute, const std::vector<ValueId>& results, int leader,
                 std::optional<HaloShard>& halo) {
    const Node& whole = graph_.nodes[compute.node];
    const std::optional<WideSums> sums = wide_sums_of(whole, results, leader);
    if (sums == WideSums::kFromCopies) {
      for (ValueId& input : node.inputs) input = builder_.convert(input, widened(builder_.type_of(input).dtype));
      if (const auto* dtype = std::get_if<int64_t>(node.find("dtype")))
        node.set("dtype", static_cast<int64_t>(widened(static_cast<DType>(*dtype))));
    }
    node.outputs = results;
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] == kNoValue) continue;
      Type type = builder_.local_type(results[i], leader);
      if (halo) type = halo->seen_type(std::move(type), i);
      if (sums) type.dtype = sums == WideSums::kRounded ? graph_.values[whole.outputs[i]].dtype : widened(type.dtype);
      node.outputs[i] = builder_.part(results[i], leader) = builder_.new_part(std::move(type), leader);
    }
    builder_.append(std::move(node));
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] == kNoValue) continue;
      ValueId part = builder_.part(results[i], leader);
      if (halo) part = halo->cropped(part, i);
      if (sums) part = builder_.convert(part, program_.values[results[i]].type.dtype);
      builder_.part(results[i], leader) = part;
    }
  }

  const spmd::Program& program_;
  const Analysis& analysis_;
  const Graph& graph_;
  const Cluster& cluster_;
  bool has_loaded_inputs_;
  Plan plan_;
  PlanBuilder builder_;
  /// For each value, the collective that makes it among `completions_`, or -1. One that has been called is empty.
  std::vector<int> pending_;
  std::vector<std::function<void()>> completions_;
  /// By the instruction that each comes before.
  std::multimap<const spmd::Instruction*, std::function<void()>> relays_;
  std::vector<bool> is_gathered_;
};

}  // namespace

Plan lower(const spmd::Program& program, const Shardings& shardings) {
  const Cluster& cluster = shardings.problem.cluster;
  Grids grids(cluster.size());
  try {
    if (cluster.has_collectives() && cluster.size() > 1)
      return Lowering(program, shardings, grids, group_devices(program, cluster, grids)).run();
  } catch (const UnlikeDevices&) {  // NOLINT(bugprone-empty-catch): each device then gets nodes of its own
  }
  return Lowering(program, shardings, grids, {}).run();
}

}  // namespace tutti
