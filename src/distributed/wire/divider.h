// Divides a plan among the machines of its pool.
#pragma once

#include <map>
#include <vector>

#include "distributed/wire/routes.h"

namespace tutti {

class Divider {
 public:
  /// `is_loaded` is as in `Problem`, for each of its inputs, or empty. The plan must outlive it.
  Divider(const Plan& plan, const Cluster& cluster, const std::vector<bool>& is_loaded = {});

  /// Those that take part, in order. Rank 0 always does.
  const std::vector<int>& ranks() const { return ranks_; }

  /// For each node of a machine's plan, its place in the whole.
  const std::vector<int>& nodes_of(int rank) const { return machines_[rank].nodes; }

  /// Once for each.
  MachinePlan take(int rank);

 private:
  struct Machine {
    std::vector<int> nodes;
    /// They name the whole plan's nodes and values.
    std::vector<Routes::Leg> legs;
    /// By a transfer's or a collective's first node, and by device.
    std::map<std::pair<int, int>, int> leg_of;
  };

  void find_legs();
  void add_legs(const std::vector<int>& nodes, std::map<std::pair<int, int>, int>& tags);
  Routes::Leg& leg_for(int first_node, int device);
  bool is_elsewhere(ValueId value, int rank) const;
  void take_parts(int rank, MachinePlan& own, bool of_inputs);
  void take_node(int n, int rank, MachinePlan& own);
  ValueId own_value(ValueId value, Graph& own);

  const Plan& plan_;
  const Cluster& cluster_;
  std::vector<int> ranks_;
  std::vector<Machine> machines_;
  std::vector<Routes::Consensus> consensuses_;
  /// For each value, its device, and whether every host has it.
  std::vector<int> home_;
  std::vector<bool> is_loaded_;
  /// For each node that crosses machines, the first node of its transfer or collective. Otherwise -1.
  std::vector<int> first_of_;
  /// For the machine that is being taken, its own number for each value and node.
  std::vector<ValueId> values_;
  std::vector<int> nodes_;
  std::vector<ValueId> taken_;
};

}  // namespace tutti
