// Writes out the pieces of every node, and the takes, transfers, joins and combines that feed them.
#pragma once

#include "plan/plan.h"
#include "plan/propagate.h"

namespace tutti {

/// Fills in the plan's program, layouts and `joined`. Any choice of axes gives the right values.
Plan lower(const Problem& problem, const Analysis& analysis, const Axes& axes);

}  // namespace tutti
