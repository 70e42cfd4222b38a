// The passes that prepare the generated kernels of accelerators.
#pragma once

#include <vector>

#include "cluster/cluster.h"
#include "ir/loop.h"
#include "plan/search/parallel_config.h"

namespace tutti {

/// Replaces the nodes that have a formula by generated nodes, on the devices that can run those. What is fused depends
/// on the program alone, and never on timing.
void generate_kernels(Graph& program, const Cluster& cluster, MemoryPolicy memory);

/// Gives the labels of a loss and the indices of an embedding to a guard of their own, which clamps them and has them
/// checked. The op itself can then no longer fail, and its backward op shares the guard.
void add_guards(Graph& program, const Cluster& cluster);

/// Keeps one of each set of equal views, guards and casts, as of the input that three projections share.
void merge_duplicates(Graph& program, const Cluster& cluster);

/// For each output of a generated node, the operands that it may be written over: those of which the node reads only
/// the element that it is about to store.
std::vector<std::vector<int>> overwritable_operands(const Graph& program, const Node& node);

/// An upper bound on the partial results that a generated node keeps while it runs, if those can be large.
int64_t partial_bytes(const Node& node);

}  // namespace tutti
