// Where every value is under a device map, and where each node needs its operands.
#pragma once

#include <optional>
#include <vector>

#include "plan/pipeline/device_map.h"

namespace tutti {

/// Everything that it is made from must outlive it.
class Shardings {
 public:
  Shardings(const Problem& given, const Analysis& analysed, const DeviceMap& placed, ShardTable& lists);

  /// Where the value's readers find it. A device has at most one partial result of it.
  const ShardingView& of(ValueId value) const { return shardings_[value]; }

  /// What the shards of its node make. If these are partial, they may be reduced at once to give `of(value)`.
  const ShardingView& as_made(ValueId value) const { return made_[value]; }

  ShardingView needed(int node, int operand) const {
    return {needed(node, operand, kOuter), needed(node, operand, kInner)};
  }

  /// Along this axis the node adds partial sums without reducing them, on each device that has them.
  bool keeps_partial_sums(int node, int axis) const { return keeps_partial_[node][axis]; }

  /// Where a view's operand must be for the view to be placed so, with no copy. None if it can be nowhere.
  std::optional<PlacementView> behind_view(int node, const PlacementView& placement) const;

  /// The value's outermost dimension that is long enough and that `other` leaves free, divided along an axis. None if
  /// it has no such dimension.
  std::optional<PlacementView> sharded(ValueId value, int axis, const Shards& among, const PlacementView& other) const;

  /// Whether it is so large that an all-reduce had better be a reduce-scatter and an all-gather.
  bool is_reduced_in_shards(ValueId value) const;

  PlacementView replicated_on(const Shards* shards) const { return {.shards = table.devices_of(shards)}; }

  const Problem& problem;
  const Analysis& analysis;
  const DeviceMap& device_map;
  ShardTable& table;

 private:
  PlacementView needed(int node, int operand, int axis) const;
  PlacementView unsharded(const Shards* shards) const;
  void follow_nodes();
  void follow_view(int index);
  PlacementView made_by(int node, size_t result, int axis) const;
  PlacementView after_reducing(ValueId value, int axis, const PlacementView& other);
  bool may_stay_partial(int axis) const;
  bool is_linear(int node, int axis) const;
  bool is_on_mesh(const ShardingView& sharding) const;
  std::optional<PlacementView> wanted(ValueId value, int axis) const;
  std::optional<ShardingView> better_home(size_t index, int replacement) const;

  bool replicates_;
  std::vector<ShardingView> shardings_;
  std::vector<ShardingView> made_;
  std::vector<ByAxis<bool>> keeps_partial_;
  mutable std::map<std::tuple<int64_t, int, const Shards*>, const Shards*> divided_;
};

}  // namespace tutti
