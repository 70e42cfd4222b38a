// A step's nodes in the user's terms: which pass and which module each belongs to.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "observe/step_record.h"

namespace tutti {

enum class Phase : uint8_t { kForward, kBackward, kUpdate, kExchange };
inline constexpr int kPhases = 4;

std::string_view name_of(Phase phase);

struct Activity {
  struct Module {
    /// For a parameter whose name is not known, or that the model holds itself, that parameter's type or name.
    std::string name;
    std::vector<const StepRecord::Parameter*> parameters{};
  };

  /// Refers to `step`, which must outlive it.
  explicit Activity(const StepRecord& step);

  /// In the order in which the step first uses them.
  std::vector<Module> modules;
  /// These have an entry for each node. Its module is that whose parameter it or its forward op reads, or -1.
  std::vector<Phase> phases;
  std::vector<int> module_of;
  /// Predicted: the bytes on the node's device while it runs.
  std::vector<int64_t> memory;
};

}  // namespace tutti
