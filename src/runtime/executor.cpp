#include "runtime/executor.h"

#include <c10/util/thread_name.h>

#include <chrono>
#include <deque>
#include <sstream>
#include <utility>

#include "runtime/host.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// How often a wait looks for an interrupt or a stall.
constexpr auto kWaitSlice = std::chrono::milliseconds(50);

}  // namespace

struct Executor::State {
  std::vector<std::shared_ptr<Device>> devices;

  std::mutex mutex;
  std::condition_variable work_ready;
  std::condition_variable run_over;
  std::deque<std::unique_ptr<Run>> queue;
  int64_t runs_over = 0;
  size_t workers_done = 0;
  /// The first run's outputs are being made ready, and its failure is not yet known.
  bool finishing = false;
  bool stopping = false;
  std::shared_ptr<const Failure> failure;
  std::atomic<bool> has_failure = false;
  Stats stats;
  bool has_trained = false;

  void work(int index) {
    const PlainDispatch plain;
    std::unique_lock lock(mutex);
    for (int64_t next = 0;; ++next) {
      work_ready.wait(lock, [&] { return queue.empty() ? stopping : runs_over == next; });
      if (queue.empty()) return;
      Run& run = *queue.front();
      const auto earlier = failure;
      lock.unlock();
      run.execute(index, *devices[index], earlier);
      lock.lock();
      if (++workers_done == devices.size()) finish(run, lock);
    }
  }

  void finish(Run& run, std::unique_lock<std::mutex>& lock) {
    finishing = true;
    lock.unlock();
    const auto failed = run.finish();
    lock.lock();
    if (!failure) failure = failed;
    has_failure = failure != nullptr;
    run.count(stats);
    if (run.trains() || !has_trained) stats.strategy = name_of(run.strategy());
    has_trained = has_trained || run.trains();
    queue.pop_front();
    ++runs_over;
    workers_done = 0;
    finishing = false;
    if (!queue.empty() || stopping) work_ready.notify_all();
    run_over.notify_all();
  }

  std::string stall_report(double timeout) const {
    std::ostringstream out;
    out << "no device has made progress for " << timeout << " s:";
    for (int i = 0; i < std::ssize(devices); ++i)
      out << ' ' << devices[i]->name() << ' ' << queue.front()->activity(i) << ';';
    out << " raise TUTTI_TIMEOUT if one op can really take that long.";
    return out.str();
  }
};

Executor::Executor(std::vector<std::shared_ptr<Device>> devices) : state_(std::make_shared<State>()) {
  state_->devices = std::move(devices);
  reset_stats();
  for (int index = 0; index < std::ssize(state_->devices); ++index) {
    workers_.emplace_back([state = state_, index] {
      c10::setThreadName("tutti " + state->devices[index]->name());
      state->devices[index]->serve([&] { state->work(index); });
    });
  }
}

Executor::~Executor() {
  bool idle = false;
  {
    const std::scoped_lock lock(state_->mutex);
    state_->stopping = true;
    idle = state_->queue.empty();
  }
  state_->work_ready.notify_all();
  for (std::thread& worker : workers_) idle ? worker.join() : worker.detach();
}

const std::vector<std::shared_ptr<Device>>& Executor::devices() const { return state_->devices; }

void Executor::submit(std::shared_ptr<const Program> program, Launch launch) {
  auto run = std::make_unique<Run>(std::move(program), std::move(launch));
  bool was_idle = false;
  {
    const std::scoped_lock lock(state_->mutex);
    was_idle = state_->queue.empty();
    state_->queue.push_back(std::move(run));
  }
  if (was_idle) state_->work_ready.notify_all();
}

void Executor::wait(c10::function_ref<bool()> over, double timeout) const {
  State& state = *state_;
  bool done = false;
  {
    const std::scoped_lock lock(state.mutex);
    done = over();
  }
  std::pair<int64_t, int64_t> progress{-1, -1};
  // Counted in slices and not by the clock, so that a process that was suspended is not taken to have stalled.
  std::chrono::duration<double> stalled{0};
  while (!done) {
    host().wait([&] {
      std::unique_lock lock(state.mutex);
      done = state.run_over.wait_for(lock, kWaitSlice, over);
      if (done) return;
      const std::pair now{state.runs_over, state.queue.empty() ? 0 : state.queue.front()->steps_done()};
      stalled = now == std::exchange(progress, now) ? stalled + kWaitSlice : kWaitSlice * 0;
      if (stalled.count() >= timeout && !state.queue.empty()) throw DeviceError(state.stall_report(timeout));
    });
  }
}

void Executor::wait_for(const Resident& resident, double timeout) const {
  wait([&] { return resident.ready() && !state_->finishing; }, timeout);
}

void Executor::wait_until_at_most(size_t runs, double timeout) const {
  // Later runs don't count, or a thread that keeps submitting them would hold this one for ever.
  std::unique_lock lock(state_->mutex);
  const int64_t enough = state_->runs_over + std::ssize(state_->queue) - static_cast<int64_t>(runs);
  lock.unlock();
  wait([&] { return state_->runs_over >= enough; }, timeout);
}

bool Executor::idle() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->queue.empty();
}

bool Executor::has_failure() const { return state_->has_failure; }

std::shared_ptr<const Failure> Executor::take_failure() {
  const std::scoped_lock lock(state_->mutex);
  state_->has_failure = false;
  return std::exchange(state_->failure, nullptr);
}

Stats Executor::stats() const {
  const std::scoped_lock lock(state_->mutex);
  Stats stats = state_->stats;
  for (size_t i = 0; i < stats.devices.size(); ++i) stats.devices[i].peak_bytes = state_->devices[i]->peak_bytes();
  return stats;
}

void Executor::change_stats(c10::function_ref<void(Stats&)> change) {
  const std::scoped_lock lock(state_->mutex);
  change(state_->stats);
}

void Executor::reset_stats() {
  const std::scoped_lock lock(state_->mutex);
  state_->stats = {};
  state_->has_trained = false;
  for (const auto& device : state_->devices) {
    device->reset_peak();
    state_->stats.devices.push_back({.name = device->name()});
  }
}

}  // namespace tutti
