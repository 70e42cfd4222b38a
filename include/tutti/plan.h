// Whether a training step fits on GPUs that this machine need not have.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tutti/export.h"

namespace tutti {

struct PlanOptions {
  /// The kind of GPU: `h100`, `a100`, `rtx4090` or `t4`.
  std::string assume;
  /// The numbers of GPUs to plan for.
  std::vector<int> gpus = {1, 2, 4, 8};
  /// Where to write an HTML page, with the details for the fewest GPUs that will do.
  std::optional<std::filesystem::path> report = std::nullopt;
};

/// The prediction for one number of GPUs. Where the step does not fit, there is no plan, and its figures are 0.
struct Fit {
  int gpus = 0;
  bool fits = false;
  /// As `explain` names it.
  std::string plan{};
  double seconds = 0;
  /// On the fullest GPU, and what plans may use of it.
  int64_t peak_bytes = 0;
  int64_t memory_bytes = 0;
  /// What is offloaded to the host, and what may be.
  int64_t host_peak_bytes = 0;
  int64_t host_memory_bytes = 0;
  /// Why this plan was chosen, or else why there is none.
  std::string details{};
};

/// Records `step` without computing it, and plans it for each number of GPUs. `step` makes its model, trains it for one
/// step, and ends with `synchronize()`. What it reads of the model's results is zero, and its tensors are of no use
/// afterwards. It must come before any other tensor goes to tutti, and no other thread may use tutti meanwhile.
///
/// The settings `strategy` and `host_memory` apply, and `memory` takes the place of the GPU's own.
TUTTI_API std::vector<Fit> plan(const std::function<void()>& step, const PlanOptions& options);

/// A table with a row for each.
TUTTI_API std::string to_text(std::span<const Fit> fits);

}  // namespace tutti
