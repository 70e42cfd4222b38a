#include "backend/trace/loading.h"

#include <algorithm>
#include <numeric>

#include "backend/trace/launch.h"

namespace tutti {

bool send_ahead(Value& upload, Pool& pool, const Config& config) {
  const Cluster& cluster = pool.hardware().cluster();
  const Shape& shape = upload.type->shape;
  const auto size = std::ranges::find_if(shape, [&](int64_t each) { return each >= cluster.size(); });
  // The bytes of a storage that `torch.load` has read are yet to get their type and shape.
  const bool is_untyped = upload.type->dtype == DType::kByte && shape.size() == 1;
  if (!cluster.is_one_machine_of_accelerators() || size == shape.end() || is_untyped) return false;

  std::vector<int> devices(cluster.size());
  std::iota(devices.begin(), devices.end(), 0);
  std::vector<double> memory(cluster.size());
  for (const int device : devices) memory[device] = static_cast<double>(cluster.devices[device].memory);
  const Sharding to = cluster.size() == 1
                          ? Sharding::whole(0)
                          : Sharding::along({.dim = static_cast<int>(size - shape.begin()), .size = *size},
                                            divide(0, *size, devices, memory));
  // A quarter stays free, so that the first plan can move it from device to device.
  std::vector<int64_t> taken = pool.memory_tracker().bytes();
  to.count_bytes(*upload.type, 1, taken);
  if (std::ranges::any_of(devices, [&](int device) { return taken[device] > cluster.devices[device].memory / 4 * 3; }))
    return false;

  upload.buffer->replan(to, pool.id());
  upload.entry = pool.memory_tracker().enter(upload.buffer, to);
  upload.launches = kLaunchesToMove;
  launch_move({upload.buffer, to}, pool, config);
  return true;
}

}  // namespace tutti
