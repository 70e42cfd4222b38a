// The parts of the report's page, as HTML.
#pragma once

#include <string>

#include "observe/report/activity.h"
#include "observe/report/report.h"

namespace tutti {

/// What held the run back, each with a remedy, and what did not.
std::string findings_html(const Observations& seen);

/// These need a step.
std::string timeline_html(const Observations& seen, const Activity& activity);
std::string memory_html(const Observations& seen, const Activity& activity);
std::string modules_html(const Observations& seen, const Activity& activity);
std::string traffic_html(const Observations& seen);
std::string devices_html(const Observations& seen);

}  // namespace tutti
