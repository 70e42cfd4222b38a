// The order in which the stages do their micro-batches.
//
// On one stage this is gradient accumulation. On several it is 1F1B, and where memory allows, weight gradients are put
// off to fill the bubbles, as in zero-bubble pipelines. Within a stage and a micro-batch, nodes otherwise keep their
// recorded order. A stage that is free takes its oldest micro-batch that can go on, and a weight gradient if none can.
// It begins a new micro-batch only while few are unfinished.
#pragma once

#include <span>
#include <vector>

#include "plan/cost/estimate.h"

namespace tutti {

struct Schedule {
  /// By the time at which they start.
  std::vector<Task> order;
  double seconds = 0;
};

Schedule schedule(const Analysis& analysis, const DeviceMap& device_map, std::span<const Effort> efforts);

}  // namespace tutti
