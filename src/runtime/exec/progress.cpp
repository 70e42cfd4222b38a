#include "runtime/exec/progress.h"

#include <utility>

namespace tutti {

void Progress::wait(int device, int other, c10::function_ref<bool()> is_over) {
  if (is_over()) return;
  lanes_[device].waits_for = other;
  work_pool_.help_until(is_over);
  lanes_[device].waits_for = -1;
}

void Progress::note_sound_steps(int device, int until) {
  Lane& own = lanes_[device];
  for (; own.searched < until; ++own.searched) {
    const int node = program_->plan.device_nodes[device][own.searched];
    if (!program_->kernels[node] || !events_[node].done) continue;
    if (!events_[node].done.passed()) return;
    own.sound = own.searched + 1;
  }
}

void Progress::note_moving(std::shared_ptr<DistributedBuffer> buffer) {
  moves_.fetch_add(1, std::memory_order_relaxed);
  // A move within one memory waits for nothing.
  if (!has_events_) return;
  const std::scoped_lock lock(mutex_);
  std::swap(moving_, buffer);
}

std::shared_ptr<DistributedBuffer> Progress::moving() const {
  const std::scoped_lock lock(mutex_);
  return moving_;
}

}  // namespace tutti
