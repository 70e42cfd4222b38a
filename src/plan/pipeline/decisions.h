// What a plan decided by estimated times, beyond its config.
#pragma once

#include <vector>

#include "ir/key.h"
#include "plan/cost/estimate.h"

namespace tutti {

/// A plan for the same graph at similar sizes decides the same. It then has the same nodes in the same order, which is
/// what lets one plan take the sizes of others.
struct Decisions {
  /// Of the rewritten graph, whose nodes the rest count.
  Key structure;
  std::vector<int> stages;
  /// The arithmetic by which collectives were overlapped.
  std::vector<double> flops;
  /// Which tasks there are, and which each needs.
  Key dependencies;
  std::vector<Task> order;
};

}  // namespace tutti
