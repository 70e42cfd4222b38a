// The devices, their executor, and the plans that have been made for them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>

#include "graph/key.h"
#include "plan/planner.h"
#include "runtime/executor.h"

namespace tutti {

class Pool {
 public:
  explicit Pool(const std::vector<DeviceSpec>& specs);

  /// Differs from that of every earlier pool.
  uint64_t id() const { return id_; }

  Executor& executor() { return executor_; }

  /// The cached program for `key`, or else a new one for the problem that `describe` returns. The key must tell apart
  /// all problems that differ. One thread at a time.
  std::shared_ptr<const Program> program_for(const Key& key, const Config& config,
                                             c10::function_ref<Problem()> describe);

  /// Runs `work` on the calling thread with plain dispatch. The tensors that it makes are the first device's.
  void on_first_device(c10::function_ref<void()> work);

  /// Makes a dense tensor from `on_first_device`, which nothing else may hold, a value of the pool.
  std::shared_ptr<Resident> adopt(const at::Tensor& tensor) const;

 private:
  const uint64_t id_;
  Executor executor_;
  Planner planner_;
  LruCache<std::shared_ptr<const Program>> programs_;
};

}  // namespace tutti
