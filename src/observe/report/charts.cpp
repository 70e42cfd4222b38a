// The two charts. Time is divided into columns, so a chart's size does not depend on the number of nodes.
#include <algorithm>
#include <array>
#include <cmath>

#include "observe/explain.h"
#include "observe/report/markup.h"
#include "observe/report/sections.h"

namespace tutti {
namespace {

constexpr int kMostColumns = 400;
/// For all devices together.
constexpr int kMostCells = 2400;
/// A lane's height, in the units of its picture.
constexpr int kLevels = 20;

/// How a step's time maps to columns.
struct TimeAxis {
  explicit TimeAxis(const Observations& seen)
      : columns(std::min(kMostColumns, kMostCells / seen.cluster.size())),
        seconds(std::max(seen.step->seconds, 1e-9)) {}

  double position(double time) const { return std::clamp(time / seconds, 0.0, 1.0) * columns; }
  int column(double time) const { return std::min(static_cast<int>(position(time)), columns - 1); }

  std::string lane(const std::string& name, const std::string& shapes, const std::string& figure) const {
    return element("span", html_text(name)) + R"(<svg preserveAspectRatio="none" viewBox="0 0 )" +
           std::to_string(columns) + " " + std::to_string(kLevels) + "\">" + shapes + "</svg>" +
           element("span", figure, "n") + "\n";
  }

  std::string chart(const std::string& lanes) const {
    std::string ticks = element("span", "0");
    for (int tick = 1; tick <= 4; ++tick) ticks += element("span", seconds_text(seconds * tick / 4));
    return element("div", lanes + element("span", "") + element("div", ticks, "ticks"), "chart");
  }

  int columns;
  double seconds;
};

struct Column {
  /// The fraction of the column that each phase takes.
  std::array<double, kPhases> busy{};
  /// The node that takes most of it.
  int node = -1;
  double node_fraction = 0;

  int height() const {
    double sum = 0;
    for (const double fraction : busy) sum += fraction;
    return std::min(kLevels, static_cast<int>(std::ceil(sum * kLevels - 0.01)));
  }
  Phase phase() const { return static_cast<Phase>(std::ranges::max_element(busy) - busy.begin()); }
};

std::vector<Column> columns_of(const StepRecord& step, const Activity& activity, const TimeAxis& axis, int device) {
  std::vector<Column> columns(axis.columns);
  for (const int n : step.plan->device_nodes[device]) {
    const auto [begin, end] = step.spans[n];
    for (int at = axis.column(begin); at <= axis.column(end); ++at) {
      const double fraction = std::min(axis.position(end), at + 1.0) - std::max<double>(axis.position(begin), at);
      Column& column = columns[at];
      column.busy[static_cast<size_t>(activity.phases[n])] += fraction;
      if (fraction <= column.node_fraction) continue;
      column.node = n;
      column.node_fraction = fraction;
    }
  }
  return columns;
}

std::string tooltip(const StepRecord& step, const Activity& activity, int n) {
  constexpr size_t kLongestName = 60;
  std::string text = op_of(step.plan->program.nodes[n]);
  if (activity.module_of[n] >= 0) text += " in " + activity.modules[activity.module_of[n]].name.substr(0, kLongestName);
  return element("title", html_text(text) + ", " + seconds_text(step.spans[n].end - step.spans[n].begin));
}

}  // namespace

std::string timeline_html(const Observations& seen, const Activity& activity) {
  const StepRecord& step = *seen.step;
  const TimeAxis axis(seen);
  std::string lanes;
  for (int device = 0; device < std::ssize(step.plan->device_nodes); ++device) {
    const std::vector<Column> columns = columns_of(step, activity, axis, device);
    std::string shapes;
    for (int begin = 0, end = 1; begin < axis.columns; begin = end++) {
      const Column& first = columns[begin];
      if (first.node < 0) continue;
      while (end < axis.columns && columns[end].node == first.node && columns[end].height() == first.height()) ++end;
      shapes += R"(<path class=")" + std::string(name_of(first.phase())) + R"(" d="M)" + std::to_string(begin) + " " +
                std::to_string(kLevels) + "v-" + std::to_string(first.height()) + "H" + std::to_string(end) + "V" +
                std::to_string(kLevels) + "\">" + tooltip(step, activity, first.node) + "</path>";
    }
    double busy = 0;
    for (const Column& column : columns) {
      for (const double fraction : column.busy) busy += fraction;
    }
    lanes += axis.lane(seen.cluster.devices[device].name, shapes, percent_text(busy, axis.columns) + " busy");
  }
  std::string legend;
  for (int phase = 0; phase < kPhases; ++phase) {
    const std::string_view name = name_of(static_cast<Phase>(phase));
    legend.append(element("i", "", name)).append(name);
  }
  const bool has_accelerator = std::ranges::any_of(seen.cluster.devices, &Cluster::Device::accelerator);
  return axis.chart(lanes) + element("p", legend, "legend") +
         element("p",
                 std::string(
                     has_accelerator && !seen.is_predicted
                         ? "An accelerator's own clock times each stretch of kernels, and the ops in a stretch share "
                           "that time by their predicted costs. "
                         : "") +
                     "A bar's height is the share of that moment spent working. Point at it for its op.",
                 "note");
}

std::string memory_html(const Observations& seen, const Activity& activity) {
  const StepRecord& step = *seen.step;
  const TimeAxis axis(seen);
  int64_t top = 1;
  for (const std::vector<int>& stream : step.plan->device_nodes) {
    for (const int n : stream) top = std::max(top, activity.memory[n]);
  }
  std::string lanes;
  for (int device = 0; device < std::ssize(step.plan->device_nodes); ++device) {
    const std::vector<int>& stream = step.plan->device_nodes[device];
    // Each column shows its highest level, so that no peak is lost. A level lasts until the next node begins.
    std::vector<int64_t> levels(axis.columns);
    for (size_t i = 0; i < stream.size(); ++i) {
      const int last = axis.column(i + 1 < stream.size() ? step.spans[stream[i + 1]].begin : axis.seconds);
      for (int at = i == 0 ? 0 : axis.column(step.spans[stream[i]].begin); at <= last; ++at) {
        levels[at] = std::max(levels[at], activity.memory[stream[i]]);
      }
    }
    std::string path = R"(<path class="memory" d="M0 )" + std::to_string(kLevels);
    for (int at = 0; at < axis.columns; ++at) {
      if (at > 0 && levels[at] == levels[at - 1]) continue;
      const double fraction = static_cast<double>(levels[at]) / static_cast<double>(top);
      path.append("H").append(std::to_string(at)).append("V").append(fixed(kLevels * (1 - fraction), 1));
    }
    path.append("H").append(std::to_string(axis.columns)).append("V").append(std::to_string(kLevels)).append("\"/>");
    lanes += axis.lane(seen.cluster.devices[device].name, path, bytes_text(std::ranges::max(levels)));
  }
  return axis.chart(lanes) +
         element("p",
                 "The simulator's bytes for the step's tensors, at the timeline's times. Every lane runs from 0 to " +
                     bytes_text(top) + ", with its peak on the right.",
                 "note");
}

}  // namespace tutti
