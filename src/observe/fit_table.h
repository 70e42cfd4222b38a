// The answer of `tutti::plan` as a table, for a terminal and for the report.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "tutti/plan.h"

namespace tutti {

using FitRow = std::array<std::string, 6>;

/// The heading comes first.
std::vector<FitRow> rows_of(std::span<const Fit> fits);

}  // namespace tutti
