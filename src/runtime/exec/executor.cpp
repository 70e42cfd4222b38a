#include "runtime/exec/executor.h"

#include <ATen/record_function.h>
#include <c10/util/thread_name.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "distributed/transport/process_group.h"
#include "observe/journal.h"
#include "runtime/exec/run_queue.h"
#include "runtime/exec/waiting.h"
#include "runtime/replay/capture_pass.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// Null if no run is under way.
std::shared_ptr<Run> oldest_run(RunQueue& queue) {
  const std::scoped_lock lock(queue.mutex);
  return queue.empty() ? nullptr : queue.under_way().front();
}

std::shared_ptr<Run> newest_in_flight(RunQueue& queue) {
  const std::scoped_lock lock(queue.mutex);
  return queue.in_flight.empty() ? nullptr : queue.in_flight.back();
}

}  // namespace

Executor::Executor(std::shared_ptr<Hardware> hardware, std::shared_ptr<PlanCache> plans)
    : queue_(std::make_shared<RunQueue>(std::move(hardware), std::move(plans))) {
  reset_stats();
  for (int index = 0; index < queue_->hardware->size(); ++index) {
    if (!queue_->hardware->is_local(index)) continue;
    threads_.emplace_back([queue = queue_, index] {
      Device& device = queue->hardware->device(index);
      c10::setThreadName("tutti " + device.name());
      device.serve([&] { queue->work(index); });
    });
  }
  if (!runs_overlap(queue_->hardware->cluster())) return;
  threads_.emplace_back([queue = queue_] {
    c10::setThreadName("tutti monitor");
    queue->monitor();
  });
}

Executor::~Executor() {
  bool idle = false;
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->stopping = true;
    idle = queue_->empty();
  }
  queue_->work_ready.notify_all();
  queue_->flight_changed.notify_all();
  for (std::thread& thread : threads_) idle ? thread.join() : thread.detach();
}

void Executor::submit(std::shared_ptr<const Program> program, Launch launch) {
  RunQueue& queue = *queue_;
  const bool runs_inline = program && program->runs_inline;
  const auto run = std::make_shared<Run>(std::move(program), std::move(launch), queue.hardware, queue.replays.get());
  std::unique_lock lock(queue.mutex);
  queue.waiting.push_back(run);
  if (queue.waiting.size() > 1) return;
  queue.on_caller = runs_inline;
  lock.unlock();
  if (!runs_inline) return queue.work_ready.notify_all();
  const PlainDispatch plain;
  // The profiler has seen these ops already, when they were recorded.
  const at::DisableRecordFunctionGuard unprofiled;
  run->execute_alone();
  lock.lock();
  queue.end_turn(lock);
}

int64_t Executor::progress() const {
  constexpr int kRunShift = 32;
  std::unique_lock lock(queue_->mutex);
  int64_t total = (queue_->turns + queue_->retired) << kRunShift;
  const std::vector<std::shared_ptr<Run>> runs = queue_->under_way();
  lock.unlock();
  for (const auto& run : runs) total += run->watcher().progress();
  return total;
}

void Executor::wait(c10::function_ref<bool(double)> ends_within, double timeout) const {
  RunQueue& queue = *queue_;
  {
    const std::scoped_lock lock(queue.mutex);
    queue.given_up = false;
  }
  if (ends_within(0)) return;
  int64_t seen = -1;
  const auto slice = [&] {
    if (ends_within(kWaitSlice.count())) return Waited::kDone;
    const int64_t before = std::exchange(seen, progress());
    // A run does not end while one of its threads is held in a call to NCCL.
    if (const ProcessGroup* group = queue.hardware->process_group(); group != nullptr && before == seen) group->check();
    const std::scoped_lock lock(queue.mutex);
    return before != seen || queue.empty() || queue.replanning ? Waited::kProgress : Waited::kNothing;
  };
  try {
    wait_with_timeout(timeout, slice, [&] {
      const std::shared_ptr<Run> run = oldest_run(queue);
      std::string report = run ? run->watcher().stall_report() : std::string();
      const std::scoped_lock lock(queue.mutex);
      queue.stuck_at = seen;
      return report;
    });
  } catch (...) {
    const std::scoped_lock lock(queue.mutex);
    queue.given_up = true;
    throw;
  }
}

void Executor::wait_until(c10::function_ref<bool()> over, double timeout) const {
  const auto ends_within = [&](double seconds) {
    std::unique_lock lock(queue_->mutex);
    return seconds > 0 ? queue_->run_over.wait_for(lock, std::chrono::duration<double>(seconds), over) : over();
  };
  wait(ends_within, timeout);
}

void Executor::wait_for(const DistributedBuffer& buffer, double timeout) const {
  wait_until([&] { return buffer.ready() && !queue_->finishing; }, timeout);
  const Events events = buffer.pending();
  if (events.empty()) return;
  bool is_lost = false;
  for (const Event& event : events) {
    const auto ends_within = [&](double seconds) {
      try {
        return event.wait(seconds);
      } catch (const c10::Error&) {
        is_lost = true;
        return true;
      }
    };
    wait(ends_within, timeout);
  }
  // It may have been computed from what another device had left undone.
  const std::shared_ptr<Run> run = newest_in_flight(*queue_);
  if (is_lost || (run && run->sees_lost_device())) wait_until_at_most(0, timeout);
}

void Executor::wait_until_at_most(size_t runs, double timeout) const {
  // Later runs don't count, or a thread that keeps submitting them would hold this one for ever.
  std::unique_lock lock(queue_->mutex);
  const int64_t enough = queue_->retired + queue_->size() - static_cast<int64_t>(runs);
  queue_->wanted = std::max(queue_->wanted, enough);
  if (enough > queue_->retired) queue_->flight_changed.notify_all();
  lock.unlock();
  wait_until([&] { return queue_->retired >= enough; }, timeout);
}

bool Executor::idle() const {
  const std::scoped_lock lock(queue_->mutex);
  return queue_->empty();
}

std::pair<int64_t, std::string> Executor::activity() const {
  const int64_t done = progress();
  const std::shared_ptr<Run> run = oldest_run(*queue_);
  return {done, run ? run->watcher().activities() : std::string()};
}

bool Executor::is_stuck() const {
  std::unique_lock lock(queue_->mutex);
  const std::optional<int64_t> stuck_at = queue_->empty() ? std::nullopt : queue_->stuck_at;
  lock.unlock();
  return stuck_at && *stuck_at == progress();
}

bool Executor::was_given_up() const {
  const std::scoped_lock lock(queue_->mutex);
  return !queue_->empty() && queue_->given_up;
}

void Executor::abandon() {
  keep_caches_from_now_on();
  const std::scoped_lock lock(queue_->mutex);
  for (const auto& run : queue_->waiting) run->faults().abandon();
}

Stats Executor::stats() const {
  std::unique_lock lock(queue_->mutex);
  Stats stats = queue_->stats;
  lock.unlock();
  for (int i = 0; i < std::ssize(stats.devices); ++i)
    stats.devices[i].peak_bytes = std::max(stats.devices[i].peak_bytes, queue_->hardware->device(i).peak_bytes());
  return stats;
}

void Executor::change_stats(c10::function_ref<void(Stats&)> change) {
  const std::scoped_lock lock(queue_->mutex);
  change(queue_->stats);
}

void Executor::reset_stats() {
  Stats stats;
  if (const Cluster& cluster = queue_->hardware->cluster(); cluster.can_offload())
    stats.host_memory_bytes = cluster.host_memory;
  for (int i = 0; i < queue_->hardware->size(); ++i) {
    queue_->hardware->device(i).reset_peak();
    const Cluster::Device& device = queue_->hardware->cluster().devices[i];
    stats.devices.push_back({.name = device.name, .memory_bytes = device.memory});
  }
  const std::scoped_lock lock(queue_->mutex);
  queue_->stats = std::move(stats);
  journal().reset();
  queue_->rank_in_stats = 0;
}

std::optional<StepRecord> Executor::last_step() const {
  std::unique_lock lock(queue_->mutex);
  std::optional<TimedRecord> last = queue_->last_step;
  lock.unlock();
  return last ? std::optional(std::move(*last).complete(*queue_->hardware)) : std::nullopt;
}

}  // namespace tutti
