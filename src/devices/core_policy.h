// How CPU devices share a machine: a pure function, so that it can be tried on any machine's description.
#pragma once

#include <vector>

#include "devices/cores.h"
#include "devices/cpu_limits.h"

namespace tutti {

/// Gives `devices` groups the same number of threads, one to a physical core, on neighbouring cores.
/// With `devices` 0 there is a group for each usable core up to 8, and beyond that 4 to 8 larger groups.
///
/// Groups are not pinned when they outnumber the cores, when there is only one, or when the quota is below the mask:
/// every container on that host would choose the same cores.
std::vector<CoreGroup> divide_cores(const CpuLimits& limits, int devices);

}  // namespace tutti
