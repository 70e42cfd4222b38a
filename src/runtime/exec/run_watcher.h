// What a run is doing, for the watchdog and for its message.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "runtime/comm/communicator.h"

namespace tutti {

/// Any thread may call these at any time. They ask the driver.
class RunWatcher {
 public:
  /// `communicator` is null if the run has no program. Both must outlive it.
  RunWatcher(const RunState& run, const Communicator* communicator)
      : run_(run), communicator_(communicator), completed_(run.hardware->size()) {}

  /// It grows as long as anything gets done.
  int64_t progress();
  std::string activities();
  std::string stall_report();

 private:
  bool has_come(int node) const;
  std::string activity(int device) const;
  std::optional<StuckCopy> stuck_copy() const;

  const RunState& run_;
  const Communicator* communicator_;
  std::mutex mutex_;
  /// For each device, its steps up to the first whose event has not been passed.
  std::vector<int> completed_;
};

}  // namespace tutti
