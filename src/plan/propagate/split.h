// Decides which factor of each node to split along each axis of the mesh: first the batch and the weights, then what is
// left, which is mostly the update.
#pragma once

#include <vector>

#include "plan/plan.h"
#include "plan/propagate/propagate.h"

namespace tutti {

/// A dimension that may be sharded. It names no size, so it serves every graph of the same structure.
struct SplitCandidate {
  ValueId value = 0;
  /// Or, counted from -1 down, the axis along which an input is sharded already.
  int dim = 0;
};

/// One candidate for each distinct region of a graph, the most promising first.
struct SplitCandidates {
  std::vector<SplitCandidate> batches;
  std::vector<SplitCandidate> weights;
};

/// `analysis` is of `problem.graph`, or of a rewrite of it.
SplitCandidates rank_candidates(const Problem& problem, const Analysis& analysis);

/// The largest value that every device of a stage makes for itself, if it follows from no input.
constexpr int64_t kMostRepeatedBytes = 16 << 20;

/// Why a node is split.
enum class Role : uint8_t { kRest, kBatch, kWeights };

/// Along one axis of the mesh, for each node.
struct Splits {
  NodeSplits splits;
  std::vector<Role> roles;

  explicit Splits(size_t nodes) : splits(nodes), roles(nodes) {}
};

/// Reads only the config's `parallelism`, `inner_width`, `shards_positions` and `moves_inputs`.
ByAxis<Splits> choose_splits(const Problem& problem, const Analysis& analysis, const SplitCandidates& candidates,
                             const ParallelConfig& config);

}  // namespace tutti
