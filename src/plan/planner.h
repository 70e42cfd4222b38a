// From a recorded graph to a plan: rewrite, split, lower, fuse, order, reuse memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/key.h"
#include "plan/plan.h"
#include "plan/split.h"

namespace tutti {

/// Remembers how it split each structure of graph, so that new shapes only re-cut the pieces. Not thread-safe.
class Planner {
 public:
  Plan plan(Problem problem);

  /// How many structures it has had to search.
  int64_t searches() const { return searches_; }

 private:
  const std::vector<Candidate>& candidates_for(const Problem& problem, const Analysis& analysis);

  LruCache<std::vector<Candidate>> candidates_{256};
  int64_t searches_ = 0;
};

/// The plan that splits the nodes of `problem.graph` on `axes`.
Plan plan_with(const Problem& problem, const Analysis& analysis, const Axes& axes);

/// The strategy, each device's share of the work, and the program.
std::string to_text(const Plan& plan);

}  // namespace tutti
