// What one machine sends and receives during a run of a plan.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/plan.h"

namespace tutti {

struct Routes {
  /// A range of bytes that passes between one of this machine's devices and another machine's. Either may be the host.
  struct Message {
    int peer = 0;
    bool sends = false;
    /// In the source or in the result.
    int64_t offset = 0;
    int64_t bytes = 0;
    /// No other message between the two machines has it.
    int tag = 0;
  };

  /// One device's part in a transfer or a collective that crosses machines.
  struct Leg {
    int device = 0;
    /// On direct links it is queued before the device's first node from this one on. All machines thus keep one order.
    int before = 0;
    /// What it sends from, and how that must lie in memory.
    ValueId source = kNoValue;
    Type sent{};
    /// The node whose result it receives into, or -1.
    int node = -1;
    /// In an order that all devices share.
    std::vector<Message> messages{};
    /// The devices that take part, if each of them both sends and receives.
    std::vector<int> members{};
    /// Each member's result is all the members' sources, which are of one size.
    bool gathers = false;
  };

  /// The node frees or overwrites the leg's source.
  struct Release {
    int node = 0;
    int leg = 0;
  };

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

  /// The machines that take part, in order. Rank 0 always does.
  std::vector<int> ranks;
  /// In the order of the plan.
  std::vector<Leg> legs;
  std::vector<Release> releases;
  std::vector<Consensus> consensuses;
};

/// What one machine runs of a plan.
struct MachinePlan {
  /// Its own nodes and values. A node has no inputs on other machines, and a sharding lists only its own parts.
  Plan plan;
  Routes routes;
  /// For each input and output of the program, which of its tensor's parts it is in the whole plan.
  std::vector<int> input_parts;
  std::vector<int> output_parts;
};

}  // namespace tutti
