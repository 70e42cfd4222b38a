// A run on several machines. Each does the steps of its own devices, at rank 0's request, and replies with what became
// of them.
#pragma once

#include <functional>
#include <vector>

#include "distributed/execution/exchange.h"
#include "runtime/exec/run_state.h"

namespace tutti {

/// Any error of `work` ends the pool, since a message that is not sent or not received would leave a machine waiting.
void across_machines(RunState& run, c10::function_ref<void()> work);

/// Rank 0's side.
class RunRequests {
 public:
  explicit RunRequests(RunState& run) : run_(run) {}

  /// To each machine that has a part in the run, after the plan if that is new to it.
  void send(Exchange& exchange);
  void merge_replies();

 private:
  void merge(const wire::RunReply& reply, int rank);

  RunState& run_;
  double sent_at_ = 0;
  int64_t first_output_ = 0;
};

/// A worker's side.
struct RequestedRun final : Assignment {
  void bind(RunState& run) override;
  void hand_back(RunState& run) override;

  wire::RunRequest request;
  /// One for each input of the program, undefined unless it is on this machine.
  std::vector<at::Tensor> inputs;
  /// Is called with the program's outputs, likewise, when the run is over.
  std::function<void(std::vector<at::Tensor>, wire::RunReply)> done;
};

}  // namespace tutti
