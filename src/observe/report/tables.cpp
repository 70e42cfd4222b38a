#include <algorithm>
#include <map>
#include <set>

#include "ir/collective.h"
#include "observe/explain.h"
#include "observe/report/markup.h"
#include "observe/report/sections.h"

namespace tutti {
namespace {

constexpr size_t kMostModuleRows = 32;
constexpr size_t kMostPlacesInRow = 2;
/// Above this, the traffic is a list of the busiest links.
constexpr int kLargestMatrix = 8;
constexpr size_t kMostLinks = 16;

std::string table(const std::string& rows) { return element("div", element("table", rows), "wide"); }

std::string bar(double part, double whole, Phase phase) {
  return R"(<i class=")" + std::string(name_of(phase)) + R"(" style="width:)" + percent_text(part, whole) + "\"></i>";
}

/// The places that hold most of these modules' bytes, and all of those bytes.
std::pair<std::string, int64_t> places_of(std::span<const Activity::Module> modules, const Observations& seen) {
  std::map<std::string, int64_t> bytes_at;
  int64_t total = 0;
  for (const Activity::Module& module : modules) {
    for (const StepRecord::Parameter* parameter : module.parameters) {
      bytes_at[to_text(seen.step->plan->input_shardings[parameter->input], seen.cluster)] += parameter->type.bytes();
      total += parameter->type.bytes();
    }
  }
  std::vector<std::pair<std::string, int64_t>> places(bytes_at.begin(), bytes_at.end());
  std::ranges::stable_sort(places, std::greater(), [](const auto& place) { return place.second; });
  std::string text = places.front().first;
  for (size_t i = 1; i < std::min(places.size(), kMostPlacesInRow); ++i) text += "; some " + places[i].first;
  return {html_text(text + (places.size() > kMostPlacesInRow ? "; some elsewhere" : "")), total};
}

std::string devices_text(const std::set<int>& devices, const Cluster& cluster) {
  if (devices.empty()) return "·";
  const auto count = std::ssize(devices);
  const std::string first = html_text(cluster.devices[*devices.begin()].name);
  const std::string last = html_text(cluster.devices[*devices.rbegin()].name);
  if (count <= 2) return count == 1 ? first : first + ", " + last;
  return *devices.rbegin() - *devices.begin() + 1 == count ? first + " to " + last : count_text(count, "device");
}

}  // namespace

std::string modules_html(const Observations& seen, const Activity& activity) {
  if (activity.modules.empty()) return element("p", "This graph reads no parameters.", "note");
  struct Effort {
    std::set<int> devices{};
    double forward = 0;
    double backward = 0;
  };
  const size_t per_row = (activity.modules.size() + kMostModuleRows - 1) / kMostModuleRows;
  std::vector<Effort> efforts((activity.modules.size() + per_row - 1) / per_row);
  double longest = 0;
  for (size_t n = 0; n < activity.phases.size(); ++n) {
    if (activity.module_of[n] < 0 || activity.phases[n] == Phase::kExchange) continue;
    Effort& row = efforts[activity.module_of[n] / per_row];
    const StepRecord::Span& span = seen.step->spans[n];
    (activity.phases[n] == Phase::kBackward ? row.backward : row.forward) += span.end - span.begin;
    if (const Node& node = seen.step->plan->program.nodes[n]; node.flops > 0) row.devices.insert(node.device);
    longest = std::max(longest, row.forward + row.backward);
  }
  std::string rows = table_row("th", {"Module", "Computed on", "Its parameters are kept", "Size", "Time", ""}, 3);
  for (size_t row = 0; row < efforts.size(); ++row) {
    const auto rest = std::span(activity.modules).subspan(row * per_row);
    const auto modules = rest.first(std::min(per_row, rest.size()));
    std::string name = html_name(modules.front().name);
    if (modules.size() > 1) name += (modules.size() > 2 ? " to " : ", ") + html_name(modules.back().name);
    const auto [places, bytes] = places_of(modules, seen);
    const auto& [devices, forward, backward] = efforts[row];
    const std::string bars = bar(forward, longest, Phase::kForward) + bar(backward, longest, Phase::kBackward);
    rows += table_row("td",
                      {name, devices_text(devices, seen.cluster), places, bytes_text(bytes),
                       seconds_text(forward + backward), element("span", bars, "bar")},
                      3);
  }
  return table(rows) + element("p",
                               "The time is that of the ops that read a module's parameters, forward and backward, "
                               "summed over the timeline's lanes.",
                               "note");
}

std::string traffic_html(const Observations& seen) {
  const Plan& plan = *seen.step->plan;
  const Cluster& cluster = seen.cluster;
  std::map<std::pair<int, int>, int64_t> traffic;
  for (size_t n = 0; n < plan.steps.size(); ++n) {
    const Node& node = plan.program.nodes[n];
    for (const auto [from, bytes] : inflows_of(plan.program, node)) traffic[{from, node.device}] += bytes;
  }
  if (traffic.empty()) return element("p", "Nothing passed between devices.", "note");
  const auto name = [&](int device) { return device == kHost ? "the host" : html_text(cluster.devices[device].name); };
  std::vector<std::pair<std::pair<int, int>, int64_t>> links(traffic.begin(), traffic.end());
  std::ranges::stable_sort(links, std::greater(), [](const auto& link) { return link.second; });

  std::string rows;
  if (cluster.size() > kLargestMatrix) {
    rows = table_row("th", {"From", "To", "The busiest of " + count_text(std::ssize(links), "link")}, 2);
    for (const auto& [ends, bytes] : std::span(links).first(std::min(links.size(), kMostLinks)))
      rows += table_row("td", {name(ends.first), name(ends.second), bytes_text(bytes)}, 2);
  } else {
    std::string row = element("th", "From");
    for (int to = 0; to < cluster.size(); ++to) row += element("th", "to " + name(to), "n");
    rows = element("tr", row);
    for (int from = traffic.begin()->first.first == kHost ? kHost : 0; from < cluster.size(); ++from) {
      row = element("td", name(from));
      for (int to = 0; to < cluster.size(); ++to) {
        const int64_t bytes = traffic[{from, to}];
        const double shade = 0.3 * static_cast<double>(bytes) / static_cast<double>(links.front().second);
        row += R"(<td class="n" style="background:rgba(66,133,214,)" + fixed(shade, 2) + ")\">" +
               (bytes > 0 ? bytes_text(bytes) : "·") + "</td>";
      }
      rows += element("tr", row) + "\n";
    }
  }
  const char* note = "These devices share one memory, so this is what each read of another's. Nothing was copied.";
  return table(rows) + (cluster.shared_memory ? element("p", note, "note") : "");
}

std::string devices_html(const Observations& seen) {
  double flops = 0;
  for (const DeviceStats& device : seen.stats.devices) flops += device.flops;
  std::string rows = table_row("th", {"Device", "Share of the arithmetic", "Busy", "Sent", "Peak memory", "Available"});
  for (const DeviceStats& device : seen.stats.devices) {
    rows += table_row("td",
                      {html_text(device.name), percent_text(device.flops, flops), seconds_text(device.busy_seconds),
                       bytes_text(device.bytes_sent), bytes_text(device.peak_bytes), bytes_text(device.memory_bytes)});
  }
  return table(rows);
}

}  // namespace tutti
