// When each node of a plan is done, for the simulator.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "plan/offload/ring.h"
#include "plan/plan.h"

namespace tutti {

/// Of the time that launching a kernel takes on the host, the share that the shortest one takes on its accelerator.
inline constexpr double kShareOnDevice = 1.0 / 3;

/// Whether the workers will launch a graph for each stretch between waits, and not each kernel. That is assumed
/// whatever TUTTI_GRAPHS says, which must change no plan.
bool is_likely_replayed(const Problem& problem, const ParallelConfig& config);

/// A leader's time is that of all its group.
/// It is for a run in a steady loop, whose first uploads went beside the run before it where the executor allows that.
class Timeline {
 public:
  Timeline(const Problem& problem, const Plan& plan);

  /// Takes the nodes in order, with the bytes that each reads and writes. Returns how long its device is busy with it.
  double add(int n, double bytes);

  double seconds() const { return end_; }
  /// When each node is done.
  const std::vector<double>& ends() const { return finished_; }

 private:
  /// One end of some links. Copies that overlap share it, and are slowed by nothing at their other ends.
  class Port {
   public:
    /// Takes that much of its free time from `start` on, and returns where that ends.
    double carry(double start, double seconds);

   private:
    /// From when until when.
    std::map<double, double> busy_;
  };

  struct Lane {
    /// When an accelerator's worker has queued its steps so far. It runs ahead of the device.
    double queued = 0;
    /// Its next kernel joins the CUDA graph of the last.
    bool has_open_graph = false;
    double computed = 0;
    /// The time on the wire of all that it receives.
    double incoming = 0;
    bool has_only_uploads = true;
    /// When each of its two streams for copies is free.
    std::array<double, 2> copied{};
    /// The collectives on the second, which may still be under way.
    std::vector<int> background;
    /// When its streams for the host's pinned memory are free, and when each node had left its ring.
    double fetched = 0;
    double offloaded = 0;
    Ring ring;
    std::vector<double> left_ring;
    Port out;
    Port in;
    /// When its stream for other machines is free.
    double networked = 0;
  };

  double ready_at(int n);
  bool is_message(int n) const;
  double cross(int sender, int receiver, double start, double bytes);
  double add_message(int n, double ready);
  double add_transfer(int n, double ready);
  double add_host_copy(int n, double ready);
  double add_streamed(int n, double ready, double seconds);
  double add_collective(int n, double ready);
  double share_with_background(Lane& lane, double start, double wire, double end);
  double add_kernel(int n, double ready, double seconds);
  double leave(int sender, int receiver, double start, double seconds);

  const Cluster& cluster_;
  const Plan& plan_;
  const bool is_replayed_;
  const bool receives_ahead_;
  /// For each value, whether every host has it.
  std::vector<bool> is_loaded_;
  std::vector<Lane> lanes_;
  /// Each machine's network, which its devices share.
  std::vector<Port> outgoing_;
  std::vector<Port> incoming_;
  std::vector<double> queued_;
  std::vector<double> finished_;
  double end_ = 0;
};

}  // namespace tutti
