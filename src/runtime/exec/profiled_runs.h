// The runs that end while PyTorch's profiler is on.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/exec/run.h"

namespace tutti {

/// Any thread may call anything.
class ProfiledRuns {
 public:
  /// One node on one of this machine's devices.
  struct Op {
    std::string name;
    int device = 0;
    std::string device_name;
    /// CUPTI sees the same work, kernel by kernel.
    bool is_on_cuda = false;
    std::chrono::steady_clock::time_point begin;
    std::chrono::steady_clock::time_point end;
  };

  /// The process's.
  static ProfiledRuns& get();

  void start();
  bool is_on() const { return is_on_; }
  void add(const TimedRecord& run, std::shared_ptr<const Hardware> hardware);
  /// What the runs since `start` did.
  std::vector<Op> stop();

 private:
  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  std::vector<std::pair<TimedRecord, std::shared_ptr<const Hardware>>> runs_;
};

}  // namespace tutti
