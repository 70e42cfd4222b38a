#include "runtime/executor.h"

#include <ATen/record_function.h>
#include <c10/util/thread_name.h>

#include <chrono>
#include <deque>
#include <utility>

#include <algorithm>
#include "observe/journal.h"
#include "runtime/run.h"
#include "runtime/tensors.h"
#include "runtime/waiting.h"

namespace tutti {
namespace {

/// How often a worker that waits for its device looks whether there is a next run to fetch for.
constexpr double kDrainSeconds = 1e-3;

/// How well a run stands for a training step. What a read has left over of a backward pass has no heavy node.
int rank_of(const Run& run) {
  if (!run.trains()) return 0;
  return std::ranges::any_of(run.plan().program.nodes, [](const Node& node) { return is_heavy(node.work); }) ? 2 : 1;
}

}  // namespace

struct Executor::State {
  std::shared_ptr<Hardware> hardware;
  std::mutex mutex;
  std::condition_variable work_ready;
  std::condition_variable run_over;
  std::deque<std::unique_ptr<Run>> queue;
  int64_t runs_over = 0;
  int workers = 0;
  int workers_done = 0;
  /// The first run's outputs are being made ready, and its failure is not yet known.
  bool finishing = false;
  /// The first run is being done by the thread that submitted it.
  bool on_caller = false;
  bool stopping = false;
  /// The progress at which a wait last timed out.
  std::optional<std::pair<int64_t, int64_t>> stuck_at;
  bool given_up = false;
  FailureRef failure;
  std::atomic<bool> has_failure = false;
  Stats stats;
  int rank_in_stats = 0;
  std::optional<StepRecord> last_step;
  int rank_of_last_step = 0;

  void work(int index) {
    const PlainDispatch plain;
    std::unique_lock lock(mutex);
    for (int64_t next = 0;;) {
      work_ready.wait(lock, [&] { return queue.empty() ? stopping : runs_over >= next && !on_caller; });
      if (queue.empty()) return;
      next = runs_over + 1;
      Run& run = *queue.front();
      const FailureRef earlier = failure;
      lock.unlock();
      run.execute(index, earlier);
      bool fetched = false;
      double seconds = 0;
      while (!run.drain(index, seconds)) {
        lock.lock();
        Run* const coming = queue.size() > 1 && !fetched ? queue[1].get() : nullptr;
        lock.unlock();
        if (coming != nullptr) coming->prefetch(index);
        fetched = fetched || coming != nullptr;
        seconds = fetched ? kWaitSlice.count() : kDrainSeconds;
      }
      lock.lock();
      if (++workers_done == workers) finish(run, lock);
    }
  }

  void finish(Run& run, std::unique_lock<std::mutex>& lock) {
    if (hardware->mesh() != nullptr) {
      lock.unlock();
      run.conclude();
      lock.lock();
    }
    finishing = true;
    lock.unlock();
    const FailureRef failed = run.finish();
    hardware->graph_finished();
    lock.lock();
    if (!failure) failure = failed;
    has_failure = failure != nullptr;
    journal().run_finished(run.trains());
    if (run.has_program()) {
      run.count(stats);
      const int rank = rank_of(run);
      if (rank >= rank_in_stats) {
        rank_in_stats = rank;
        stats.strategy = name_of(run.plan().strategy);
      }
      if (rank >= rank_of_last_step) {
        rank_of_last_step = rank;
        last_step = std::move(run).record();
      }
    }
    queue.pop_front();
    ++runs_over;
    workers_done = 0;
    finishing = on_caller = false;
    if (!queue.empty() || stopping) work_ready.notify_all();
    run_over.notify_all();
  }

  std::pair<int64_t, int64_t> progress() { return {runs_over, queue.empty() ? 0 : queue.front()->progress()}; }
};

Executor::Executor(std::shared_ptr<Hardware> hardware) : state_(std::make_shared<State>()) {
  state_->hardware = std::move(hardware);
  reset_stats();
  const std::vector<Machine::Device>& devices = state_->hardware->machine().devices;
  state_->workers = static_cast<int>(std::ranges::count(devices, state_->hardware->rank(), &Machine::Device::rank));
  for (int index = 0; index < state_->hardware->size(); ++index) {
    if (!state_->hardware->is_local(index)) continue;
    workers_.emplace_back([state = state_, index] {
      Device& device = state->hardware->device(index);
      c10::setThreadName("tutti " + device.name());
      device.serve([&] { state->work(index); });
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

void Executor::submit(std::shared_ptr<const Program> program, Launch launch) {
  State& state = *state_;
  const bool is_slight = program && program->is_slight;
  auto run = std::make_unique<Run>(std::move(program), std::move(launch), state.hardware);
  Run& own = *run;
  std::unique_lock lock(state.mutex);
  state.queue.push_back(std::move(run));
  if (state.queue.size() > 1) return;
  state.on_caller = is_slight;
  const FailureRef earlier = state.failure;
  lock.unlock();
  if (!is_slight) return state.work_ready.notify_all();
  const PlainDispatch plain;
  // The profiler has seen these ops already, when they were recorded.
  const at::DisableRecordFunctionGuard unprofiled;
  own.execute_alone(earlier);
  lock.lock();
  state.finish(own, lock);
}

void Executor::wait(c10::function_ref<bool()> over, double timeout) const {
  State& state = *state_;
  {
    const std::scoped_lock lock(state.mutex);
    state.given_up = false;
    if (over()) return;
  }
  std::pair<int64_t, int64_t> seen{-1, -1};
  const auto slice = [&] {
    std::unique_lock lock(state.mutex);
    if (state.run_over.wait_for(lock, kWaitSlice, over)) return Waited::kDone;
    const auto before = std::exchange(seen, state.progress());
    return before != seen || state.queue.empty() ? Waited::kProgress : Waited::kNothing;
  };
  try {
    wait_patiently(timeout, slice, [&] {
      const std::scoped_lock lock(state.mutex);
      state.stuck_at = seen;
      return state.queue.empty() ? std::string() : state.queue.front()->stall_report();
    });
  } catch (...) {
    const std::scoped_lock lock(state.mutex);
    state.given_up = true;
    throw;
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

std::pair<int64_t, std::string> Executor::activity() const {
  constexpr int kRunShift = 32;
  const std::scoped_lock lock(state_->mutex);
  const auto [runs, steps] = state_->progress();
  return {(runs << kRunShift) + steps, state_->queue.empty() ? std::string() : state_->queue.front()->activities()};
}

bool Executor::is_stuck() const {
  const std::scoped_lock lock(state_->mutex);
  return !state_->queue.empty() && state_->stuck_at == state_->progress();
}

bool Executor::was_given_up() const {
  const std::scoped_lock lock(state_->mutex);
  return !state_->queue.empty() && state_->given_up;
}

void Executor::abandon() {
  const std::scoped_lock lock(state_->mutex);
  for (const auto& run : state_->queue) run->abandon();
}

bool Executor::has_failure() const { return state_->has_failure; }

FailureRef Executor::take_failure() {
  const std::scoped_lock lock(state_->mutex);
  state_->has_failure = false;
  return std::exchange(state_->failure, nullptr);
}

Stats Executor::stats() const {
  const std::scoped_lock lock(state_->mutex);
  Stats stats = state_->stats;
  for (int i = 0; i < std::ssize(stats.devices); ++i)
    stats.devices[i].peak_bytes = state_->hardware->device(i).peak_bytes();
  return stats;
}

void Executor::change_stats(c10::function_ref<void(Stats&)> change) {
  const std::scoped_lock lock(state_->mutex);
  change(state_->stats);
}

void Executor::reset_stats() {
  const std::scoped_lock lock(state_->mutex);
  state_->stats = {};
  journal().reset();
  state_->rank_in_stats = 0;
  for (int i = 0; i < state_->hardware->size(); ++i) {
    state_->hardware->device(i).reset_peak();
    const Machine::Device& device = state_->hardware->machine().devices[i];
    state_->stats.devices.push_back({.name = device.name, .memory_bytes = device.memory});
  }
}

std::optional<StepRecord> Executor::last_step() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->last_step;
}

}  // namespace tutti
