// Joins chains of elementwise nodes: into single passes over memory on a CPU, and into calls on lists of tensors on an
// accelerator that runs only ATen's kernels.
#pragma once

#include "cluster/cluster.h"
#include "ir/graph.h"

namespace tutti {

/// Replaces every node that has a formula by a fused node or a chain, shared with the neighbours on its device that
/// have its shape. It knows no optimizer: the sum of the gradients and any update after it are just such a chain.
void fuse(Graph& program, const Cluster& cluster);

}  // namespace tutti
