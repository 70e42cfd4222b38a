// Which values share memory, and so which may be overwritten.
//
// Between runs, every part of every value has memory of its own. Within a run, views, narrows and sends may share their
// operands' memory, and so may transfers and concats where the devices share an address space.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace tutti {

/// Adds a copy for each output that would share memory with something else that outlives the run.
void separate_outputs(const Problem& problem, Plan& plan);

/// Fills in the `reuses` of the plan's steps. Returns, for each node, the earlier ones that must be done before it
/// may overwrite anything.
std::vector<std::vector<int>> plan_reuse(const Problem& problem, Plan& plan);

}  // namespace tutti
