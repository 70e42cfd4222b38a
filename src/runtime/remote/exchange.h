// What one machine sends and receives during one run.
//
//   sender's worker     ── make ─┬─ … ─────────────────────── overwrite, or end ──
//   c10d                         └─ send ── wire ─┐        ┌┘
//   receiver's worker   ─ receive ─ … ────────────┴─ use ──
#pragma once

#include <atomic>
#include <mutex>

#include "devices/remote/direct_links.h"
#include "devices/remote/mesh.h"
#include "wire/routes.h"

namespace tutti {

/// A worker's part in a run, in place of the launch's inputs and outputs.
struct Assignment {
  wire::Order order;
  /// One for each input of the program, undefined unless it is on this machine.
  std::vector<at::Tensor> inputs;
  /// Is called with the program's outputs, likewise, when the run is over.
  std::function<void(std::vector<at::Tensor>, wire::Outcome)> done;
};

/// Parcels are named by their nodes. Any thread may call anything, and everything throws once the mesh is lost.
class Exchange {
 public:
  Exchange(const Plan& plan, const Routes& routes, const Hardware& hardware);

  /// Null unless the parcel goes straight from one accelerator to another. What follows is for the other parcels.
  const DirectLinks* direct_way(int node) const;

  /// Of a dense tensor on the host, which is held until the parcel is awaited.
  void send(int node, const at::Tensor& tensor);

  /// Makes room on the host and lets the parcel come, unless that has been done. Only its device's worker calls these.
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
  void hold(std::vector<Mesh::Pending> command) { commands_.push_back(std::move(command)); }

  /// Until all that was begun is over. Every device's worker must have done its steps.
  void finish();

 private:
  struct Parcel {
    std::mutex mutex;
    bool is_begun = false;
    Mesh::Pending pending;
    at::Tensor room;
  };

  struct Poll {
    /// This machine's devices that have yet to get there.
    std::atomic<int> missing = 0;
    std::vector<Mesh::Pending> sent;
    std::mutex mutex;
    std::vector<Mesh::Pending> coming;
    std::vector<at::Tensor> votes;
  };

  Parcel& parcel(int node);
  bool count_votes(Poll& poll);

  const Plan& plan_;
  const Routes& routes_;
  const Hardware& hardware_;
  Mesh& mesh_;
  std::shared_ptr<const DirectLinks> direct_;
  std::vector<Parcel> parcels_;
  std::vector<Poll> polls_;
  std::once_flag listening_;
  std::vector<std::vector<Mesh::Pending>> commands_;
};

}  // namespace tutti
