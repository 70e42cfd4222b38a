// Predicts a plan's time and memory by walking its program as the workers will.
#pragma once

#include "plan/plan.h"

namespace tutti {

Forecast simulate(const Problem& problem, const Plan& plan);

}  // namespace tutti
