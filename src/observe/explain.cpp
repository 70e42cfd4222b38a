#include "observe/explain.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <iomanip>
#include <set>
#include <sstream>

namespace tutti {
namespace {

constexpr size_t kMostPlaces = 10;
constexpr size_t kMostDevices = 8;
constexpr size_t kMostAlternatives = 6;
constexpr double kAlike = 1.02;

/// A recipe comes to something else where pins overrule it, or where there is nothing for it to cut.
std::string heading(const Plan& plan, const Machine& machine) {
  const std::string strategy(name_of(plan.strategy));
  std::string recipe = to_text(plan.recipe, machine.size());
  if (!recipe.starts_with(strategy)) {
    recipe.replace(0, recipe.find(','), plan.strategy == Strategy::kPipeline ? "pipeline along the pins" : strategy);
  }
  return "Strategy: " + recipe + "\nPredicted time: " + seconds_text(plan.forecast.seconds);
}

std::string device_table(const Plan& plan, const Machine& machine) {
  std::vector<int64_t> received(machine.size());
  // With what the script holds outside the step.
  std::vector<int64_t> peak(machine.size());
  for (size_t n = 0; n < plan.steps.size(); ++n) {
    const Node& node = plan.program.nodes[n];
    if (node.device != kHost) peak[node.device] = std::max(peak[node.device], plan.forecast.bytes_by_node[n]);
    if (plan.steps[n].sender != kHost) received[node.device] += plan.program.values[node.outputs.front()].bytes();
  }
  std::ostringstream out;
  const auto row = [&](const std::array<std::string, 5>& cells) {
    out << "  " << std::left << std::setw(10) << cells[0] << std::right;
    for (size_t i = 1; i < cells.size(); ++i) out << std::setw(13) << cells[i];
    out << '\n';
  };
  out << "\nPredicted for each device:\n";
  row({"device", "busy", "peak memory", "available", "receives"});
  for (size_t i = 0; i < std::min(machine.devices.size(), kMostDevices); ++i) {
    const Forecast::Device& forecast = plan.forecast.devices[i];
    row({machine.devices[i].name, seconds_text(forecast.busy_seconds),
         bytes_text(std::max(forecast.peak_bytes, peak[i])), bytes_text(machine.devices[i].memory),
         bytes_text(received[i])});
  }
  if (machine.devices.size() > kMostDevices) out << "  and " << machine.devices.size() - kMostDevices << " more\n";
  return out.str();
}

/// The best of each kind of recipe, and those that would have been faster had they fitted.
std::string alternatives(const Plan& plan, const Machine& machine) {
  std::vector<Alternative> losers = plan.alternatives;
  std::ranges::stable_sort(losers, {},
                           [](const Alternative& one) { return std::pair(one.missing_bytes, one.seconds); });
  std::set<std::tuple<Recipe::Cuts, int, bool>> kinds;
  std::erase_if(losers, [&](const Alternative& one) {
    return !kinds.emplace(one.recipe.cuts, one.recipe.stages, one.missing_bytes > 0).second ||
           kinds.size() > kMostAlternatives;
  });
  if (losers.empty()) return "";
  std::ranges::stable_sort(losers, {}, &Alternative::seconds);
  std::string text = "\nAlternatives:\n";
  for (const Alternative& loser : losers) {
    text += "  " + to_text(loser.recipe, machine.size()) + ": ";
    if (loser.missing_bytes > 0)
      text += "does not fit, by " + bytes_text(loser.missing_bytes) + "\n";
    else
      text += (loser.seconds > kAlike * plan.forecast.seconds ? "slower, at about " : "no faster, at about ") +
              seconds_text(loser.seconds) + "\n";
  }
  return text;
}

std::string parameter_table(const StepRecord& step, const Machine& machine) {
  struct Place {
    std::string where;
    std::vector<const StepRecord::Parameter*> parameters{};
    int64_t bytes = 0;
  };
  std::vector<Place> places;
  for (const StepRecord::Parameter& parameter : step.parameters) {
    const std::string where = to_text(step.plan->input_layouts[parameter.input], machine);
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

std::string seconds_text(double seconds) {
  std::array<char, 32> text{};
  const bool is_long = seconds >= 0.9995;
  std::snprintf(text.data(), text.size(), "%.3g %s", is_long ? seconds : seconds * 1e3, is_long ? "s" : "ms");
  return text.data();
}

std::string to_text(const Layout& layout, const Machine& machine) {
  if (layout.on_host()) return "on the host";
  std::set<int> devices;
  for (const Share& share : layout.shares) devices.insert(share.device);
  std::string names;
  if (devices.size() > 2 && *devices.rbegin() - *devices.begin() + 1 == std::ssize(devices)) {
    names = machine.devices[*devices.begin()].name + " to " + machine.devices[*devices.rbegin()].name;
  } else {
    for (const int device : devices) names += (names.empty() ? "" : ", ") + machine.devices[device].name;
  }
  if (devices.size() == 1) return "on " + names;
  if (layout.kind == Layout::Kind::kPieces)
    return "cut along dimension " + std::to_string(layout.cut.dim) + " over " + names;
  return (layout.kind == Layout::Kind::kWhole ? "copied to " : "in partial sums on ") + names;
}

std::string explain(const Plan& plan, const Machine& machine) {
  return heading(plan, machine) + "\n" + device_table(plan, machine) + alternatives(plan, machine);
}

std::string explain(const StepRecord& step, const Machine& machine) {
  const Plan& plan = *step.plan;
  return heading(plan, machine) + " (measured: " + seconds_text(step.seconds) + ")\n" + parameter_table(step, machine) +
         device_table(plan, machine) + alternatives(plan, machine);
}

}  // namespace tutti
