// Where a run's time went, beyond `Stats`: why work was launched, and what the devices waited for.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace tutti {

/// Counted and measured since the stats were last reset.
struct History {
  /// Backward passes with no update between them are one step.
  int64_t steps = 0;
  /// From the launch of the first step to the end of the last one's run.
  double seconds = 0;
  /// By cause, as `TUTTI_DEBUG=2` words it.
  std::map<std::string, int64_t, std::less<>> launches{};
  /// The reads that break a step into several graphs, by the user's line, which is empty if it is not known.
  std::map<std::string, int64_t> early_reads{};
  /// The plans that were made once the loop should have settled.
  int64_t late_plans = 0;
  double late_plan_seconds = 0;
  /// Between steps: no device had work, nothing was being recorded, and what came next was an upload.
  double data_seconds = 0;
};

/// Any thread may call anything.
class Journal {
 public:
  struct Contents {
    bool backward = false;
    bool update = false;
  };

  static double steady_seconds();
  explicit Journal(double (*clock)() = steady_seconds) : clock_(clock) {}

  /// `in_forward` says that autograd is tracking a forward pass.
  void recorded(bool in_forward);
  void uploading(bool pool_is_idle);
  void launched(std::string_view why, Contents contents);
  /// After a read. `line` is called, with no lock held, only if that read has launched part of a step.
  void read_at(std::string (*line)());
  void planned(double seconds);
  /// The op has run on the host, while the devices waited.
  void fell_back(std::string_view op, double seconds);
  void run_finished(bool trained);

  void reset();
  History history() const;
  /// A reset doesn't change it.
  bool has_launched() const { return has_launched_; }

  /// What to tell the user if planning or ops on the host take over a fifth of the time. It says each once at most.
  std::optional<std::string> take_advice();

 private:
  /// A read is early only if the step goes on, and a pause is a wait for data only if a step follows it.
  struct State {
    History history{};
    std::map<std::string, int64_t> suspects{};
    /// What looked like an update may have been only the scaling of gradients.
    bool suspects_follow_update = false;
    bool wants_line = false;
    bool updated = true;
    int64_t launches = 0;
    double pause_seconds = 0;
    double began = 0;
    /// When the loop should have settled.
    std::optional<double> settled_at{};
    std::map<std::string, double, std::less<>> host_seconds{};
  };

  double (*clock_)();
  std::atomic<double> last_active_ = 0;
  std::atomic<bool> in_step_ = false;
  std::atomic<bool> has_launched_ = false;
  mutable std::mutex mutex_;
  State state_;
  bool has_advised_on_plans_ = false;
  bool has_advised_on_host_ = false;
};

/// The process's, which is reset with the stats.
Journal& journal();

}  // namespace tutti
