// One execution of a plan.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/crew.h"
#include "observe/step_record.h"
#include "runtime/program.h"
#include "tutti/stats.h"

namespace tutti {

class Exchange;
namespace wire {
struct Outcome;
}  // namespace wire

/// A node that fails leaves its outputs undefined, and so does every node that reads one. The rest still runs.
/// run.cpp has what the workers do, run_checks.cpp the transfers and what is judged late, run_outcome.cpp what becomes
/// of the outputs, run_watch.cpp what others may ask, and remote/run_*.cpp what several machines add.
class Run {
 public:
  /// `program` is null for a launch that has been refused.
  Run(std::shared_ptr<const Program> program, Launch launch, std::shared_ptr<Hardware> hardware);

  /// A worker may call this once the run before has been queued on its device, to start the first uploads beside it.
  void prefetch(int device);

  /// Called by the worker of each of this machine's devices, once all earlier runs have finished. With `earlier`,
  /// updates are dropped. On an accelerator it only queues the work.
  void execute(int device, const FailureRef& earlier);

  /// In place of all that, one thread of any kind may do the work of a program that is slight.
  void execute_alone(const FailureRef& earlier);

  /// Whether what `execute` has queued is over, after waiting up to `seconds` for that.
  bool drain(int device, double seconds);

  /// Called once, after every device is drained. Waits for the other machines.
  void conclude();

  /// Called once, after that. Makes the outputs ready, and returns what went wrong.
  FailureRef finish();

  /// Any thread may call this at any time. The nodes that have not begun then fail.
  void abandon() { abandoned_ = true; }

  /// These are for after `finish`.
  void count(Stats& stats) const;
  StepRecord record() &&;

  bool has_program() const { return program_ != nullptr; }
  const Plan& plan() const { return program_->plan; }
  bool trains() const { return launch_.trains; }

  /// For the watchdog: any one thread at a time may call these while the workers run.
  int64_t progress();
  std::string activities();
  std::string stall_report();

 private:
  using Clock = std::chrono::steady_clock;

  struct alignas(64) Lane {
    /// The steps that its worker has done or queued.
    std::atomic<int> done = 0;
    /// The device whose worker it waits for, or -1.
    std::atomic<int> waits_for = -1;
    /// The steps up to the first whose fence has not been passed. Only the watchdog uses it.
    int completed = 0;
    /// The steps that are known to have run without a device error, and how far its worker has looked for more.
    std::atomic<int> sound = 0;
    int searched = 0;
    /// If its device has failed, which and where. The run's mutex guards it.
    std::string loss;
    /// After all its work.
    Fence end;
    std::atomic<bool> has_end = false;
    double flops = 0;
    double busy_seconds = 0;
    std::vector<int64_t> bytes_from;
    std::vector<int> unsplit;
    /// How many of the routes' parcels it has looked at for sending directly.
    size_t parcels_seen = 0;
  };

  /// Where a node stands in its device's streams. Its worker sets it before it counts the step as done.
  struct Marks {
    Fence room;
    Fence done;
  };

  /// The fresh random data that crosses a direct link in every run, since a plan's own data may be all zeros.
  struct Trial {
    std::once_flag begun;
    Fence done;
    std::atomic<bool> has_done = false;
  };

  void spare_small_buffers();
  void bind_host_inputs();
  void bind(const FailureRef& earlier);
  void bind_input(size_t index, std::span<const ValueId> parts, bool is_fallback);
  void note_moving(std::shared_ptr<Resident> resident);
  void work_in_crew(int device);
  void take_step(int device);
  void wait(const Step::Wait& until, Lane& lane);
  bool overwrites_for_good(int index) const;
  void run_node(int index);
  void transfer(int index, const at::Tensor& source, at::Tensor& result);
  void note_sound_steps(int device, int until);
  void try_link(size_t sampled);
  void settle_checks();
  void fail(Failure failure, int node = -1);
  void fail_at(int node, const std::exception& error);
  void lose_device(int device, const std::exception& error);
  void fail_to_move(size_t input, const std::exception& error);
  void report_losses();
  std::string memory_advice(int device) const;
  std::string describe(int node) const;
  std::string range_text(int device, int first, int last) const;
  std::string activity(int device);
  int stuck_transfer() const;

  void drop_tainted_outputs();
  bool fall_back(const Launch::Output& output);

  void across(c10::function_ref<void()> work);
  void send_orders();
  void bind_assignment();
  void begin_exchange();
  void begin_lane(int device);
  void vote_if_due(int device, int count);
  void send(int parcel);
  at::Tensor take_source(int parcel);
  void send_results(int index);
  void send_directly(int device, int until);
  void end_lane(int device);
  void receive(int index);
  void await_parcel(int parcel, int device);
  void await_machines(int index);
  void merge(const wire::Outcome& outcome, int rank);
  void hand_back();

  std::shared_ptr<const Program> program_;
  Launch launch_;
  std::shared_ptr<Hardware> hardware_;
  bool shared_memory_;
  std::once_flag host_bound_;
  std::once_flag bound_;
  /// When it was queued, and when its turn came.
  const Clock::time_point start_ = Clock::now();
  Clock::time_point bound_at_ = start_;
  /// These are for a pool of several machines.
  std::shared_ptr<Exchange> exchange_;
  Clock::time_point ordered_at_ = start_;
  int64_t first_output_ = 0;
  /// On rank 0, a value on another machine has a stand-in here.
  std::vector<at::Tensor> slots_;
  /// The inputs that no node releases. Another thread may move their residents while a copy still reads them.
  std::vector<at::Tensor> borrowed_;
  std::vector<std::atomic<int>> uses_left_;
  /// For each input, whether some of it has been overwritten.
  std::vector<std::atomic<bool>> clobbered_;
  /// For each input, whether it stays whole although the plan allows overwriting it.
  std::vector<bool> spared_;
  std::vector<Lane> lanes_;
  std::vector<Marks> marks_;
  StepRecord record_;
  Checks checks_;
  /// One for each of the program's sampled transfers.
  std::vector<Trial> trials_;
  /// The value that is being moved outside the plan, or null. The mutex guards it.
  std::shared_ptr<Resident> moving_;
  std::atomic<bool> abandoned_ = false;
  std::atomic<int> inputs_bound_ = 0;
  std::atomic<bool> failed_ = false;
  std::atomic<int> devices_finished_ = 0;
  kernels::Crew crew_;
  std::mutex mutex_;
  FailureRef failure_;
  int failed_node_ = -1;
  /// What the driver said when the first device failed.
  std::string loss_;
  /// The nodes that were found to have failed after their results had been used.
  std::vector<int> tainted_;
  /// No result can be trusted.
  bool all_tainted_ = false;
};

}  // namespace tutti
