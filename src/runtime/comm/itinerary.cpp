#include "runtime/comm/itinerary.h"

#include <utility>

namespace tutti {

Itinerary::Itinerary(Routes given, const Plan& plan)
    : routes(std::move(given)),
      of_device(plan.device_nodes.size()),
      received(plan.steps.size(), -1),
      sent(plan.steps.size()),
      released(plan.steps.size()) {
  const std::vector<int> producer = producers(plan.program);
  for (int index = 0; index < std::ssize(routes.legs); ++index) {
    const Routes::Leg& leg = routes.legs[index];
    if (leg.device != kHost) of_device[leg.device].push_back(index);
    if (leg.node >= 0) received[leg.node] = index;
    const int maker = makers.emplace_back(leg.source == kNoValue ? -1 : producer[leg.source]);
    if (maker >= 0) sent[maker].push_back(index);
  }
  for (const auto [node, leg] : routes.releases) released[node].push_back(leg);
}

}  // namespace tutti
