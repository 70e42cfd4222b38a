#include "plan/search/refusal.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "plan/search/fit.h"
#include "plan/search/search.h"

namespace tutti {
namespace {

/// To two digits of the unit in which it is printed.
int64_t rounded_up(int64_t bytes) {
  double step = 1;
  for (int shift = 0; shift < 50 && bytes > int64_t{990} << shift; shift += 10) step = std::ldexp(1.0, shift + 10) / 10;
  while (static_cast<double>(bytes) > 100 * step) step *= 10;
  return static_cast<int64_t>(std::ceil(static_cast<double>(bytes) / step) * step);
}

/// A cap for the device, and for every other that has less. Plans follow the memory that they are given, so the size of
/// the smallest for one cap is only a guess for another.
int64_t cap_that_fits(const Problem& given, const Outcome& refused, int device, const CandidateFactory::Rank& rank) {
  constexpr int kMostRises = 4;
  /// The effort that is spent on making the guess smaller.
  constexpr size_t kPatience = 40000;
  constexpr int kMostBisections = 5;
  Problem problem = given;
  size_t effort = refused.effort;
  const auto guess = [&](const Plan& plan) {
    const int64_t budget = problem.cluster.devices[device].memory + overflow(problem.cluster, plan, problem.held).first;
    return rounded_up(budget + budget / (Cluster::Device::kSpareFraction - 1) + 1);
  };
  // The cap itself if that is enough for the devices.
  const auto guess_with = [&](int64_t cap) {
    problem.cluster = given.cluster;
    for (Cluster::Device& each : problem.cluster.devices)
      each.memory = std::max(each.memory, each.accelerator ? cap - cap / Cluster::Device::kSpareFraction : cap);
    const Outcome outcome = search(problem, rank);
    effort += outcome.effort;
    return outcome.fits || fits(problem.cluster, outcome.plan, problem.held) ? cap : guess(outcome.plan);
  };

  int64_t cap = guess(refused.plan);
  if (problem.is_trial || problem.cluster.shared_memory) return cap;
  int64_t too_small = given.cluster.devices[device].memory;
  int64_t proven = 0;
  for (int tries = 0; tries < kMostBisections && effort < kPatience; ++tries) {
    const int64_t middle = rounded_up((too_small + cap) / 2);
    if (middle >= cap) break;
    const int64_t better = guess_with(middle);
    (better > middle ? too_small : proven) = middle;
    cap = std::min(cap, better);
  }
  for (int rises = 0; rises < kMostRises && cap != proven; ++rises) {
    if (const int64_t tried = std::exchange(cap, guess_with(cap)); tried == cap) proven = cap;
  }
  return cap;
}

}  // namespace

std::string refusal(const Problem& problem, const Outcome& refused, const CandidateFactory::Rank& rank) {
  const Plan& smallest = refused.plan;
  const Cluster& cluster = problem.cluster;
  const auto [lacking, index] = overflow(cluster, smallest, problem.held);
  const std::string config = " with the smallest plan (" + to_text(smallest.config, cluster.size()) + ").";
  const int64_t on_host = smallest.forecast.host_bytes + problem.held_on_host;
  const bool lacks_host = smallest.config.memory.offloads && on_host > cluster.host_memory;
  const std::string of_host = bytes_text(rounded_up(on_host)) +
                              " of the host's memory, where TUTTI_HOST_MEMORY allows " +
                              bytes_text(cluster.host_memory);

  std::string message = "this step needs " + of_host + "," + config;
  if (lacking > 0) {
    const Cluster::Device& device = cluster.devices[index];
    const int64_t cap = cap_that_fits(problem, refused, index, rank);
    message = "this step needs " + bytes_text(cap) + " on " + device.name + ", which has " + bytes_text(device.memory) +
              ": " + bytes_text(cap - device.memory) + " is missing" + config;
    if (!problem.held.empty() && problem.held[index] > 0)
      message += " Tensors outside the step hold " + bytes_text(problem.held[index]) + " of that.";
    if (lacks_host) message += " It also needs " + of_host + ".";
    message += largest_text(smallest.forecast.devices[index].largest);
  }

  message += " Nothing was changed by what did not fit. Use a smaller batch or model, or add a device";
  if (problem.has_pins()) message += ", or pin less";
  if (lacks_host || (cluster.is_one_machine_of_accelerators() && !smallest.config.memory.offloads))
    message += ", or raise TUTTI_HOST_MEMORY";
  return message + (problem.strategy == Strategy::kAuto ? "." : ", or let the strategy be auto.");
}

}  // namespace tutti
