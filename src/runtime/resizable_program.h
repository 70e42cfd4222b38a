// One plan for the launches that differ only in their sizes.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/resize/plan_model.h"
#include "runtime/exec/program.h"

namespace tutti {

/// It begins as one program. Each other that has the same nodes shows it which sizes vary, and how. It then keeps a few
/// copies, and writes new sizes into one that no run holds. Not thread-safe.
class ResizableProgram {
 public:
  /// `recorded` are the sizes of the program's launch, as in `Outline`.
  ResizableProgram(std::shared_ptr<const Program> first, Ints recorded);

  /// Returns false, and stays as it is, if the program differs in more than its sizes or they cannot be explained.
  bool learn(const Program& other, std::span<const int64_t> recorded);

  /// The program for the launch with this key, beside the bytes `held` on each device. It may not fit. Null if the
  /// sizes are unlike those that it has seen.
  std::shared_ptr<const Program> resized(const Key& key, const Ints& recorded, std::span<const int64_t> held);

 private:
  struct Copy {
    std::shared_ptr<Program> program;
    std::shared_ptr<PlanRequest> request;
    PlanModel::Binding binding;
    /// The nodes whose kernels keep something that follows from sizes.
    std::vector<int> stale;
    Ints recorded{};
  };

  Copy new_copy() const;
  Copy& free_copy();

  std::shared_ptr<const Program> first_;
  Ints recorded_;
  /// These are made when a second program comes.
  std::optional<PlanModel> model_;
  std::string skeleton_;
  std::vector<Copy> copies_;
};

}  // namespace tutti
