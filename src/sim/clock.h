// Logical time. Work is computed as it is issued, and these say what a real device would be sure to have finished.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tutti::sim {

/// The `tick`-th piece of work of the stream numbered `lane`. Work counts from 1, so tick 0 is always in the past.
struct Moment {
  size_t lane = 0;
  uint64_t tick = 0;
};

/// A vector clock: for each stream, how much of its work comes before something. A plain value, with no lock.
class Clock {
 public:
  uint64_t at(size_t lane) const { return lane < ticks_.size() ? ticks_[lane] : 0; }

  bool covers(Moment moment) const { return at(moment.lane) >= moment.tick; }
  bool covers(const Clock& other) const {
    for (size_t lane = 0; lane < other.ticks_.size(); ++lane) {
      if (at(lane) < other.ticks_[lane]) return false;
    }
    return true;
  }

  void include(Moment moment) {
    if (moment.lane >= ticks_.size()) ticks_.resize(moment.lane + 1);
    ticks_[moment.lane] = std::max(ticks_[moment.lane], moment.tick);
  }
  void include(const Clock& other) {
    if (other.ticks_.size() > ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t lane = 0; lane < other.ticks_.size(); ++lane) ticks_[lane] = std::max(ticks_[lane], other.ticks_[lane]);
  }

 private:
  std::vector<uint64_t> ticks_;
};

}  // namespace tutti::sim
