// Answers a read on the host, if that is where all its inputs still are.
#pragma once

#include <map>
#include <span>

#include "backend/trace/tape.h"
#include "runtime/pool.h"

namespace tutti {

using HostTensors = std::map<Value*, at::Tensor>;

/// Runs one op on the calling thread, and adds its results to `made`. An input that has no buffer must be there.
void run_op(const PendingOp& op, HostTensors& made);

/// Libraries check token ids and masks that they have just uploaded, and each check would be a plan and a round trip to
/// a device. So a few ops on small integer tensors, which cannot fail and are exact anywhere, run on the calling
/// thread.
///
/// Gives the ops' results their buffers and returns true, or else does nothing. Needs the context's lock.
bool run_on_host(std::span<const PendingOp> ops, Pool& pool);

}  // namespace tutti
