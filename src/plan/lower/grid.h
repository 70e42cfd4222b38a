// Where each device stands in a sharding, and which devices are alike in all of a program's shardings.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "ir/spmd.h"
#include "plan/plan.h"

namespace tutti {

/// The devices of an outer and an inner list of shards.
struct Grid {
  bool has(int device) const { return places[device + 1][kOuter] >= 0; }
  /// Its index in an axis's list.
  int place(int device, int axis) const { return places[device + 1][axis]; }
  const Shard& shard(int device, int axis) const { return (*shards[axis])[place(device, axis)]; }

  ByAxis<const Shards*> shards{};
  /// For the host and then for each device; -1 if it is not there.
  std::vector<ByAxis<int>> places{};
  /// Row by row.
  std::vector<int> devices{};
};

class Grids {
 public:
  explicit Grids(int devices) : devices_(devices) {}

  const Grid& of(const ByAxis<const Shards*>& shards);
  const Grid& of(const ShardingView& sharding) { return of({sharding[kOuter].shards, sharding[kInner].shards}); }

 private:
  int devices_;
  std::map<ByAxis<const Shards*>, Grid> known_;
};

/// Puts equal devices together that have the same instructions, on tensors of the same shapes.
DeviceGroups group_devices(const spmd::Program& program, const Cluster& cluster, Grids& grids);

}  // namespace tutti
