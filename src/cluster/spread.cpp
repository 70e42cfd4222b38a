#include "cluster/spread.h"

#include <algorithm>
#include <numeric>

namespace tutti {

std::optional<Sharding> spread_over(const Cluster& cluster, const Type& type) {
  const auto size = std::ranges::find_if(type.shape, [&](int64_t each) { return each >= cluster.size(); });
  if (size == type.shape.end()) return std::nullopt;
  if (cluster.size() == 1) return Sharding::whole(0);
  std::vector<int> devices(cluster.size());
  std::iota(devices.begin(), devices.end(), 0);
  std::vector<double> memory(cluster.size());
  for (const int device : devices) memory[device] = static_cast<double>(cluster.devices[device].memory);
  return Sharding::along({.dim = static_cast<int>(size - type.shape.begin()), .size = *size},
                         divide(0, *size, devices, memory));
}

}  // namespace tutti
