// What one machine sends and receives during one run.
//
//   sender's worker     ── make ─┬─ … ─────────────────────── overwrite, or end ──
//   c10d                         └─ send ── wire ─┐        ┌┘
//   receiver's worker   ─ receive ─ … ────────────┴─ use ──
#pragma once

#include <atomic>
#include <mutex>

#include "distributed/transport/direct_links.h"
#include "distributed/transport/process_group.h"
#include "distributed/wire/routes.h"

namespace tutti {

/// Messages are named by their nodes. Any thread may call anything, and everything throws once the process group is
/// lost.
class Exchange {
 public:
  Exchange(const Plan& plan, const Routes& routes, const Hardware& hardware);

  /// Null unless the message goes straight from one accelerator to another. What follows is for the other messages.
  const DirectLinks* direct_way(int node) const;

  /// Of a dense tensor on the host, which is held until the message is awaited.
  void send(int node, const at::Tensor& tensor);

  /// Makes room on the host and lets the message come, unless that has been done. Only its device's worker calls these.
  void expect(int node);
  /// Its room, which holds its data once it has been awaited.
  at::Tensor take(int node);

  /// Until it has come or gone.
  void await(int node);

  /// Says that `device` has done `count` steps. If its machine can now vote, it calls `has_failed` and does.
  void vote_if_due(int device, int count, c10::function_ref<bool()> has_failed);

  /// Waits for the votes that this node needs before it overwrites an input, and says whether any is against.
  bool has_failed_elsewhere(int node);

  /// Keeps a command alive until the end. Only the thread that binds the run calls it.
  void hold(std::vector<ProcessGroup::Pending> command) { commands_.push_back(std::move(command)); }

  /// Until all that was begun is over. Every device's worker must have done its steps.
  void finish();

 private:
  struct Message {
    std::mutex mutex;
    bool is_begun = false;
    ProcessGroup::Pending pending;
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

  Message& message(int node);
  bool count_votes(Poll& poll);

  const Plan& plan_;
  const Routes& routes_;
  const Hardware& hardware_;
  ProcessGroup& process_group_;
  std::shared_ptr<const DirectLinks> direct_;
  std::vector<Message> messages_;
  std::vector<Poll> polls_;
  std::once_flag listening_;
  std::vector<std::vector<ProcessGroup::Pending>> commands_;
};

}  // namespace tutti
