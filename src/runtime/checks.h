// Mistakes in data that an accelerator finds long after its worker has moved on. Each is looked for on the device and
// judged on the host, before any input is overwritten and before the run ends.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "devices/fence.h"

namespace tutti {

/// Says what is wrong, or nothing.
using Judge = std::function<std::string()>;

/// Any thread may call anything.
class Checks {
 public:
  struct Check {
    int node = 0;
    /// When its evidence is on the host.
    Fence ready;
    Judge judge;
  };

  void add(Check check) {
    const std::scoped_lock lock(adding_);
    open_.push_back(std::move(check));
  }

  /// Waits for the evidence of all checks so far, and calls `fail(node, what)` for each that finds something. It
  /// returns only when that has been done, even if another thread is doing it.
  template <typename Fail>
  void settle(Fail fail) {
    const std::scoped_lock one_at_a_time(settling_);
    std::unique_lock lock(adding_);
    const std::vector<Check> checks = std::exchange(open_, {});
    lock.unlock();
    for (const Check& check : checks) {
      check.ready.wait();
      if (const std::string wrong = check.judge(); !wrong.empty()) fail(check.node, wrong);
    }
  }

 private:
  std::mutex adding_;
  std::mutex settling_;
  std::vector<Check> open_;
};

}  // namespace tutti
