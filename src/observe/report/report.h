// What `report` and `trace` write.
#pragma once

#include <optional>
#include <string>

#include "observe/journal.h"
#include "observe/step_record.h"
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
};

/// One HTML page with no script, which loads nothing. Its size does not grow with the step's.
std::string report_page(const Observations& seen);

/// The step in Chrome's trace format, with an event for each node.
std::string trace_json(const Observations& seen);

}  // namespace tutti
