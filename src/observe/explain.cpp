#include "observe/explain.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <iomanip>
#include <set>
#include <sstream>

#include "ir/collective.h"

namespace tutti {
namespace {

constexpr size_t kMostPlaces = 10;
constexpr size_t kMostDevices = 8;
constexpr size_t kMostAlternatives = 6;
constexpr double kAlike = 1.02;

/// Says where `data` does not mean the first dimension, as for one long sequence or one scan.
std::string sample_text(const Plan& plan) {
  const Node* largest = nullptr;
  const auto whole_of = [&](const Node& node) -> const Type& { return plan.program.values[node.inputs.front()]; };
  for (const int n : plan.host_nodes) {
    const Node& node = plan.program.nodes[n];
    if (node.op == OpKind::kNarrow && (largest == nullptr || whole_of(node).bytes() > whole_of(*largest).bytes()))
      largest = &node;
  }
  if (plan.strategy != Strategy::kData || largest == nullptr || shard_dim_of(*largest).dim == 0) return "";
  return "The input " + to_text(whole_of(*largest)) + " is cut along dimension " +
         std::to_string(shard_dim_of(*largest).dim) + ".\n";
}

std::string heading(const Plan& plan, const Cluster& cluster) {
  return "Strategy: " + strategy_text(plan, cluster) + "\nPredicted time: " + seconds_text(plan.forecast.seconds);
}

std::string device_table(const Plan& plan, const Cluster& cluster) {
  std::vector<int64_t> received(cluster.size());
  // With what the script holds outside the step.
  std::vector<int64_t> peak(cluster.size());
  for (size_t n = 0; n < plan.steps.size(); ++n) {
    const Node& node = plan.program.nodes[n];
    if (node.device != kHost) peak[node.device] = std::max(peak[node.device], plan.forecast.bytes_by_node[n]);
    for (const auto [from, bytes] : inflows_of(plan.program, node)) received[node.device] += from == kHost ? 0 : bytes;
  }
  std::ostringstream out;
  const auto row = [&](const std::array<std::string, 5>& cells) {
    out << "  " << std::left << std::setw(10) << cells[0] << std::right;
    for (size_t i = 1; i < cells.size(); ++i) out << std::setw(13) << cells[i];
    out << '\n';
  };
  out << "\nPredicted for each device:\n";
  row({"device", "busy", "peak memory", "available", "receives"});
  for (size_t i = 0; i < std::min(cluster.devices.size(), kMostDevices); ++i) {
    const Forecast::Device& forecast = plan.forecast.devices[i];
    row({cluster.devices[i].name, seconds_text(forecast.busy_seconds),
         bytes_text(std::max(forecast.peak_bytes, peak[i])), bytes_text(cluster.devices[i].memory),
         bytes_text(received[i])});
  }
  if (cluster.devices.size() > kMostDevices) out << "  and " << cluster.devices.size() - kMostDevices << " more\n";
  if (const std::string offloading = offloading_text(plan); !offloading.empty())
    out << "\nOffloaded to the host:\n" << offloading;
  return out.str();
}

/// The best of each kind of parallel config, and those that would have been faster had they fitted.
std::string alternatives(const Plan& plan, const Cluster& cluster) {
  std::vector<Alternative> losers = plan.alternatives;
  std::ranges::stable_sort(losers, {},
                           [](const Alternative& one) { return std::pair(one.missing_bytes, one.seconds); });
  std::set<std::tuple<ParallelConfig::Parallelism, int, int, bool>> kinds;
  std::erase_if(losers, [&](const Alternative& one) {
    return !kinds.emplace(one.config.parallelism, one.config.stages, one.config.inner_width, one.missing_bytes > 0)
                .second ||
           kinds.size() > kMostAlternatives;
  });
  if (losers.empty()) return "";
  std::ranges::stable_sort(losers, {}, &Alternative::seconds);
  std::string text = "\nAlternatives:\n";
  for (const Alternative& loser : losers) {
    text += "  " + to_text(loser.config, cluster.size()) + ": ";
    if (loser.missing_bytes > 0)
      text += "does not fit, by " + bytes_text(loser.missing_bytes) + "\n";
    else
      text += (loser.seconds > kAlike * plan.forecast.seconds ? "slower, at about " : "no faster, at about ") +
              seconds_text(loser.seconds) + "\n";
  }
  return text;
}

std::string parameter_table(const StepRecord& step, const Cluster& cluster) {
  struct Place {
    std::string where;
    std::vector<const StepRecord::Parameter*> parameters{};
    int64_t bytes = 0;
  };
  std::vector<Place> places;
  for (const StepRecord::Parameter& parameter : step.parameters) {
    if (!parameter.is_weight()) continue;
    const std::string where = to_text(step.plan->input_shardings[parameter.input], cluster);
    auto place = std::ranges::find(places, where, &Place::where);
    if (place == places.end()) place = places.insert(place, {where});
    place->parameters.push_back(&parameter);
    place->bytes += parameter.type.bytes();
  }
  if (places.empty()) return "";
  const auto name_of = [](const StepRecord::Parameter* one) {
    return one->name.empty() ? to_text(one->type) : one->name;
  };
  std::string text = "\nParameters:\n";
  for (const Place& place : std::span(places).first(std::min(places.size(), kMostPlaces))) {
    const size_t count = place.parameters.size();
    text += "  " + place.where + ": " + name_of(place.parameters.front());
    if (count > 1) text += (count > 2 ? " ... " : ", ") + name_of(place.parameters.back());
    text += " (" + (count > 2 ? std::to_string(count) + " tensors, " : "") + bytes_text(place.bytes) + ")\n";
  }
  if (places.size() > kMostPlaces) text += "  and in " + std::to_string(places.size() - kMostPlaces) + " more places\n";
  return text;
}

}  // namespace

/// A plan differs from its parallel config where pins overrule that, or where there is nothing to shard.
std::string strategy_text(const Plan& plan, const Cluster& cluster) {
  const std::string strategy(name_of(plan.strategy));
  std::string config = to_text(plan.config, cluster.size());
  if (!config.starts_with(strategy)) {
    config.replace(0, config.find(','), plan.strategy == Strategy::kPipeline ? "pipeline along the pins" : strategy);
  }
  return config;
}

std::string seconds_text(double seconds) {
  std::array<char, 32> text{};
  const bool is_long = seconds >= 0.9995;
  std::snprintf(text.data(), text.size(), "%.3g %s", is_long ? seconds : seconds * 1e3, is_long ? "s" : "ms");
  return text.data();
}

std::string offloading_text(const Plan& plan) {
  const Forecast& forecast = plan.forecast;
  if (forecast.host_bytes == 0) return "";
  std::string kinds;
  for (const auto& [bytes, name] :
       {std::pair(forecast.offloaded.state, "optimizer state"), std::pair(forecast.offloaded.weights, "weights"),
        std::pair(forecast.offloaded.activations, "activations, gradients and results")}) {
    if (bytes > 0) kinds += bytes_text(bytes) + " of " + name + ", ";
  }
  int64_t out = 0;
  int64_t back = 0;
  for (const Forecast::Device& device : forecast.devices) {
    out += device.offloaded_bytes;
    back += device.fetched_bytes;
  }
  return "  " + kinds + "in " + bytes_text(forecast.host_bytes) + " of pinned memory.\n  The step copies " +
         bytes_text(out) + " there and " + bytes_text(back) + " back, which is predicted to add " +
         seconds_text(forecast.offloading_seconds) + ".\n";
}

std::string to_text(const Sharding& sharding, const Cluster& cluster) {
  if (sharding.on_host()) return "on the host";
  const std::vector<int> homes = sharding.devices();
  const std::set<int> devices(homes.begin(), homes.end());
  std::string names;
  if (devices.size() > 2 && *devices.rbegin() - *devices.begin() + 1 == std::ssize(devices)) {
    names = cluster.devices[*devices.begin()].name + " to " + cluster.devices[*devices.rbegin()].name;
  } else {
    for (const int device : devices) names += (names.empty() ? "" : ", ") + cluster.devices[device].name;
  }
  if (sharding.offloaded) return "offloaded from " + names;
  if (devices.size() == 1) return "on " + names;
  std::string how;
  for (const Placement& placement : sharding.axes) {
    if (placement.kind != Placement::Kind::kShard) continue;
    how += (how.empty() ? "cut along dimension " : " and ") + std::to_string(placement.shard_dim.dim);
  }
  if (!how.empty()) return how + " over " + names;
  const bool is_partial = std::ranges::count(sharding.axes, Placement::Kind::kPartial, &Placement::kind) > 0;
  return (is_partial ? "in partial sums on " : "copied to ") + names;
}

std::string explain(const Plan& plan, const Cluster& cluster) {
  return heading(plan, cluster) + "\n" + sample_text(plan) + device_table(plan, cluster) + alternatives(plan, cluster);
}

std::string explain(const StepRecord& step, const Cluster& cluster) {
  const Plan& plan = *step.plan;
  return heading(plan, cluster) + " (measured: " + seconds_text(step.seconds) + ")\n" +
         (step.replay.empty() ? "" : step.replay + "\n") + sample_text(plan) + parameter_table(step, cluster) +
         device_table(plan, cluster) + alternatives(plan, cluster);
}

}  // namespace tutti
