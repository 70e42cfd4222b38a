// The order in which each device runs its nodes, and where it waits for the others.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace tutti {

/// Keeps the recorded order, except that a view which another device waits for comes right after what it views.
void order_nodes(Graph& program);

/// Fills in the plan's streams and waits. Each node waits for its inputs and for the earlier nodes in its `after`.
void add_waits(Plan& plan, const std::vector<std::vector<int>>& after, int devices);

}  // namespace tutti
