#include "plan/partition/resharder.h"

#include <algorithm>

namespace tutti {
namespace {

/// Steps that make a device's tensor smaller go first, and those that make it larger last. Of two that are alike, the
/// one with contiguous shards gets the larger tensor, which then needs no packing.
bool goes_outer_first(const Type& type, const ShardingView& have, const ShardingView& want) {
  const auto growth = [&](int axis) {
    return static_cast<int>(have[axis].is_sharded()) - static_cast<int>(want[axis].is_sharded());
  };
  if (growth(kOuter) != growth(kInner)) return growth(kOuter) < growth(kInner);
  if (growth(kOuter) == 0) return false;
  return growth(kOuter) < 0 ? is_contiguous(type, want[kOuter].shard_dim)
                            : !is_contiguous(type, have[kOuter].shard_dim);
}

bool is_other_factor_of_same_dim(const PlacementView& a, const PlacementView& b) {
  return a.is_sharded() && b.is_sharded() && a.shard_dim != b.shard_dim && a.shard_dim.dim == b.shard_dim.dim;
}

}  // namespace

Resharder::Resharder(const Shardings& shardings, spmd::Program& program)
    : shardings_(shardings),
      analysis_(shardings.analysis),
      graph_(analysis_.graph),
      cluster_(shardings.problem.cluster),
      table_(shardings.table),
      program_(program),
      known_(graph_.values.size()),
      kept_bytes_(cluster_.size()) {}

/// One device's partial result is the whole, and so is a shard that has all of its dimension.
ShardingView Resharder::simplified(ShardingView sharding) const {
  for (PlacementView& placement : sharding) {
    if (placement.is_replicated() || placement.shards->size() > 1) continue;
    if (placement.is_partial() || placement.shards->front().length() == placement.shard_dim.size)
      placement = shardings_.replicated_on(placement.shards);
  }
  return sharding;
}

ValueId Resharder::new_value(ValueId value, const ShardingView& sharding) {
  const Type& type = graph_.values[value];
  program_.values.push_back(
      {has_partial_sums(sharding) ? partial_type(type, Reduce::kSum) : type, simplified(sharding), is_input(value)});
  source_.push_back(value);
  return static_cast<ValueId>(source_.size() - 1);
}

ShardingView Resharder::micro_batch(ShardingView sharding, size_t index) const {
  PlacementView& outer = sharding[kOuter];
  outer.shards = outer.is_sharded() ? table_.micro_batches_of(outer.shards)[index] : table_.devices_of(outer.shards);
  if (sharding[kInner].is_partial()) sharding[kInner].shards = table_.devices_of(sharding[kInner].shards);
  return sharding;
}

std::vector<ValueId>& Resharder::micro_batches_of(ValueId value) {
  std::vector<ValueId>& placed = known_[value].placed;
  const PlacementView& outer = shardings_.of(value)[kOuter];
  if (placed.empty()) placed.assign(outer.is_sharded() ? table_.micro_batches_of(outer.shards).size() : 1, kNoValue);
  return placed;
}

void Resharder::begin(const Origin& origin, int micro_batch) {
  origin_ = origin;
  micro_batch_ = micro_batch;
}

bool Resharder::serves(const PlacementView& have, const PlacementView& want) const {
  return have == want ||
         (have.is_replicated() && want.is_replicated() && std::ranges::includes(*have.shards, *want.shards));
}

bool Resharder::serves(const ShardingView& have, const ShardingView& want) const {
  return serves(have[kOuter], want[kOuter]) && serves(have[kInner], want[kInner]);
}

/// Placements that come from different meshes may name a device twice, or one that the pool lacks.
bool Resharder::is_valid(const ShardingView& sharding) const {
  if (!are_disjoint(sharding[kOuter], sharding[kInner])) return false;
  const Shards& rows = *table_.devices_of(sharding[kOuter].shards);
  const int reach = std::ranges::max(*sharding[kInner].shards).device;
  const auto overlap = [&](const Shard& row, const Shard& next) { return row.device + reach >= next.device; };
  return rows.back().device + reach < cluster_.size() && std::ranges::adjacent_find(rows, overlap) == rows.end();
}

ValueId Resharder::emit(decltype(spmd::Instruction::what) what, std::vector<ValueId> operands,
                        const ShardingView& sharding) {
  spmd::Value like = program_.values[operands.front()];
  like.sharding = simplified(sharding);
  program_.values.push_back(std::move(like));
  source_.push_back(source_[operands.front()]);
  const auto result = static_cast<ValueId>(source_.size() - 1);
  program_.instructions.push_back({what, std::move(operands), {result}, origin_, micro_batch_});
  return result;
}

ValueId Resharder::rounded(ValueId value, ValueId wide) {
  const ShardingView sharding = program_.values[wide].sharding;
  if (has_partial_sums(sharding) || program_.values[wide].type.dtype == graph_.values[value].dtype) return wide;
  const ValueId result = emit(spmd::Convert{}, {wide}, sharding);
  program_.values[result].type.dtype = graph_.values[value].dtype;
  return result;
}

ValueId Resharder::accumulate(ValueId total, ValueId part, Reduce reduce) {
  if (total == kNoValue) return part;
  return emit(spmd::Accumulate{reduce}, {total, part}, ShardingView(program_.values[part].sharding));
}

ValueId Resharder::emit_view(ValueId value, ValueId operand, const ShardingView& sharding) {
  const int node = analysis_.producer[value];
  const Signature& signature = *analysis_.signatures[node];
  spmd::Compute view{node};
  for (const int axis : kMeshAxes) {
    view.shards[axis] = sharding[axis].shards;
    if (sharding[axis].is_sharded())
      view.splits[axis] = signature.split_of(signature.results.front().dims, sharding[axis].shard_dim).value();
  }
  const ValueId result = new_value(value, sharding);
  program_.values[result].type.dtype = program_.values[operand].type.dtype;
  program_.instructions.push_back({view, {operand}, {result}, origin_, micro_batch_});
  return result;
}

ValueId Resharder::as_placed(ValueId value, size_t micro_batch) {
  if (micro_batches_of(value)[micro_batch] != kNoValue) return micro_batches_of(value)[micro_batch];
  const int node = analysis_.producer[value];
  const ShardingView sharding = this->micro_batch(shardings_.of(value), micro_batch);
  ShardingView behind = sharding;
  const ValueId source = graph_.nodes[node].inputs.front();
  for (const int axis : kMeshAxes) {
    if (sharding[axis].is_sharded()) behind[axis].shard_dim = shardings_.of(source)[axis].shard_dim;
  }
  const ValueId view = emit_view(value, get(source, behind), sharding);
  return micro_batches_of(value)[micro_batch] = view;
}

/// Those that have any of what is wanted.
std::vector<size_t> Resharder::micro_batches_for(ValueId value, const PlacementView& want) const {
  const PlacementView& have = shardings_.of(value)[kOuter];
  if (!have.is_sharded()) return {0};
  const std::vector<const Shards*>& all = table_.micro_batches_of(have.shards);
  const bool by_range = want.is_sharded() && want.shard_dim == have.shard_dim;
  const auto end_of = [](const Shards* shards) { return shards->back().end; };
  std::vector<size_t> indices;
  for (auto each = by_range ? std::ranges::upper_bound(all, want.shards->front().begin, {}, end_of) : all.begin();
       each != all.end() && (!by_range || (*each)->front().begin < end_of(want.shards)); ++each) {
    indices.push_back(each - all.begin());
  }
  return indices;
}

bool Resharder::is_short_lived(ValueId value, const ShardingView& want) const {
  if (!shardings_.device_map.config.memory.reshards_after_forward()) return false;
  const auto gathers = [&](int axis) {
    return shardings_.of(analysis_.base[value])[axis].is_sharded() && !want[axis].is_sharded();
  };
  return is_input(value) || std::ranges::any_of(kMeshAxes, gathers);
}

ValueId Resharder::get(ValueId value, const ShardingView& wanted) {
  const ShardingView want = simplified(wanted);
  const std::vector<size_t> near = micro_batches_for(value, want[kOuter]);
  if (near.size() == 1 && serves(simplified(micro_batch(shardings_.of(value), near.front())), want))
    return as_placed(value, near.front());

  constexpr Lifetime kForGood{INT64_MIN, 0};
  Lifetime lifetime = kForGood;
  if (is_short_lived(value, want)) lifetime = {2 * origin_.layer + (origin_.backward ? 1 : 0), micro_batch_};
  for (const Lifetime& each : {kForGood, lifetime}) {
    for (const ValueId copy : known_[value].copies[each]) {
      if (serves(program_.values[copy].sharding, want)) return copy;
    }
  }
  const ValueId copy = make(value, want);
  const bool is_weight = want[kOuter].is_replicated() && shardings_.of(value)[kOuter].is_sharded();
  if (lifetime != kForGood && is_weight && analysis_.base[value] == value && !origin_.backward) {
    int64_t& kept = kept_bytes_[want[kOuter].shards->front().device];
    if (kept + program_.local_bytes(copy) <= shardings_.device_map.config.kept_bytes) {
      kept += program_.local_bytes(copy);
      lifetime = kForGood;
    }
  }
  known_[value].copies[lifetime].push_back(copy);
  return copy;
}

/// Resharding a view's operand costs no more than resharding the view, unless it is a slice, and others may need it
/// too.
std::optional<ValueId> Resharder::view_of_resharded(ValueId value, const ShardingView& want) {
  const int node = analysis_.producer[value];
  const ValueId source = graph_.nodes[node].inputs.front();
  bool pays = graph_.values[value].numel() >= graph_.values[source].numel();
  ShardingView behind;
  for (const int axis : kMeshAxes) {
    const PlacementView& have = shardings_.of(value)[axis];
    const std::optional<PlacementView> placement = shardings_.behind_view(node, want[axis]);
    if (!placement) return std::nullopt;
    // A reshape would copy a shard with gaps, where no plan counts that.
    if (have.is_replicated() && !have.on_host() && want[axis].is_sharded() && want[axis].shard_dim.outer > 1 &&
        placement->is_sharded() && !shardings_.of(source)[axis].is_sharded())
      return std::nullopt;
    behind[axis] = *placement;
    const bool would_gather = !have.is_sharded() || is_other_factor_of_same_dim(have, want[axis]);
    pays = pays || (shardings_.of(source)[axis].is_sharded() && would_gather);
  }
  if (!pays || !is_valid(behind)) return std::nullopt;
  return emit_view(value, get(source, behind), want);
}

ValueId Resharder::make(ValueId value, const ShardingView& want) {
  if (analysis_.base[value] != value) {
    if (const std::optional<ValueId> view = view_of_resharded(value, want)) return *view;
  }
  // Shards that lie side by side in one memory are gathered for nothing.
  const PlacementView& have = shardings_.of(value)[kOuter];
  const bool is_free = cluster_.shared_memory && is_input(value) && have.is_sharded() && want[kOuter].is_sharded() &&
                       have.shard_dim != want[kOuter].shard_dim;
  if (is_free || is_other_factor_of_same_dim(have, want[kOuter]))
    return reshard({get(value, {shardings_.replicated_on(want[kOuter].shards), want[kInner]})}, want);
  std::vector<ValueId> sources;
  for (const size_t index : micro_batches_for(value, want[kOuter])) sources.push_back(as_placed(value, index));
  return rounded(value, reshard(std::move(sources), want));
}

ValueId Resharder::reshard(std::vector<ValueId> sources, const ShardingView& wanted) {
  const ShardingView want = simplified(wanted);
  ShardingView have = program_.values[sources.front()].sharding;
  if (have[kOuter].on_host()) return emit(spmd::Upload{}, std::move(sources), want);
  if (serves(have[kInner], want[kInner])) return along(kOuter, std::move(sources), want[kOuter], want[kInner]).front();

  const bool may_go_outer_first = is_valid({want[kOuter], have[kInner]});
  const bool may_go_inner_first = std::ranges::all_of(
      sources, [&](ValueId source) { return is_valid({program_.values[source].sharding[kOuter], want[kInner]}); });
  if (may_go_outer_first && (!may_go_inner_first || (sources.size() == 1 && serves(have[kOuter], want[kOuter])) ||
                             goes_outer_first(program_.values[sources.front()].type, have, want))) {
    sources = along(kOuter, std::move(sources), want[kOuter], have[kInner]);
    return along(kInner, std::move(sources), want[kInner], want[kOuter]).front();
  }
  // The axes swap factors, or come from different meshes, so the value passes through a form that has no inner shards.
  PlacementView between = want[kInner];
  if (!may_go_inner_first) between = shardings_.replicated_on(between.shards);
  if (!is_valid({have[kOuter], between})) between = {.shards = table_.one(0)};
  for (ValueId& source : sources) {
    const PlacementView outer = program_.values[source].sharding[kOuter];
    source = along(kInner, {source}, between, outer).front();
  }
  sources = along(kOuter, std::move(sources), want[kOuter], between);
  return along(kInner, std::move(sources), want[kInner], want[kOuter]).front();
}

/// Changes the placement along one axis. `other` is what the result has along the other, where the sources serve it.
std::vector<ValueId> Resharder::along(int axis, std::vector<ValueId> sources, const PlacementView& to,
                                      const PlacementView& other) {
  const PlacementView from = program_.values[sources.front()].sharding[axis];
  if (sources.size() == 1 && serves(from, to)) return sources;
  const auto with = [&](const PlacementView& own) {
    return axis == kOuter ? ShardingView{own, other} : ShardingView{other, own};
  };
  if (is_other_factor_of_same_dim(from, to))
    sources = {step(axis, std::move(sources), with(shardings_.replicated_on(to.shards)))};
  const ValueId value = source_[sources.front()];
  if (from.is_partial() && to.is_replicated() && to.shards->size() > 1 && cluster_.has_collectives() &&
      shardings_.is_reduced_in_shards(value)) {
    if (const auto shards = shardings_.sharded(value, axis, *to.shards, other)) {
      sources = {step(axis, std::move(sources), with(*shards))};
      // What is gathered may as well be narrow, unless it is yet to be added to anything.
      if (shardings_.of(value)[axis].is_partial()) sources = {rounded(value, sources.front())};
    }
  }
  return {step(axis, std::move(sources), with(to))};
}

ValueId Resharder::step(int axis, std::vector<ValueId> sources, const ShardingView& to) {
  const PlacementView from = program_.values[sources.front()].sharding[axis];
  if (from.is_replicated() && to[axis].is_sharded() && serves(from, shardings_.replicated_on(to[axis].shards)))
    return emit(spmd::Narrow{axis}, std::move(sources), to);
  return emit(spmd::Collective{spmd::collective_between(from, to[axis]), axis}, std::move(sources), to);
}

}  // namespace tutti
