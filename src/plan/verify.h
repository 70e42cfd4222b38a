// What each stage of planning promises the next. Each of these throws `std::logic_error`, naming the op or the value.
// `wire::validate` checks the waits and events of a finished plan for separate memories.
#pragma once

#include "plan/pipeline/schedule.h"

namespace tutti {

/// An op is split only along a factor that its rule allows.
void verify(const Analysis& analysis, const ByAxis<Splits>& splits);

/// An op's shards are on its stage's devices, and cover its factor once.
void verify(const Analysis& analysis, const DeviceMap& device_map);

/// Every value's sharding suits its shape.
void verify(const Shardings& shardings);

/// Every micro-batch of every op runs once, after those whose results it reads.
void verify(const Shardings& shardings, const Schedule& schedule);

/// The plan's program is a well-formed graph in which only a copy reads from another device, and its inputs and
/// outputs are where their shardings say.
void verify_program(const Plan& plan);

}  // namespace tutti
