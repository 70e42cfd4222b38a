#include "observe/wait_line.h"

#include <algorithm>
#include <utility>

namespace tutti {
namespace {

constexpr const char* kEraseLine = "\r\033[K";
/// After a longer pause, the next wait counts from zero.
constexpr double kLongestPauseSeconds = 0.5;

}  // namespace

std::string WaitLine::begin(std::string_view what, double now) {
  if (open_++ == 0) {
    const double pause = now - std::exchange(changed_, now);
    waited_ = pause > kLongestPauseSeconds ? 0 : std::max(waited_ - pause, 0.0);
    if (waited_ == 0) began_ = now;
    if (waited_ == 0) done_ = 0;
  }
  if (what != what_) done_ = 0;
  what_ = what;
  return tick(now);
}

std::string WaitLine::end(double now) {
  ++done_;
  if (--open_ > 0) return "";
  // Without a bound, the short waits of a training loop would be shown for as long again.
  waited_ = std::min(waited_ + now - std::exchange(changed_, now), kPatienceSeconds + kLongestPauseSeconds);
  return is_terminal_ && !std::exchange(shown_, {}).empty() ? kEraseLine : "";
}

std::string WaitLine::tick(double now) {
  if (open_ == 0 || waited_ + now - changed_ < kPatienceSeconds) return "";
  if (!is_terminal_) return shown_.empty() ? shown_ = "tutti: " + what_ + ", which takes a while.\n" : "";
  const std::string line = "tutti: " + what_ + (done_ > 0 ? ", " + std::to_string(done_) + " done, " : ", ") +
                           std::to_string(static_cast<int64_t>(now - began_)) + " s";
  return std::exchange(shown_, line) == line ? "" : kEraseLine + line;
}

}  // namespace tutti
