// A plan in a screenful.
#pragma once

#include <string>

#include "observe/step_record.h"

namespace tutti {

/// `data over 4 devices`
std::string strategy_text(const Plan& plan, const Cluster& cluster);

/// The strategy, predicted time and memory for each device, and the alternatives with why they lost.
std::string explain(const Plan& plan, const Cluster& cluster);

/// That, with where the parameters are and how long the step really took.
std::string explain(const StepRecord& step, const Cluster& cluster);

/// `12.3 ms`
std::string seconds_text(double seconds);

/// What the plan offloads and what that costs, as two sentences on a line each. Empty if it offloads nothing.
std::string offloading_text(const Plan& plan);

/// `cut along dimension 0 over cuda:0 to cuda:3`
std::string to_text(const Sharding& sharding, const Cluster& cluster);

}  // namespace tutti
