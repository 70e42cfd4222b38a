// One execution of a plan: its life, from its launch's inputs to its outputs.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/exec/device_runner.h"
#include "runtime/exec/run_watcher.h"
#include "runtime/replay/replay_runner.h"
#include "runtime/replay/replays.h"
#include "tutti/stats.h"

namespace tutti {

/// The record of a run, less its accelerators' times, which take a call of the driver each to read.
struct TimedRecord {
  StepRecord record;
  /// May be null.
  std::shared_ptr<const DeviceTimer> timer;
  /// When the run had its turn, by the timer's count.
  double origin = 0;
  /// Null unless other machines had a part in it, which they were asked for at that time.
  std::shared_ptr<const Program> divided{};
  double requested_at = 0;
  /// The timer counts from here.
  Progress::Clock::time_point submitted_at{};

  /// Gives the nodes of this machine's accelerators their spans, by the timer's count.
  void read_timer(const Cluster& cluster);
  StepRecord complete(const Hardware& hardware) &&;
};

/// What becomes of a failed launch is for a `Recovery` to say, from the run's `remains`.
///
///   execute ── seal ─┬─ finish ── drain ─────────────────────────── retire     if runs overlap and nothing has failed
///                    └─ drain ─── conclude ── finish or remains ─── retire     otherwise
///
/// A run that only captures, or that cannot be replayed after all, *is void*. It gives its launch back after `execute`.
class Run {
 public:
  using Clock = Progress::Clock;

  /// `program` is null for a launch that has been refused. `replays` may be null, and must outlive the run's turn.
  Run(std::shared_ptr<const Program> program, Launch launch, std::shared_ptr<Hardware> hardware, Replays* replays);

  /// Called by the worker of each of this machine's devices, once all earlier runs have finished. On an
  /// accelerator it only queues the work.
  void execute(int device);

  /// In place of all that, one thread of any kind may do the work of a program that `runs_inline`.
  void execute_alone();

  bool is_void() const { return is_void_; }

  /// After `conclude`: whether it has failed in a way that CUDA graphs are to blame for, or cannot recover from. If so,
  /// it has made way for a plain run.
  bool gives_way();

  /// In place of `finish`, for a run that is void or gives way: the next run of its launch.
  std::shared_ptr<Run> again();

  /// Called once, when every worker is through. Says whether the run may be finished before it is drained. If so, its
  /// checks have been judged, and whatever is queued on its devices from now on is safe behind it.
  bool seal();

  /// Whether what `execute` has queued is over, after waiting up to `seconds` for that. The run before it must have
  /// been retired, at `previous_end`.
  bool drain(double seconds, Clock::time_point previous_end);

  /// Waits for the other machines, and finds out all that has failed.
  void conclude();

  /// After `drain`: the devices on which an allocation failed, if that is the run's failure and it can be planned
  /// again.
  std::vector<int> short_of_memory() const;

  /// If its inputs are as they were, `give_back` may take the place of `finish`. It drops what has been computed, so
  /// that the launch can be run again.
  bool has_kept_inputs() const;
  Launch give_back();

  /// Makes the outputs ready. On a machine that serves rank 0, it also serves for a run that has failed.
  void finish();

  /// In place of `finish`, after `conclude`. The first run of a launch gives that up as well.
  bool needs_recovery() const { return !launch().assignment && (state_.faults.has_failed() || launch().is_rerun); }
  Remains remains();
  Launch take_launch() { return std::move(state_.launch); }

  /// Tells the threads of a device's failure that came to light after `finish`, and then takes the outputs back. With
  /// `is_followed`, a later run may be the one to blame.
  void retire(bool is_followed);

  /// Any thread may ask a sealed run whether one of the pool's devices has failed.
  bool sees_lost_device() const;

  /// These are for after `retire`.
  void count(Stats& stats) const;
  TimedRecord record() &&;

  double seconds() const { return state_.record.seconds; }
  bool was_skipped() const { return is_skipped_; }
  const Program& program() const { return *state_.whole; }
  const Launch& launch() const { return state_.launch; }

  /// Any thread may use these at any time.
  FaultLog& faults() { return state_.faults; }
  Progress& progress() { return state_.progress; }
  RunWatcher& watcher() { return watcher_; }

 private:
  void bind();
  void follow_choice();
  void read_clock(int device);
  std::vector<Parts> take_outputs();

  RunState state_;
  /// Null if it has no program.
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<DeviceRunner> runner_;
  Replays* replays_;
  Replays::Choice choice_;
  std::optional<ReplayRunner> replay_runner_;
  bool is_void_ = false;
  /// For each device, what a replay takes of its memory.
  Ints replay_bytes_;
  RunWatcher watcher_;
  std::once_flag bound_;
  /// It has no program, or reads what an earlier error has left, so none of it runs.
  bool is_skipped_ = false;
  /// When its turn came, and when its devices were free for it.
  Clock::time_point bound_at_ = state_.submitted_at;
  Clock::time_point begun_at_ = state_.submitted_at;
  std::vector<bool> is_drained_;
  /// It was finished before it was drained, with these outputs.
  bool is_sealed_ = false;
  std::vector<std::weak_ptr<DistributedBuffer>> promised_;
};

}  // namespace tutti
