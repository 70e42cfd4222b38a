// The text form of each stage of planning, for debugging and tests. Those of graphs and of the SPMD program are in ir/.
//
// An op is named by its first result, as in `%4 = aten::mm`. `1[64:128]` is a shard: a device and its range.
// What follows an `x` is along the inner axis of the mesh.
#pragma once

#include <string>

#include "plan/pipeline/schedule.h"

namespace tutti {

/// For each op, the factor that is split, and why.
std::string to_text(const Analysis& analysis, const ByAxis<Splits>& splits);

/// The stages' devices, and then each op's stage and shards. A bar separates micro-batches.
std::string to_text(const Analysis& analysis, const DeviceMap& device_map);

/// Each value, with the sharding in which its readers find it.
std::string to_text(const Shardings& shardings);

/// For each stage, its ops in order. `%4/1` is micro-batch 1 of an op.
std::string to_text(const Analysis& analysis, const DeviceMap& device_map, const Schedule& schedule);

/// Each device's steps, with what they wait for and what they overwrite.
std::string to_text(const Plan& plan);

}  // namespace tutti
