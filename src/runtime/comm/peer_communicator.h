// Copies between the separate memories of one machine. The receiver pulls, on one of its own two streams for that.
//
//   sender's kernels     ── make ─┬───────────────────────┬─ release ──
//   receiver's pulls        ready └──┬─ copy ─ copy ─┬────┘
//   receiver's kernels   ──── room ──┘          done └─ use ──
//
// Where a link is not direct, the sender first downloads to pinned memory, once for all its receivers.
#pragma once

#include <atomic>
#include <unordered_map>

#include "ir/collective.h"
#include "runtime/comm/host_copies.h"
#include "runtime/comm/link_trials.h"

namespace tutti {

class PeerCommunicator : public Communicator {
 public:
  explicit PeerCommunicator(RunState& run);

  void start_run() override;
  void begin(int device) override { trials_.begin(device); }
  void send(int node, const at::Tensor& tensor) override;
  std::optional<StuckCopy> stuck_trial() const override { return trials_.stuck(); }

 protected:
  /// Where a copy is to put its result. Undefined if it allocates that.
  virtual at::Tensor target_of(int node) {
    return state.copy_targets.empty() ? at::Tensor() : state.copy_targets[node];
  }

 private:
  /// A sent tensor in pinned memory.
  struct Staged {
    Arrival copy{};
    std::atomic<int> readers_left = 0;
  };

  at::Tensor carry(int node, std::span<const at::Tensor> sources) override;
  void skip(int node) override;
  Arrival take_staged(int send);
  void pull(int node, std::span<const at::Tensor> sources, std::span<const Pulls::Copy> copies,
            const at::Tensor& result);
  SideStream stream_for(int node) const;

  LinkTrials trials_;
  HostCopies host_copies_{state};
  /// By the node that sends it. Empty if all the links of the run are direct.
  std::unordered_map<int, Staged> staged_;
};

}  // namespace tutti
