// What one machine sends and receives through its host during one run.
//
//   sender's worker     ── make ─┬─ … ─────────────────────── overwrite, or end ──
//   c10d                         └─ send ── wire ─┐        ┌┘
//   receiver's worker   ─ receive ─ … ────────────┴─ use ──
#pragma once

#include <atomic>
#include <mutex>

#include "devices/hardware.h"
#include "distributed/transport/process_group.h"
#include "distributed/wire/routes.h"

namespace tutti {

/// Legs are named by their places in the routes. Any thread may call anything, and everything throws once the process
/// group is lost.
class Exchange {
 public:
  Exchange(const Plan& plan, const Routes& routes, const Hardware& hardware);

  /// From a dense tensor on the host, which is held until the leg is awaited.
  void send(int leg, const at::Tensor& source);

  /// Makes room on the host for the leg's result and lets its messages come, unless that has been done. Only its
  /// device's worker calls these.
  void expect(int leg);
  /// That room, which holds its data once it has been awaited.
  at::Tensor take(int leg);

  /// Until what it sends has gone, or what it receives has come.
  void await(int leg, bool sends);

  /// Says that `device` has done `count` steps. If its machine can now vote, it calls `has_failed` and does.
  void vote_if_due(int device, int count, c10::function_ref<bool()> has_failed);

  /// Waits for the votes that this node needs before it overwrites an input, and says whether any is against.
  bool has_failed_elsewhere(int node);

  /// Keeps a command alive until the end. Only the thread that binds the run calls it.
  void hold(std::vector<ProcessGroup::Pending> command) { commands_.push_back(std::move(command)); }

  /// Until all that was begun is over. Every device's worker must have done its steps.
  void finish();

 private:
  struct Traffic {
    std::mutex mutex;
    bool is_expected = false;
    std::vector<ProcessGroup::Pending> going;
    std::vector<ProcessGroup::Pending> coming;
    at::Tensor room;
  };

  struct Poll {
    /// This machine's devices that have yet to get there.
    std::atomic<int> missing = 0;
    std::vector<ProcessGroup::Pending> sent;
    std::mutex mutex;
    std::vector<ProcessGroup::Pending> coming;
    std::vector<at::Tensor> votes;
  };

  std::vector<ProcessGroup::Pending> begin(int leg, const at::Tensor& tensor, bool sends);
  bool count_votes(Poll& poll);

  const Plan& plan_;
  const Routes& routes_;
  const Hardware& hardware_;
  ProcessGroup& process_group_;
  std::vector<Traffic> traffic_;
  std::vector<Poll> polls_;
  std::once_flag listening_;
  std::vector<std::vector<ProcessGroup::Pending>> commands_;
};

}  // namespace tutti
