// What `watch` learns about one parameter, and when it looks.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "backend/watch/measures.h"

namespace tutti {

/// The step that ends with the verdict. After it only a NaN is looked for.
inline constexpr int kVerdictStep = 45;

/// Steps count from one. Holds the parameter weakly.
class WatchedParameter {
 public:
  WatchedParameter(std::string name, const at::Tensor& tensor);

  ParameterFacts facts;
  /// Whether its gradient stands for its layer's in the `NanTrail`.
  bool is_sentinel = false;
  /// Whether a `BackwardTrace` has covered it.
  bool traced = false;

  /// Undefined once it is dropped or released.
  at::Tensor tensor() const { return lock(tensor_); }
  void release() { tensor_.reset(); }

  /// A gradient is about to be added to `.grad`.
  void add_gradient(const at::Tensor& gradient, int step);

  /// Whether it had a gradient in `step`, and has since been updated or had that cleared.
  bool has_stepped(int step) const;

  /// For the steps up to the verdict.
  void end_step(int step);

  /// Reads the measures of the steps up to `step`.
  void read_gradients(int step);

  /// Waits for its latest value.
  bool holds_nan() const;

 private:
  struct Sample {
    int step;
    Peak peak;
  };
  struct Checksum {
    int step;
    size_t value;
  };

  bool wants_sample(int step) const;
  void look_for_change(const at::Tensor& tensor, int step);

  WeakTensor tensor_;
  std::deque<Sample> samples_;
  int sampled_in_ = 0;
  int reached_in_ = 0;
  /// As they were when the latest gradient came.
  int64_t version_ = 0;
  std::optional<int64_t> grad_version_;
  std::optional<Checksum> checksum_;
};

}  // namespace tutti
