#include "observe/fit_table.h"

#include <algorithm>

#include "observe/explain.h"

namespace tutti {

std::vector<FitRow> rows_of(std::span<const Fit> fits) {
  std::vector<FitRow> rows{{"GPUs", "Fits", "Memory of each", "Offloaded", "Step", "Plan"}};
  for (const Fit& fit : fits) {
    if (!fit.fits) {
      rows.push_back({std::to_string(fit.gpus), "no"});
      continue;
    }
    rows.push_back({std::to_string(fit.gpus), "yes", bytes_text(fit.peak_bytes) + " of " + bytes_text(fit.memory_bytes),
                    fit.host_peak_bytes > 0 ? bytes_text(fit.host_peak_bytes) : "nothing", seconds_text(fit.seconds),
                    fit.plan});
  }
  return rows;
}

std::string to_text(std::span<const Fit> fits) {
  const std::vector<FitRow> rows = rows_of(fits);
  std::array<size_t, std::tuple_size_v<FitRow>> widths{};
  for (const FitRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size() + 2);
  }
  std::string text;
  for (const FitRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) text.append(row[i]).append(widths[i] - row[i].size(), ' ');
    text.erase(text.find_last_not_of(' ') + 1).append("\n");
  }
  return text;
}

}  // namespace tutti
