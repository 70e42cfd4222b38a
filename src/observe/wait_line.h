// What to print about long waits.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tutti {

/// A state machine that is told when waits begin and end, and returns the text to write. It has no clock and no lock.
///
/// A terminal gets one line that is redrawn, and erased before the script goes on. Anything else gets one line in all.
/// Short waits that follow each other closely count as one, so a hundred kernels or tensors show as well as one plan.
class WaitLine {
 public:
  static constexpr double kPatienceSeconds = 2;

  explicit WaitLine(bool is_terminal) : is_terminal_(is_terminal) {}

  /// Waits may overlap. The line names the one that began last.
  std::string begin(std::string_view what, double now);
  std::string end(double now);
  std::string tick(double now);

  bool is_waiting() const { return open_ > 0; }

 private:
  const bool is_terminal_;
  std::string what_;
  /// How many waits of that name have ended.
  int64_t done_ = 0;
  int open_ = 0;
  double began_ = 0;
  /// The time spent in waits, less the time between them, as of `changed_`.
  double waited_ = 0;
  double changed_ = 0;
  /// What is on the terminal, or the one line of a log.
  std::string shown_;
};

}  // namespace tutti
