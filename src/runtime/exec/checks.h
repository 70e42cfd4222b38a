// Mistakes in data that an accelerator finds long after its worker has moved on. Each is looked for on the device and
// judged on the host, before any input is overwritten and before the run ends.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "devices/event.h"
#include "ir/graph.h"

namespace tutti {

/// Says what is wrong, or nothing.
using Judge = std::function<std::string()>;

/// Any thread may call anything.
class Checks {
 public:
  struct Check {
    int node = 0;
    /// When its evidence is on the host.
    Event ready;
    Judge judge;
    /// For the check of a link, where that comes from.
    int sender = kHost;
  };

  void add(Check check) {
    const std::scoped_lock lock(adding_);
    open_.push_back(std::move(check));
  }

  /// Calls `conclude` with each check so far. It returns only when that has been done, even if another thread is doing
  /// it.
  template <typename Conclude>
  void settle(Conclude conclude) {
    const std::scoped_lock one_at_a_time(settling_);
    std::unique_lock lock(adding_);
    const std::vector<Check> checks = std::exchange(open_, {});
    lock.unlock();
    for (const Check& check : checks) conclude(check);
  }

 private:
  std::mutex adding_;
  std::mutex settling_;
  std::vector<Check> open_;
};

}  // namespace tutti
