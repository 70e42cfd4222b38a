#include "plan/propagate/shardings.h"

#include <algorithm>

namespace tutti {

using Kind = Placement::Kind;

Shardings::Shardings(const Problem& given, const Analysis& analysed, const DeviceMap& placed, ShardTable& lists)
    : problem(given),
      analysis(analysed),
      device_map(placed),
      table(lists),
      replicates_(problem.cluster.replicates_small_ops()),
      shardings_(analysis.graph.values.size()),
      made_(shardings_.size()),
      keeps_partial_(analysis.graph.nodes.size()) {
  const std::vector<ValueId>& inputs = analysis.graph.inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Problem::Input& input = problem.inputs[i];
    shardings_[inputs[i]] = table.view_of(
        on_mesh(input.pin != kUnpinned ? Sharding::whole(input.pin) : input.sharding, device_map.config.inner_width));
  }
  follow_nodes();

  bool moved = false;
  const std::vector<int> replacements = problem.replacements();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const auto home = better_home(i, replacements[i])) {
      shardings_[inputs[i]] = *home;
      moved = true;
    }
  }
  if (moved) follow_nodes();
}

std::optional<ShardingView> Shardings::better_home(size_t index, int replacement) const {
  const Problem::Input& input = problem.inputs[index];
  const bool is_state = replacement >= 0 || (!problem.cluster.shared_memory && (input.parameter || input.settles));
  const bool may_move = input.sharding.on_host() ? is_state : device_map.config.moves_inputs || input.settles;
  if (!may_move || input.pin != kUnpinned || input.is_loaded) return std::nullopt;
  const ValueId value = analysis.graph.inputs[index];
  if (replacement >= 0) {
    const ShardingView& next = of(analysis.graph.outputs[replacement]);
    if (std::ranges::none_of(next, &PlacementView::is_partial) && !next[kOuter].on_host()) return next;
  }
  const std::optional<PlacementView> outer = wanted(value, kOuter);
  const std::optional<PlacementView> inner = wanted(value, kInner);
  if (!outer || !inner) return std::nullopt;
  const bool spares = device_map.config.memory.reshards_after_forward() || problem.cluster.shared_memory;
  const Shards& rows = *outer->shards;
  if (outer->is_sharded() || rows.size() == 1 || !spares) return ShardingView{*outer, *inner};
  const PlacementView one_row{.shards = table.one(rows[value % rows.size()].device)};
  return ShardingView{sharded(value, kOuter, rows, *inner).value_or(replicates_ ? *outer : one_row), *inner};
}

std::optional<PlacementView> Shardings::sharded(ValueId value, int axis, const Shards& among,
                                                const PlacementView& other) const {
  const Type& type = analysis.graph.values[value];
  for (int place = 0; place < type.rank() && type.numel() > 0; ++place) {
    const int dim = type.order.empty() ? place : static_cast<int>(type.order[place]);
    const ShardDim shard_dim{.dim = dim, .size = type.shape[dim]};
    if (shard_dim.size < std::ssize(among) || (other.is_sharded() && !are_disjoint(shard_dim, other.shard_dim)))
      continue;
    const Shards*& shards = divided_[{shard_dim.size, axis, &among}];
    if (shards == nullptr) {
      std::vector<int> devices;
      devices.reserve(among.size());
      for (const Shard& shard : among) devices.push_back(shard.device);
      shards = table.intern(divide(0, shard_dim.size, devices, device_map.proportions[axis]));
    }
    return PlacementView{Kind::kShard, shards, shard_dim};
  }
  return std::nullopt;
}

bool Shardings::is_reduced_in_shards(ValueId value) const {
  constexpr int64_t kLeastShardedBytes = int64_t{1} << 20;
  return analysis.graph.values[value].bytes() >= kLeastShardedBytes && !analysis.holds_moments(value);
}

/// On all these devices where that costs no time, and else on the first.
PlacementView Shardings::unsharded(const Shards* shards) const {
  return replicates_ ? replicated_on(shards) : PlacementView{.shards = table.one(shards->front().device)};
}

PlacementView Shardings::needed(int node, int operand, int axis) const {
  if (keeps_partial_[node][axis]) return of(analysis.graph.nodes[node].inputs[operand])[axis];
  const OpPlacement::Along& op = device_map.ops[node].axes[axis];
  if (!op.split) return {.shards = op.shards};
  const Signature& signature = *analysis.signatures[node];
  const Dims& dims = signature.operands[operand];
  const std::optional<ShardDim> shard_dim = signature.shard_dim_of(dims, *op.split);
  if (!shard_dim) return replicated_on(op.shards);
  const Shards* other_side = device_map.ops[node].other_side[axis];
  return {Kind::kShard,
          other_side != nullptr && dims[shard_dim->dim].front() != op.split->factor ? other_side : op.shards,
          *shard_dim};
}

std::optional<PlacementView> Shardings::behind_view(int node, const PlacementView& placement) const {
  if (!placement.is_sharded()) return placement;
  const Signature& signature = *analysis.signatures[node];
  const auto split = signature.split_of(signature.results.front().dims, placement.shard_dim);
  if (!split) return std::nullopt;
  const auto shard_dim = signature.shard_dim_of(signature.operands.front(), *split);
  // A shard of a broadcast is a smaller broadcast.
  return shard_dim ? PlacementView{Kind::kShard, placement.shards, *shard_dim} : replicated_on(placement.shards);
}

/// Where the value's first reader needs it.
std::optional<PlacementView> Shardings::wanted(ValueId value, int axis) const {
  if (analysis.users[value].empty()) return std::nullopt;
  const int user = analysis.users[value].front();
  const Node& node = analysis.graph.nodes[user];
  if (!analysis.is_view[user]) {
    const PlacementView need =
        needed(user, static_cast<int>(std::ranges::find(node.inputs, value) - node.inputs.begin()), axis);
    return need.is_partial() ? std::nullopt : std::optional(need);
  }
  const std::optional<PlacementView> need = wanted(node.outputs.front(), axis);
  if (!need) return need;
  return behind_view(user, *need).value_or(replicated_on(need->shards));
}

void Shardings::follow_view(int index) {
  const Node& node = analysis.graph.nodes[index];
  const Signature& signature = *analysis.signatures[index];
  ShardingView sharding = of(node.inputs.front());
  for (PlacementView& placement : sharding) {
    if (!placement.is_sharded()) continue;
    if (const auto split = signature.split_of(signature.operands.front(), placement.shard_dim)) {
      placement.shard_dim = signature.shard_dim_of(signature.results.front().dims, *split).value();
    } else {
      // One that is only kept needs no copies.
      const bool is_read = !analysis.users[node.outputs.front()].empty();
      placement =
          is_read ? unsharded(placement.shards) : PlacementView{.shards = table.one(placement.shards->front().device)};
    }
  }
  shardings_[node.outputs.front()] = sharding;
}

/// A replica's partial gradient is as large as the whole, while partial activations come and go.
bool Shardings::may_stay_partial(int axis) const {
  const ParallelConfig& config = device_map.config;
  return config.shards_weights(axis) ? config.memory.overlaps_copies() : !config.memory.reduces_at_once();
}

bool Shardings::is_linear(int node, int axis) const {
  if (!analysis.signatures[node] || !may_stay_partial(axis)) return false;
  if (axis == kOuter && device_map.ops[node].micro_batches > 1) return false;
  // Under autocast, each projection's gradient is widened before it is added to the others.
  const Node& own = analysis.graph.nodes[node];
  const auto dtype_of = [&](ValueId value) { return analysis.graph.values[value].dtype; };
  return analysis.signatures[node]->linear ||
         (own.op == OpKind::kConvert && own.origin.backward && device_map.config.shards_weights(axis) &&
          dtype_of(own.outputs.front()) == widened(dtype_of(own.inputs.front())));
}

/// An input may have been left by a plan with another mesh.
bool Shardings::is_on_mesh(const ShardingView& sharding) const {
  const int width = device_map.config.inner_width;
  return std::ranges::all_of(*sharding[kOuter].shards, [&](const Shard& row) { return row.device % width == 0; }) &&
         std::ranges::all_of(*sharding[kInner].shards, [&](const Shard& column) { return column.device < width; });
}

/// Where memory is shared, or gradients are being accumulated, a partial result waits for its reader. Otherwise it goes
/// to its owners at once, while the rest of the backward pass runs.
PlacementView Shardings::after_reducing(ValueId value, int axis, const PlacementView& other) {
  const PlacementView& made = made_[value][axis];
  const Shards* devices = table.devices_of(made.shards);
  if (devices->size() == 1) return {.shards = devices};
  if (may_stay_partial(axis)) {
    ValueId seen = value;
    while (!analysis.users[seen].empty() && analysis.is_view[analysis.users[seen].front()]) {
      seen = analysis.graph.nodes[analysis.users[seen].front()].outputs.front();
    }
    const auto accumulates = [&](int user) {
      return is_linear(user, axis) && analysis.graph.nodes[user].origin.backward;
    };
    const bool is_unread = analysis.users[seen].empty();
    if (is_unread ? !device_map.config.memory.reduces_at_once()
                  : problem.cluster.shared_memory || accumulates(analysis.users[seen].front())) {
      return {Kind::kPartial, devices, {}, made.reduce};
    }
  }
  const std::optional<PlacementView> home = wanted(value, axis);
  const Shards* readers = home ? table.devices_of(home->shards) : devices;
  if (made.reduce == Reduce::kMoments) return unsharded(readers);
  if (home && home->is_sharded() && are_disjoint(*home, other)) return *home;
  // What many need whole is reduced in shards and then gathered, or all of it would cross each device's link.
  if (readers->size() > 1 && (!home || is_reduced_in_shards(value))) {
    if (const auto shards = sharded(value, axis, *readers, other)) return *shards;
  }
  return unsharded(readers);
}

PlacementView Shardings::made_by(int node, size_t result, int axis) const {
  if (keeps_partial_[node][axis]) return of(analysis.graph.nodes[node].inputs.front())[axis];
  const OpPlacement::Along& op = device_map.ops[node].axes[axis];
  if (!op.split) return {.shards = op.shards};
  const Signature& signature = *analysis.signatures[node];
  const Signature::Result& made = signature.results[result];
  if (const auto shard_dim = signature.shard_dim_of(made.dims, *op.split)) return {Kind::kShard, op.shards, *shard_dim};
  return made.reduce == Reduce::kSame ? unsharded(op.shards)
                                      : PlacementView{Kind::kPartial, op.shards, {}, made.reduce};
}

void Shardings::follow_nodes() {
  keeps_partial_.assign(keeps_partial_.size(), {});
  for (int index = 0; index < std::ssize(analysis.graph.nodes); ++index) {
    if (analysis.is_view[index]) {
      follow_view(index);
      continue;
    }
    const Node& node = analysis.graph.nodes[index];
    for (const int axis : kMeshAxes) {
      if (node.inputs.empty() || !of(node.inputs.front())[axis].is_partial() || !is_linear(index, axis)) continue;
      const PlacementView& first = of(node.inputs.front())[axis];
      const auto is_alike = [&](ValueId input) { return of(input)[axis] == first && is_on_mesh(of(input)); };
      keeps_partial_[index][axis] = first.reduce == Reduce::kSum && std::ranges::all_of(node.inputs, is_alike);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId output = node.outputs[i];
      if (output == kNoValue) continue;
      ShardingView& sharding = shardings_[output] =
          made_[output] = {made_by(index, i, kOuter), made_by(index, i, kInner)};
      for (const int axis : {kInner, kOuter}) {
        if (sharding[axis].is_partial()) sharding[axis] = after_reducing(output, axis, sharding[1 - axis]);
      }
    }
  }
}

}  // namespace tutti
