// From the SPMD program to the nodes of single devices, on the shapes of their own shards.
#pragma once

#include "ir/spmd.h"
#include "plan/propagate/shardings.h"

namespace tutti {

/// Fills in the plan's program, its groups, its shardings and `gathered`. Where the cluster has collectives, the nodes
/// are written once for each group of devices that are alike.
Plan lower(const spmd::Program& program, const Shardings& shardings);

/// Gives each device its own copy of its leader's nodes, with its own ranges and peers, and of their forecasts. Of the
/// steps only `deferred` is kept.
Plan instantiate(Plan shared, const Problem& problem);

}  // namespace tutti
