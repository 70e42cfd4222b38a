#include "ir/sharding_view.h"

#include <algorithm>

namespace tutti {

double PlacementView::fraction() const {
  return is_sharded() ? static_cast<double>(shards->front().length()) / static_cast<double>(shard_dim.size) : 1;
}

bool are_disjoint(const PlacementView& a, const PlacementView& b) {
  return !a.is_sharded() || !b.is_sharded() || are_disjoint(a.shard_dim, b.shard_dim);
}

bool has_partial_sums(const ShardingView& sharding) {
  return std::ranges::any_of(sharding,
                             [](const PlacementView& one) { return one.is_partial() && one.reduce == Reduce::kSum; });
}

Sharding sharding_of(const ShardingView& view) {
  const auto along = [&](int axis) {
    return Placement{view[axis].kind, view[axis].shard_dim, view[axis].reduce, *view[axis].shards};
  };
  return {{along(kOuter), along(kInner)}};
}

const Shards* ShardTable::all(std::span<const int> devices) {
  Shards shards;
  shards.reserve(devices.size());
  for (const int device : devices) shards.push_back({.device = device});
  return intern(std::move(shards));
}

ShardingView ShardTable::view_of(const Sharding& sharding) {
  const auto along = [&](int axis) {
    const Placement& placement = sharding.axes[axis];
    return PlacementView{placement.kind, intern(placement.shards), placement.shard_dim, placement.reduce};
  };
  return {along(kOuter), along(kInner)};
}

const Shards* ShardTable::devices_of(const Shards* shards) {
  const Shards*& known = devices_[shards];
  if (known != nullptr) return known;
  std::set<Shard> devices;
  for (const Shard& shard : *shards) devices.insert({.device = shard.device});
  return known = intern({devices.begin(), devices.end()});
}

const std::vector<const Shards*>& ShardTable::micro_batches_of(const Shards* shards) {
  std::vector<const Shards*>& known = micro_batches_[shards];
  if (!known.empty()) return known;
  for (auto first = shards->begin(); first != shards->end();) {
    auto end = first + 1;
    while (end != shards->end() && std::ranges::count(first, end, end->device, &Shard::device) == 0) ++end;
    known.push_back(intern({first, end}));
    first = end;
  }
  return known;
}

}  // namespace tutti
