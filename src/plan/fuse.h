// Joins chains of elementwise nodes into single passes over memory.
#pragma once

#include "graph/graph.h"

namespace tutti {

/// Replaces every node that has a formula by a fused node, shared with the neighbours on its device that have its
/// shape. It knows no optimizer: the sum of the gradients and any update after it are just such a chain.
void fuse(Graph& program);

}  // namespace tutti
