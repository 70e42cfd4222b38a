// Shardings that are cheap to copy and to compare, for the planner. Their lists of shards lie in a table.
#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "ir/sharding.h"

namespace tutti {

struct PlacementView {
  Placement::Kind kind = Placement::Kind::kReplicate;
  const Shards* shards = nullptr;
  ShardDim shard_dim{};
  Reduce reduce = Reduce::kSum;

  bool is_replicated() const { return kind == Placement::Kind::kReplicate; }
  bool is_sharded() const { return kind == Placement::Kind::kShard; }
  bool is_partial() const { return kind == Placement::Kind::kPartial; }
  bool on_host() const { return shards->front().device == kHost; }
  /// The fraction of the value that the first device has.
  double fraction() const;

  auto operator<=>(const PlacementView&) const = default;
};

using ShardingView = ByAxis<PlacementView>;

/// Whether one value can have both: they shard no factor twice.
bool are_disjoint(const PlacementView& a, const PlacementView& b);

bool has_partial_sums(const ShardingView& sharding);

Sharding sharding_of(const ShardingView& view);

/// Keeps one copy of each list of shards, so that equal ones have the same address.
class ShardTable {
 public:
  const Shards* intern(Shards shards) { return &*lists_.insert(std::move(shards)).first; }
  const Shards* one(int device) { return intern({{.device = device}}); }
  /// Shards without ranges.
  const Shards* all(std::span<const int> devices);

  ShardingView view_of(const Sharding& sharding);

  /// One shard without a range for each device among `shards`, in order.
  const Shards* devices_of(const Shards* shards);

  /// The list in stretches in which no device comes twice.
  const std::vector<const Shards*>& micro_batches_of(const Shards* shards);

 private:
  std::set<Shards> lists_;
  std::map<const Shards*, const Shards*> devices_;
  std::map<const Shards*, std::vector<const Shards*>> micro_batches_;
};

}  // namespace tutti
