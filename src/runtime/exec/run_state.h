// What the parts of one run have in common.
#pragma once

#include <memory>
#include <vector>

#include "observe/step_record.h"
#include "runtime/exec/device_timer.h"
#include "runtime/exec/fault_log.h"
#include "runtime/exec/input_claims.h"
#include "runtime/exec/value_table.h"

namespace tutti {

/// What one device has done, for the statistics. Only its worker writes it.
struct alignas(64) Tally {
  double flops = 0;
  double busy_seconds = 0;
  std::vector<int64_t> bytes_from;
  /// The nodes that have no rule. Another machine's are named as in the whole plan.
  std::vector<int> unsplit;
};

struct RunState {
  /// `planned` is null for a launch that has been refused.
  RunState(std::shared_ptr<const Program> planned, Launch launched, std::shared_ptr<Hardware> devices);

  /// This machine's, and the pool's. They differ only on rank 0 of several.
  const Plan& plan() const { return program->plan; }
  const Plan& whole_plan() const { return whole->plan; }
  const Node& node(int index) const { return plan().program.nodes[index]; }
  const Cluster& cluster() const { return hardware->cluster(); }

  /// Since the run was submitted.
  double seconds_at(Progress::Clock::time_point time) const {
    return std::chrono::duration<double>(time - submitted_at).count();
  }

  /// Judges the checks so far, and waits for their evidence if it must.
  void settle_checks();

  const std::shared_ptr<const Program> whole;
  const std::shared_ptr<const Program> program;
  Launch launch;
  const std::shared_ptr<Hardware> hardware;
  const Progress::Clock::time_point submitted_at = Progress::Clock::now();
  ValueTable values;
  InputClaims inputs;
  Progress progress;
  FaultLog faults;
  Checks checks;
  std::vector<Tally> tallies;
  StepRecord record;
  /// Null if its devices share their memory.
  std::shared_ptr<DeviceTimer> timer;
  /// In a replay, where each node that is a copy puts its result. Otherwise empty.
  std::span<const at::Tensor> copy_targets;
  /// Unless it is empty, each transfer notes its result's strides here, by node.
  std::span<Ints> strides_seen;
  /// On rank 0 of several machines, for each of the launch's inputs and outputs, the handle of its parts on the others.
  std::vector<at::Tensor> remote_inputs;
  std::vector<at::Tensor> remote_outputs;
  /// When they were asked for the run, and what that and their replies have cost.
  double requested_at = 0;
  double control_seconds = 0;
  int64_t control_bytes = 0;
  /// The buffers that it has moved out of a capture's memory.
  std::vector<std::weak_ptr<DistributedBuffer>> relocated;
};

/// A worker machine's part in a run, in place of the launch's inputs and outputs.
class Assignment {
 public:
  virtual ~Assignment() = default;

  virtual void bind(RunState& run) = 0;
  /// Keeps the outputs, and tells rank 0 what became of the run, even if it has failed.
  virtual void hand_back(RunState& run) = 0;
};

}  // namespace tutti
