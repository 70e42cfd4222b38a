// What one machine sends and receives during a run of a plan. Every machine works its own out from the same plan.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/plan.h"

namespace tutti {

struct Routes {
  /// A transfer between this machine and another is a *message*.
  enum class Way : uint8_t { kNone, kIn, kOut };

  /// No input may be overwritten once a node has failed, on whichever machine. So each machine tells those that are
  /// about to overwrite whether it has had a failure, as soon as its part of the nodes that may fail is over.
  struct Consensus {
    /// It decides for the nodes that overwrite, from this one up to the `first` of the next consensus.
    int first = 0;
    /// For each device, how many steps it must have done before its machine votes.
    std::vector<int> counts{};
    /// The machines that need the result.
    std::vector<int> listeners{};
  };

  Routes(const Plan& plan, const Cluster& cluster, int rank);

  /// The machines that take part, in order. Rank 0 always does.
  std::vector<int> ranks;
  /// For each node.
  std::vector<Way> ways;
  /// The nodes that are messages, in order.
  std::vector<int> messages;
  /// For each value, the messages that send it to other machines.
  std::vector<std::vector<int>> sends;
  std::vector<Consensus> consensuses;
};

}  // namespace tutti
