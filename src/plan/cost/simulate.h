// Predicts a plan's time and memory by walking its program as the workers will.
#pragma once

#include "plan/plan.h"

namespace tutti {

struct Profile {
  Forecast forecast;
  /// For each value, the one that its memory was allocated for.
  std::vector<ValueId> buffers{};
  /// For each node, how long its device is busy with it.
  std::vector<double> seconds{};
  /// For each node, when it is done.
  std::vector<double> ends{};
};

Profile profile(const Problem& problem, const Plan& plan);

inline Forecast simulate(const Problem& problem, const Plan& plan) { return profile(problem, plan).forecast; }

}  // namespace tutti
