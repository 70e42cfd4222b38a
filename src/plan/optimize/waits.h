// Where each device waits for the others.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace tutti {

/// Fills in each device's nodes, and the steps' waits and events. Each node waits for its inputs and for the earlier
/// nodes in its `after`. A commit waits for all the other nodes but commits.
void add_waits(Plan& plan, const std::vector<std::vector<int>>& after, const Cluster& cluster);

}  // namespace tutti
