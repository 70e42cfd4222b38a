// Which cores this process may use, and how CPU devices share them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

namespace tutti {

/// The cores of one CPU device.
struct CoreGroup {
  /// The logical CPUs that its threads are pinned to. Empty leaves them to the scheduler.
  std::vector<int> cpus;
  int threads = 1;
};

/// Divides the usable cores (affinity mask, cgroup quota) among `devices` CPU devices; 0 chooses their number.
std::vector<CoreGroup> core_groups(int devices);

/// Gives the calling thread, and the OpenMP and MKL teams that it starts, the cores of `group`.
/// Other threads keep their own counts.
void adopt_cores(const CoreGroup& group);

/// After a script's own parallel op, OpenMP's threads would spin for milliseconds on the cores that workers need.
void stop_openmp_from_spinning();

/// While one lives, its thread's ATen calls use so many threads.
class ThreadScope {
 public:
  explicit ThreadScope(int threads);
  ~ThreadScope();
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

 private:
  int threads_;
  int blas_threads_;
};

/// For copies on a user's thread, whose team would otherwise take cores from the workers.
struct SerialScope : ThreadScope {
  SerialScope() : ThreadScope(1) {}
};

/// Runs `work` with a thread for each usable core, from a thread that has adopted only some of them.
void on_all_cores(c10::function_ref<void()> work);

}  // namespace tutti
