#include "observe/journal.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

namespace tutti {
namespace {

/// The first step makes the optimizer's state and the second moves it, so each needs plans of its own.
constexpr int64_t kSettlingSteps = 3;
constexpr int64_t kSettlingLaunches = 64;
/// A cost is worth a warning once it has taken this long, and this share of the time since the loop settled.
constexpr double kNoticeableSeconds = 10;
constexpr double kNoticeableShare = 0.2;

}  // namespace

double Journal::steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Journal::recorded(bool in_forward) {
  last_active_.store(clock_(), std::memory_order_relaxed);
  if (in_forward) in_step_.store(true, std::memory_order_relaxed);
}

void Journal::uploading(bool pool_is_idle) {
  const double now = clock_();
  const double since = last_active_.exchange(now);
  const std::scoped_lock lock(mutex_);
  if (pool_is_idle && state_.history.steps > 0 && now > since) state_.pause_seconds += now - since;
}

void Journal::launched(std::string_view why, Contents contents) {
  const std::scoped_lock lock(mutex_);
  History& history = state_.history;
  has_launched_ = true;
  ++state_.launches;
  if (!state_.settled_at && (history.steps > kSettlingSteps || state_.launches > kSettlingLaunches))
    state_.settled_at = clock_();
  const auto cause = history.launches.find(why);
  ++(cause != history.launches.end() ? cause->second : history.launches[std::string(why)]);

  if (contents.backward || contents.update) {
    if (!state_.suspects_follow_update || !contents.backward) {
      for (const auto& [line, count] : state_.suspects) history.early_reads[line] += count;
    }
    state_.suspects.clear();
  }
  if (contents.backward) {
    if (history.steps == 0) state_.began = clock_();
    history.steps += std::exchange(state_.updated, false) ? 1 : 0;
    history.data_seconds += std::exchange(state_.pause_seconds, 0);
  }
  if (why.starts_with("a value is read") && in_step_) {
    if (state_.suspects_follow_update) state_.suspects.clear();
    state_.suspects_follow_update = contents.update;
    state_.wants_line = true;
  }
  if (contents.update) {
    state_.updated = true;
    in_step_ = false;
  }
}

void Journal::read_at(std::string (*line)()) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(state_.wants_line, false)) return;
  lock.unlock();
  const std::string where = line();
  lock.lock();
  ++state_.suspects[where];
}

void Journal::planned(double seconds) {
  const std::scoped_lock lock(mutex_);
  if (!state_.settled_at) return;
  ++state_.history.late_plans;
  state_.history.late_plan_seconds += seconds;
}

void Journal::fell_back(std::string_view op, double seconds) {
  const std::scoped_lock lock(mutex_);
  if (state_.settled_at) state_.host_seconds[std::string(op)] += seconds;
}

std::optional<std::string> Journal::take_advice() {
  const std::scoped_lock lock(mutex_);
  const auto share_of = [&](double seconds, bool& has_advised) -> std::optional<std::string> {
    if (has_advised || seconds < kNoticeableSeconds || !state_.settled_at) return std::nullopt;
    const double share = std::min(seconds / (clock_() - *state_.settled_at), 1.0);
    has_advised = share > kNoticeableShare;
    return has_advised ? std::optional(std::to_string(std::lround(100 * share)) + "% of the time") : std::nullopt;
  };
  if (const auto share = share_of(state_.history.late_plan_seconds, has_advised_on_plans_)) {
    return "planning has taken " + *share + ", for " + std::to_string(state_.history.late_plans) +
           " plans, because the steps keep differing in more than their sizes. Run the same ops in every step, or pad "
           "the batches to a few shapes. TUTTI_DEBUG=1 says why each plan is made.";
  }
  double on_host = 0;
  for (const auto& [op, seconds] : state_.host_seconds) on_host += seconds;
  const auto share = share_of(on_host, has_advised_on_host_);
  if (!share) return std::nullopt;
  const std::string& op =
      std::ranges::max_element(state_.host_seconds, {}, [](const auto& entry) { return entry.second; })->first;
  return "ops that run whole on the host have taken " + *share + ", and " + op + " most of all. " +
         (op.starts_with("aten::") || op.starts_with("tutti::")
              ? "Do its work with other ops, or before the data goes to tutti."
              : "Give it a fake kernel and a kernel for your devices, and say how it splits with tutti.register_rule.");
}

void Journal::run_finished(bool trained) {
  const double now = clock_();
  last_active_ = now;
  const std::scoped_lock lock(mutex_);
  if (trained && state_.history.steps > 0) state_.history.seconds = now - state_.began;
}

void Journal::reset() {
  const std::scoped_lock lock(mutex_);
  state_ = {};
  in_step_ = false;
}

History Journal::history() const {
  const std::scoped_lock lock(mutex_);
  return state_.history;
}

Journal& journal() {
  // Never destroyed, since a worker that was left behind may outlive the statics.
  static auto* const journal = new Journal;
  return *journal;
}

}  // namespace tutti
