#include "runtime/exec/run_queue.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "observe/journal.h"
#include "runtime/exec/profiled_runs.h"
#include "runtime/exec/waiting.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// While nobody waits for a run in flight, the monitor looks at it this often, or after this share of its time so far.
constexpr std::chrono::duration<double> kLookInterval{1e-3};
constexpr double kLookShare = 1.0 / 16;

constexpr int kMostRetries = 8;

/// How well a run stands for a training step. What a read has left over of a backward pass has no compute-bound node.
int rank_of(const Run& run) {
  if (!run.launch().trains) return 0;
  return std::ranges::any_of(run.program().plan.program.nodes,
                             [](const Node& node) { return is_compute_bound(node.work); })
             ? 2
             : 1;
}

}  // namespace

RunQueue::RunQueue(std::shared_ptr<Hardware> devices, std::shared_ptr<PlanCache> cache)
    : hardware(std::move(devices)),
      plans(std::move(cache)),
      replays(Replays::of(*hardware)),
      workers_(
          static_cast<int>(std::ranges::count(hardware->cluster().devices, hardware->rank(), &Cluster::Device::rank))) {
}

std::vector<std::shared_ptr<Run>> RunQueue::under_way() const {
  std::vector<std::shared_ptr<Run>> runs(in_flight.begin(), in_flight.end());
  if (!waiting.empty()) runs.push_back(waiting.front());
  return runs;
}

void RunQueue::work(int device) {
  const PlainDispatch plain;
  std::unique_lock lock(mutex);
  for (int64_t next = 0;;) {
    work_ready.wait(lock, [&] { return waiting.empty() ? stopping : turns >= next && !on_caller; });
    if (waiting.empty()) return;
    next = turns + 1;
    Run& run = *waiting.front();
    lock.unlock();
    run.execute(device);
    lock.lock();
    if (++workers_done_ == workers_) end_turn(lock);
  }
}

void RunQueue::end_turn(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<Run> run = waiting.front();
  lock.unlock();
  std::shared_ptr<Run> again = run->is_void() ? run->again() : nullptr;
  const bool is_sealed = !again && run->seal();
  lock.lock();
  if (again) {
    put_first(std::move(again));
  } else if (is_sealed) {
    finish(*run, lock);
    waiting.pop_front();
    in_flight.push_back(run);
  } else {
    // What a failed run falls back to must be known to be sound.
    needs_drain_ = true;
    if (!in_flight.empty()) flight_changed.notify_all();
    run_over.wait(lock, [&] { return in_flight.empty(); });
    needs_drain_ = false;
    const Run::Clock::time_point previous_end = retired_at_;
    lock.unlock();
    while (!run->drain(kWaitSlice.count(), previous_end)) continue;
    run->conclude();
    if (run->gives_way()) again = run->again();
    lock.lock();
    if (again) {
      put_first(std::move(again));
    } else if (!retry(*run, lock)) {
      const bool needs_recovery = run->needs_recovery();
      if (!needs_recovery) finish(*run, lock);
      const bool is_rerun = needs_recovery && recover(*run, lock);
      retire(*run, lock);
      if (!is_rerun) {
        waiting.pop_front();
        ++retired;
      }
    }
  }
  ++turns;
  workers_done_ = 0;
  finishing = on_caller = false;
  if (!waiting.empty() || stopping) work_ready.notify_all();
  if (is_sealed || stopping) flight_changed.notify_all();
  run_over.notify_all();
}

/// In the place of the first waiting run, whose launch it goes on with.
void RunQueue::put_first(std::shared_ptr<Run> next) {
  if (waiting.front()->faults().is_abandoned()) next->faults().abandon();
  waiting.front() = std::move(next);
}

/// Puts a run with a smaller plan in the place of one that has run out of memory, if it can. The runs behind it find
/// their inputs wherever the new plan leaves them, and move them. If it is too late for that, the next step gains.
bool RunQueue::retry(Run& run, std::unique_lock<std::mutex>& lock) {
  const std::vector<int> devices = run.short_of_memory();
  if (devices.empty() || !plans || run.launch().retries >= kMostRetries) return false;
  replanning = true;
  lock.unlock();
  const Planned planned = plans->smaller_than(run.program(), run.launch().held, devices);
  lock.lock();
  replanning = false;
  planned.count(stats);
  if (!planned.program || !run.has_kept_inputs()) return false;
  lock.unlock();
  auto next = std::make_shared<Run>(planned.program, run.give_back(), hardware, replays.get());
  lock.lock();
  put_first(std::move(next));
  return true;
}

/// Puts a rerun in the run's place if one is needed, and otherwise makes the launch's outputs ready.
bool RunQueue::recover(Run& run, std::unique_lock<std::mutex>& lock) {
  replanning = true;
  lock.unlock();
  Remains remains = run.remains();
  if (!recovery_) recovery_.emplace(run.take_launch(), hardware, plans);
  std::optional<Recovery::Rerun> rerun = recovery_->resume(std::move(remains));
  auto next = rerun
                  ? std::make_shared<Run>(std::move(rerun->program), std::move(rerun->launch), hardware, replays.get())
                  : nullptr;
  hardware->graph_finished();
  lock.lock();
  replanning = false;
  if (next) {
    put_first(std::move(next));
    return true;
  }
  finishing = true;
  lock.unlock();
  recovery_->settle([&](const std::shared_ptr<DistributedBuffer>& buffer) { run.progress().note_moving(buffer); });
  recovery_.reset();
  lock.lock();
  return false;
}

void RunQueue::finish(Run& run, std::unique_lock<std::mutex>& lock) {
  finishing = true;
  lock.unlock();
  run.finish();
  hardware->graph_finished();
  lock.lock();
}

void RunQueue::retire(Run& run, std::unique_lock<std::mutex>& lock) {
  const bool is_followed = size() > 1;
  lock.unlock();
  run.retire(is_followed);
  if (plans && !run.faults().has_failed()) plans->note_time(run.program(), run.seconds());
  lock.lock();
  retired_at_ = Run::Clock::now();
  journal().run_finished(run.launch().trains);
  if (run.was_skipped()) return;
  run.count(stats);
  const int rank = rank_of(run);
  if (rank >= rank_in_stats) {
    rank_in_stats = rank;
    stats.strategy = name_of(run.program().plan.strategy);
  }
  TimedRecord record = std::move(run).record();
  if (ProfiledRuns& profiled = ProfiledRuns::get(); profiled.is_on()) profiled.add(record, hardware);
  if (rank >= rank_of_last_step_) {
    rank_of_last_step_ = rank;
    last_step = std::move(record);
  }
}

/// Whether the devices would idle while the monitor sleeps. They don't as long as the workers have runs to queue.
bool RunQueue::is_in_a_hurry() const { return needs_drain_ || (wanted > retired && waiting.empty()); }

void RunQueue::monitor() {
  std::unique_lock lock(mutex);
  while (true) {
    flight_changed.wait(lock, [&] { return !in_flight.empty() || (stopping && waiting.empty()); });
    if (in_flight.empty()) return;
    const std::shared_ptr<Run> run = in_flight.front();
    const Run::Clock::time_point previous_end = retired_at_;
    for (const auto start = Run::Clock::now();;) {
      const bool hurries = is_in_a_hurry();
      lock.unlock();
      const bool is_over = run->drain(hurries ? kWaitSlice.count() : 0, previous_end);
      lock.lock();
      if (is_over) break;
      const std::chrono::duration<double> pause = (Run::Clock::now() - start) * kLookShare;
      flight_changed.wait_for(lock, std::clamp(pause, kLookInterval, kWaitSlice), [&] { return is_in_a_hurry(); });
    }
    retire(*run, lock);
    in_flight.pop_front();
    ++retired;
    run_over.notify_all();
  }
}

}  // namespace tutti
