// The order in which each device runs its nodes.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace tutti {

/// Keeps the schedule's order, except that a view which another device waits for comes right after what it views.
void send_early(Graph& program);

/// For separate memories: starts each transfer one matmul before it is needed, and puts off each reduction by one, so
/// that copies run beside the arithmetic. Small uploads come first of all, and so can overlap the run before.
void overlap_transfers(Graph& program, const Cluster& cluster);

/// For separate memories: has each device hold what it sends, and wait for the copy at a fixed point of its own stream.
/// Its memory then depends on the plan alone, and never on which worker is ahead.
void add_releases(const Problem& problem, Plan& plan);

}  // namespace tutti
