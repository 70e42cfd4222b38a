// What `report` and `trace` write.
#pragma once

#include <optional>
#include <string>

#include "observe/journal.h"
#include "observe/step_record.h"
#include "tutti/plan.h"
#include "tutti/stats.h"

namespace tutti {

/// All that is known about a pool's work.
struct Observations {
  Cluster cluster;
  Stats stats{};
  History history{};
  /// The last training step's run, or else the last run. None if nothing has run.
  std::optional<StepRecord> step{};
  /// What the pool warned of when it started.
  std::vector<std::string> warnings{};
  /// Nothing has run, and the step's times are the simulator's.
  bool is_predicted = false;
};

/// One HTML page with no script, which loads nothing. Its size does not grow with the step's.
std::string report_page(const Observations& seen);

/// The same for `tutti::plan`, on GPUs of this `kind`. `chosen` has a step unless none of `fits` does.
std::string plan_page(const std::string& kind, std::span<const Fit> fits, const Observations& chosen);

/// The step in Chrome's trace format, with an event for each node.
std::string trace_json(const Observations& seen);

}  // namespace tutti
