// Turns pending ops into a run.
#pragma once

#include <vector>

#include "backend/tape.h"
#include "runtime/pool.h"

namespace tutti {

/// Plans the ops, or finds their plan, and queues them. Their results that anyone still holds become resident.
/// Needs the recorder's lock, and does not wait.
void launch(std::vector<PendingOp> ops, Pool& pool, const Config& config);

}  // namespace tutti
