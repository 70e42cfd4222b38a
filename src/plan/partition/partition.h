// Writes the SPMD program: each op once for each micro-batch, in the order of a schedule. Where an operand's sharding
// differs from what its op needs, a collective comes before the op.
#pragma once

#include <span>

#include "ir/spmd.h"
#include "plan/cost/estimate.h"

namespace tutti {

/// Any device map gives the right values.
spmd::Program partition(const Shardings& shardings, std::span<const Task> order);

}  // namespace tutti
