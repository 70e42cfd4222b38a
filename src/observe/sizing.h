// Plans a recorded training step for a pool that need not exist.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/key.h"
#include "observe/step_record.h"

namespace tutti {

/// The launches of one step. A tensor has one number in all of them.
struct StepLog {
  struct Tensor {
    Type type;
    /// It was not uploaded, so it is on the devices.
    bool is_computed = false;
  };

  struct Launch {
    /// Equal for launches that have the same graph.
    Key key;
    Problem problem;
    std::vector<int> inputs{};
    std::vector<int> outputs{};
    /// The tensors that the script holds beside those.
    std::vector<int> others{};
    std::vector<StepRecord::Parameter> weights{};
  };

  std::vector<Tensor> tensors;
  std::vector<Launch> launches;
};

struct Sizing {
  /// A run of the plan that takes most of the step's time, with predicted spans. None if the step does not fit.
  std::optional<StepRecord> main_run{};
  std::string refusal{};
  double seconds = 0;
  /// Of the fullest device, and of what is offloaded.
  int64_t peak_bytes = 0;
  int64_t host_bytes = 0;
};

/// What the step finds on the devices is taken to lie where its plan wants it, as it does from the second step on.
Sizing size_step(const StepLog& log, const Cluster& cluster, const Config& config);

}  // namespace tutti
