// A machine's routes, indexed for its runs.
#pragma once

#include <vector>

#include "distributed/wire/routes.h"

namespace tutti {

/// Legs are named by their places in the routes.
struct Itinerary {
  Itinerary(Routes given, const Plan& plan);

  Routes routes;
  /// For each device, its legs in order.
  std::vector<std::vector<int>> of_device;
  /// For each leg, the node that makes its source, or -1.
  std::vector<int> makers;
  /// For each node: the leg that receives its result or -1, those that send from it, and those that it must wait for.
  std::vector<int> received;
  std::vector<std::vector<int>> sent;
  std::vector<std::vector<int>> released;
};

}  // namespace tutti
