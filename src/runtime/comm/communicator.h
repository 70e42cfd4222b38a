// Carries out the copies of one run: between cores, between the devices of one machine, or between machines.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "runtime/exec/run_state.h"

namespace tutti {

/// Why the nodes of an abandoned run fail.
inline constexpr const char* kGivenUp = "its pool was given up before it had finished.";

struct StuckCopy {
  int node = 0;
  /// None if it may be any of several.
  std::optional<int> sender{};
};

/// Each call that names a device or a node is made by that device's worker, and queues work on no other device. None
/// but `send` throws: what fails goes to the run's faults.
class Communicator {
 public:
  explicit Communicator(RunState& run) : state(run) {}
  virtual ~Communicator() = default;

  /// Once the inputs are bound, and once this machine's devices are through.
  virtual void start_run() {}
  virtual void finish_run() {}

  /// Before a device's first step and after its last.
  virtual void begin(int /*device*/) {}
  virtual void end(int /*device*/) {}

  /// Around each step. The first is called before it waits for this machine's other workers.
  virtual void before_waits(int /*node*/) {}
  virtual void before_step(int /*node*/) {}
  virtual void after_step(int /*node*/, int /*position*/) {}

  /// With the result of a `kSend` node, before any receiver has it.
  virtual void send(int /*node*/, const at::Tensor& /*tensor*/) {}

  /// Does all of a `kTransfer` or a `kCollective` node.
  virtual void receive(int node);

  /// For the watchdog, on any thread: a check of a link that could have ended and has not.
  virtual std::optional<StuckCopy> stuck_trial() const { return std::nullopt; }

 protected:
  virtual at::Tensor carry(int node, std::span<const at::Tensor> sources) = 0;
  /// In place of that, if a source was not computed.
  virtual void skip(int /*node*/) {}

  RunState& state;
};

/// The one for the run's pool.
std::unique_ptr<Communicator> make_communicator(RunState& run);

/// Defined with the rest of the code for several machines, in distributed/execution.
std::unique_ptr<Communicator> make_c10d_communicator(RunState& run);

/// It asks more than once, so that no event is blamed that is just being passed. A device that has failed is for its
/// worker to report.
bool seems_passed(const Event& event);

}  // namespace tutti
