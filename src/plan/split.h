// Decides which factor of each node to split: first the batch, then what is left, which is mostly the update.
#pragma once

#include <vector>

#include "plan/plan.h"
#include "plan/propagate.h"

namespace tutti {

/// A dimension that may be the batch. It names no size, so it serves every graph of the same structure.
struct Candidate {
  ValueId value = 0;
  /// -1 for the cut that an input already has.
  int dim = 0;
};

/// One candidate for each distinct region of the graph, the most promising first. `analysis` is of `problem.graph`.
std::vector<Candidate> rank_candidates(const Problem& problem, const Analysis& analysis);

struct Splits {
  Axes axes;
  bool splits_batch = false;
};

Splits choose_splits(const Problem& problem, const Analysis& analysis, const std::vector<Candidate>& candidates);

}  // namespace tutti
