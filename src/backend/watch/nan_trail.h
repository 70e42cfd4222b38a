// One step after a NaN appears it is everywhere, so where it began can be told only from what was kept at the time.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backend/watch/measures.h"

namespace tutti {

/// Small tensors from each of the last few steps, of which only one step's are read while all is well.
class NanTrail {
 public:
  /// A gradient up to this size is kept as it is, which costs no arithmetic and leaves it sharded.
  static constexpr int64_t kSmall = 8192;

  /// A layer has been called.
  void add_call(std::string_view layer, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs);

  /// The gradients of one parameter add up over a step.
  void add_gradient(size_t parameter, std::string_view layer, const at::Tensor& gradient);

  /// A backward pass begins, so the calls since the last one belong to the step that is now open.
  void begin_pass();

  void end_step(int step);

  /// If the gradients or the last output of `step` are not finite, returns the first of the steps in a row of which
  /// that is true. Forgets the steps up to `step`.
  const std::optional<NanOrigin>& review(int step);

 private:
  struct Kept {
    Sighting sighting;
    at::Tensor tensor;
  };
  struct Step {
    int number = 0;
    std::vector<Kept> forward;
    std::vector<Kept> backward;
  };

  static bool is_spoiled(const Step& step);
  static NanOrigin read(const Step& step);

  std::vector<Kept> calls_;
  /// Most layers' input is the output of the one before, and needs no second look.
  std::optional<WeakTensor> last_output_;
  Step open_;
  /// By parameter, into `open_.backward`.
  std::unordered_map<size_t, size_t> places_;
  std::deque<Step> closed_;
  std::optional<NanOrigin> origin_;
};

}  // namespace tutti
