// Gives values another sharding between runs, from accelerator to accelerator and one at a time. So a model that fills
// most of its devices needs neither twice their memory nor the host's.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "runtime/exec/program.h"

namespace tutti {

/// A value is put together on one of its new devices, the *hub*, and its new shards are taken from there.
class StateMover {
 public:
  /// It keeps count of what the launch's inputs and the values outside it take on each device.
  StateMover(std::shared_ptr<Hardware> hardware, const Launch& launch);

  /// Whether it is on the pool's accelerators, is no partial result before or after, and has room all the way.
  bool can_move(const DistributedBuffer& buffer, const Sharding& to) const;
  void move(DistributedBuffer& buffer, const Sharding& to);

  /// To the host.
  void evict(DistributedBuffer& buffer);

 private:
  int hub_for(const Sharding& to) const;
  at::Tensor copy(const at::Tensor& dense, int from, int to);

  std::shared_ptr<Hardware> hardware_;
  std::vector<int64_t> used_;
  /// For each link that has been tried, whether it is direct and has passed every check.
  std::map<std::pair<int, int>, bool> is_sound_;
};

}  // namespace tutti
