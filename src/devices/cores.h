// Which cores this process may use, and how CPU devices share them.
#pragma once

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

/// While one lives, its thread's ATen calls use no other thread. After a parallel copy the idle members of the team
/// spin for milliseconds, on cores that the workers need.
class SerialScope {
 public:
  SerialScope();
  ~SerialScope();
  SerialScope(const SerialScope&) = delete;
  SerialScope& operator=(const SerialScope&) = delete;

 private:
  int threads_;
};

}  // namespace tutti
