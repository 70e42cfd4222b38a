// The report's frame: its style, its headline figures and the order of its sections.
#include <algorithm>

#include "observe/explain.h"
#include "observe/fit_table.h"
#include "observe/report/markup.h"
#include "observe/report/sections.h"

namespace tutti {
namespace {

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tutti report</title>
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #626b77; --rule: #e1e4e8; --well: #f4f5f7 }
@media (prefers-color-scheme: dark) {
  :root { --page: #15181d; --ink: #e4e7eb; --soft: #99a2ad; --rule: #2f353d; --well: #1f242b }
}
body { max-width: 60rem; margin: 0 auto; padding: 1.75rem 1.5rem; background: var(--page); color: var(--ink);
  font: 14px/1.5 Inter, system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1 { margin: 0; font-size: 1.5rem }
h2 { margin: 1.9rem 0 .7rem; font-size: 1rem }
h2 small { margin-left: .7rem; color: var(--soft); font-size: .8rem; font-weight: 400 }
p { margin: .4rem 0 }
code, pre { font: .92em ui-monospace, monospace; overflow-wrap: anywhere; unicode-bidi: isolate }
pre { margin: 0; padding: 1rem; overflow-x: auto; background: var(--well) }
.note, .legend, .ticks, .figures span { color: var(--soft); font-size: .8rem }
.figures { display: flex; flex-wrap: wrap; gap: .6rem 3rem; margin-top: 1rem; padding: .8rem 0;
  border-block: 1px solid var(--rule) }
.figures b { display: block; font-size: 1.3rem; font-weight: 600 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .35rem 1.5rem; margin: 0 }
dd { margin: 0 }
dt::before { display: inline-block; width: 1.3rem; content: "✓"; color: #2e9468 }
dt.found { font-weight: 600 }
dt.found::before { content: "▲"; color: #d9822b }
.fine, .fine + dd { color: var(--soft) }
.remedy { margin: .2rem 0; padding-left: .7rem; border-left: 2px solid #d9822b }
.chart { display: grid; grid-template-columns: 4.2rem 1fr 5.5rem; gap: 4px 0; align-items: center }
.chart svg { width: 100%; height: 26px; background: var(--well); shape-rendering: crispEdges }
.ticks { display: flex; justify-content: space-between }
.ticks span { display: flex; justify-content: center; width: 0; white-space: nowrap }
.legend i { display: inline-block; width: .7rem; height: .7rem; margin: 0 .35rem 0 1.1rem }
.legend i:first-child { margin-left: 0 }
.forward { --paint: #7db4ec } .backward { --paint: #2f6cb8 } .update { --paint: #3fa77c }
.exchange { --paint: #e9a23b } .memory { --paint: #a99bd6 }
path { fill: var(--paint) } i { background: var(--paint) }
.bar { display: flex; width: 7rem; height: .6rem }
.wide { overflow-x: auto }
table { width: 100%; border-collapse: collapse }
th { color: var(--soft); font-size: .8rem; font-weight: 400; text-align: left }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--rule) }
th:first-child, td:first-child { padding-left: 0 }
.n { text-align: right; white-space: nowrap }
</style></head><body>
<h1>tutti report</h1>
)";
constexpr const char* kFoot = "</body></html>\n";

/// `basis` says whether its figures are measured or predicted, and over what.
std::string section(const char* title, const std::string& basis, const std::string& html) {
  return element("section", element("h2", title + element("small", basis)) + "\n" + html) + "\n";
}

std::string figure(const std::string& value, const std::string& label) {
  return element("div", element("b", value) + element("span", label));
}

std::string launches_html(const History& history) {
  std::string rows = table_row("th", {"Work was launched because", "Times"});
  for (const auto& [why, count] : history.launches) rows += table_row("td", {html_text(why), count_text(count)});
  return element("table", rows);
}

std::string preformatted(std::string_view text) {
  std::string lines;
  for (size_t begin = 0, end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1)
    lines += html_text(text.substr(begin, end - begin)) + "\n";
  return element("pre", lines);
}

std::string fits_html(std::span<const Fit> fits) {
  std::string rows;
  for (const FitRow& row : rows_of(fits)) {
    std::string cells;
    for (const std::string& cell : row) cells += element(rows.empty() ? "th" : "td", html_text(cell));
    rows += element("tr", cells) + "\n";
  }
  std::string html = element("div", element("table", rows), "wide");
  for (const Fit& fit : fits) {
    if (!fit.fits) html += element("p", count_text(fit.gpus, "GPU") + ": " + html_text(fit.details), "note");
  }
  return html;
}

}  // namespace

std::string plan_page(const std::string& kind, std::span<const Fit> fits, const Observations& chosen) {
  std::string page = kHead + element("p", "A prediction for " + element("b", html_text(kind)) + ". Nothing has run.");
  page += section("What fits", "predicted", fits_html(fits));
  if (!chosen.step) return page + kFoot;
  const Activity activity(*chosen.step);
  const std::string basis = "predicted for " + count_text(chosen.cluster.size(), "GPU");
  page += section("Timeline", basis, timeline_html(chosen, activity));
  page += section("Memory", basis, memory_html(chosen, activity));
  page += section("Plan by module", basis, modules_html(chosen, activity));
  page += section("Traffic", basis, traffic_html(chosen));
  return page + section("Why this plan", basis, preformatted(explain(*chosen.step->plan, chosen.cluster))) + kFoot;
}

std::string report_page(const Observations& seen) {
  const Cluster& cluster = seen.cluster;
  const std::string pool = count_text(cluster.size(), "device") + ", " + html_text(cluster.devices.front().name) +
                           (cluster.size() > 1 ? " to " + html_text(cluster.devices.back().name) : "");
  std::string page = kHead;
  if (!seen.step) {
    page += element("p", "Nothing has run yet on this pool of " + pool +
                             ". Send the model and its data to <code>tutti</code>, and train a step first.");
    return page + kFoot;
  }
  const StepRecord& step = *seen.step;
  const Plan& plan = *step.plan;
  const History& history = seen.history;
  const Activity activity(step);
  const bool trains = std::ranges::any_of(plan.program.nodes, [](const Node& node) { return node.origin.backward; });
  const std::string last = trains ? "the last training graph" : "the last graph";

  page += element("p", pool + ". " + element("b", "Strategy: " + html_text(strategy_text(plan, cluster))));
  std::string figures = figure(count_text(history.steps), "training steps");
  if (history.steps > 0)
    figures +=
        figure(seconds_text(history.seconds / static_cast<double>(history.steps)), "a step on average, measured");
  figures += figure(seconds_text(step.seconds), last + ", measured");
  figures += figure(seconds_text(plan.forecast.seconds), "the same, predicted");
  figures += figure(count_text(std::ssize(plan.program.nodes)), "nodes in its plan");
  page += element("div", figures, "figures");

  const std::string whole = "measured over the whole run";
  page += section("What held it back", whole, findings_html(seen));
  page += section("Timeline", "measured in " + last, timeline_html(seen, activity));
  page += section("Memory", "predicted for " + last, memory_html(seen, activity));
  page += section("Plan by module", "measured in " + last, modules_html(seen, activity));
  page += section("Traffic", "counted in " + last, traffic_html(seen));
  page += section("Devices", whole, devices_html(seen));
  page += section("Launches", "counted over the whole run", launches_html(history));
  page += section("Why this plan", "predicted", preformatted(explain(plan, cluster)));
  return page + kFoot;
}

}  // namespace tutti
