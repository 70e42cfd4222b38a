#include "backend/trace/loading.h"

#include "backend/trace/launch.h"
#include "cluster/spread.h"

namespace tutti {

bool send_ahead(Value& upload, Pool& pool, const Config& config) {
  const Cluster& cluster = pool.hardware().cluster();
  // The bytes of a storage that `torch.load` has read are yet to get their type and shape.
  const bool is_untyped = upload.type->dtype == DType::kByte && upload.type->shape.size() == 1;
  if (!cluster.is_one_machine_of_accelerators() || pool.hardware().is_imagined() || is_untyped) return false;
  const std::optional<Sharding> spread = spread_over(cluster, *upload.type);
  if (!spread) return false;

  const Sharding& to = *spread;
  // A quarter stays free, so that the first plan can move it from device to device.
  std::vector<int64_t> taken = pool.memory_tracker().bytes();
  to.count_bytes(*upload.type, 1, taken);
  for (int device = 0; device < cluster.size(); ++device) {
    if (taken[device] > cluster.devices[device].memory / 4 * 3) return false;
  }

  upload.buffer->replan(to, pool.id());
  upload.entry = pool.memory_tracker().enter(upload.buffer, to);
  upload.launches = kLaunchesToMove;
  launch_move({upload.buffer, to}, pool, config);
  return true;
}

}  // namespace tutti
