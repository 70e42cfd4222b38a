#include "plan/lower/grid.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace tutti {

const Grid& Grids::of(const ByAxis<const Shards*>& shards) {
  const auto [entry, is_new] = known_.try_emplace(shards);
  Grid& grid = entry->second;
  if (!is_new) return grid;
  grid.shards = shards;
  grid.places.assign(devices_ + 1, {-1, -1});
  for (int row = 0; row < std::ssize(*shards[kOuter]); ++row) {
    for (int column = 0; column < std::ssize(*shards[kInner]); ++column) {
      const int device = (*shards[kOuter])[row].device + (*shards[kInner])[column].device;
      grid.places.at(device + 1) = {row, column};
      grid.devices.push_back(device);
    }
  }
  return grid;
}

DeviceGroups group_devices(const spmd::Program& program, const Cluster& cluster, Grids& grids) {
  DeviceGroups groups{std::vector<int>(cluster.size()), std::vector<std::vector<int>>(cluster.size())};
  for (int device = 0; device < cluster.size(); ++device) {
    const auto is_like = [&](const Cluster::Device& other) { return other.is_like(cluster.devices[device]); };
    groups.leaders[device] = static_cast<int>(std::ranges::find_if(cluster.devices, is_like) - cluster.devices.begin());
  }
  // With each grid, the axes along which the first device does what the others don't.
  std::set<std::pair<ByAxis<const Shards*>, ByAxis<bool>>> seen;
  const auto tell_apart = [&](const ByAxis<const Shards*>& shards, const ByAxis<bool>& first_differs) {
    if (!seen.emplace(shards, first_differs).second) return;
    const Grid& grid = grids.of(shards);
    std::map<std::tuple<int, int64_t, int64_t>, int> leaders;
    for (int device = 0; device < cluster.size(); ++device) {
      const auto along = [&](int axis) -> int64_t {
        if (!grid.has(device)) return -1;
        return 2 * grid.shard(device, axis).length() + (first_differs[axis] && grid.place(device, axis) == 0 ? 1 : 0);
      };
      int& leader = groups.leaders[device];
      leader = leaders.try_emplace({leader, along(kOuter), along(kInner)}, device).first->second;
    }
  };
  for (const spmd::Value& value : program.values)
    tell_apart({value.sharding[kOuter].shards, value.sharding[kInner].shards}, {});
  for (const spmd::Instruction& instruction : program.instructions) {
    if (const auto* compute = instruction.as<spmd::Compute>()) tell_apart(compute->shards, compute->sums_along);
  }
  for (int device = 0; device < cluster.size(); ++device) groups.members[groups.leaders[device]].push_back(device);
  return groups;
}

}  // namespace tutti
