// The devices, their executor, and the plans that have been made for them.
#pragma once

#include <future>
#include <memory>

#include "runtime/exec/executor.h"
#include "runtime/exec/memory_tracker.h"
#include "runtime/exec/staging.h"
#include "runtime/plan_cache.h"

namespace tutti {

/// Opens, checks and measures devices on a thread of its own, which is left behind if a driver hangs.
class PoolStart {
 public:
  /// With `workers`, their devices follow this machine's.
  PoolStart(const Config& config, const std::shared_ptr<Workers>& workers);

  /// Waits as a user's thread does, so the caller must hold no lock. A signal handler may call it again meanwhile.
  std::shared_ptr<Hardware> wait() const;

 private:
  struct Status;

  double timeout_;
  std::shared_ptr<Status> status_;
  std::shared_future<std::shared_ptr<Hardware>> hardware_;
};

class Pool {
 public:
  explicit Pool(std::shared_ptr<Hardware> hardware);
  explicit Pool(const Config& config, const std::shared_ptr<Workers>& workers = nullptr)
      : Pool(PoolStart(config, workers).wait()) {}

  /// Differs from that of every earlier pool.
  uint64_t id() const { return id_; }
  Hardware& hardware() const { return *hardware_; }
  Executor& executor() { return executor_; }
  MemoryTracker& memory_tracker() const { return *memory_tracker_; }
  Staging& staging() { return staging_; }

  /// A program that fits beside the bytes `held` on each device and on the host: the cached one for `key`, or else one
  /// with the same outline and new sizes, or else a new one for the problem and lineage that `describe` returns. The
  /// key must tell apart all that differ.
  std::shared_ptr<const Program> program_for(const Key& key, const Config& config, std::span<const int64_t> held,
                                             int64_t held_on_host, c10::function_ref<Outline()> outline,
                                             c10::function_ref<std::shared_ptr<PlanRequest>()> describe);

  /// Runs `work` on the calling thread with plain dispatch. Where memory is shared, the tensors that it makes count as
  /// the first device's.
  void on_host(c10::function_ref<void()> work);

  /// The executor's, with the parameters' names if the user's language knows them. The caller must hold no lock.
  std::optional<StepRecord> last_step() const;

  /// Moves every value out of the devices' own memory, for a pool that is about to go, and is idle or `stuck`. What a
  /// stuck run was to make, and what cannot be read, is left failed.
  void evacuate(double timeout, bool stuck);

 private:
  const uint64_t id_;
  std::shared_ptr<Hardware> hardware_;
  std::shared_ptr<MemoryTracker> memory_tracker_;
  /// Shared with the workers, which plan again what runs out of memory.
  std::shared_ptr<PlanCache> plans_;
  Staging staging_;
  Executor executor_;
};

/// Gives the parameters the names that the user's language knows. The caller must hold no lock.
void name_parameters(StepRecord& step);

/// `DistributedBuffer::stretch` for a user's thread.
DistributedBuffer::Stretch read_stretch(DistributedBuffer& buffer, int64_t begin, int64_t end, double timeout);

}  // namespace tutti
