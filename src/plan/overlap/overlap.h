// The passes that bucket the collectives of an SPMD program, and let them run beside its arithmetic. They are for a
// cluster that `has_collectives`.
#pragma once

#include "ir/spmd.h"
#include "plan/propagate/shardings.h"

namespace tutti {

/// Buckets the all-gathers of weights, and starts each bucket while earlier ones are in use. A weight is any value that
/// follows from the inputs by memory-bound ops, as its cast does, and those ops move along with it.
void prefetch_gathers(spmd::Program& program, const Shardings& shardings);

/// Buckets the other all-gathers and the reductions, and waits for each collective only when it is likely to be over or
/// when a matmul needs it. The small ops that read its results are put off with it.
/// `flops` are taken for the nodes' arithmetic.
void overlap_collectives(spmd::Program& program, const Shardings& shardings, std::span<const double> flops);

}  // namespace tutti
