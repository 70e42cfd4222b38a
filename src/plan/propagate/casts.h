// Autocast converts a value once for each op that reads it, and each copy would be gathered on its own.
#pragma once

#include "ir/graph.h"

namespace tutti {

/// Keeps one of each set of equal casts within a forward pass.
Graph with_casts_merged(Graph graph);

}  // namespace tutti
