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

/// Rank 0's side. Each machine that has a part in the run is asked, after it has been sent its plan if that is new.
void request_run(RunState& run, Exchange& exchange);
void merge_replies(RunState& run);

/// A worker's side.
struct RequestedRun final : Assignment {
  void bind(RunState& run) override;
  void hand_back(RunState& run) override;

  wire::RunRequest request;
  /// One for each input of the program, undefined if it has no value or is yet to be loaded.
  std::vector<at::Tensor> inputs;
  /// Is called when the run is over, with the program's outputs and the reply to `wire::AskTimes`.
  std::function<void(std::vector<at::Tensor>, const wire::RunReply&, std::vector<float>)> done;
};

}  // namespace tutti
