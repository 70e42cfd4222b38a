#include "backend/watch/watched_parameter.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace tutti {
namespace {

/// A healthy gradient is measured twice: when it first comes, and from this step, since units die in training.
constexpr int kSecondLook = 28;

/// Late enough that optimizers and version counters have cleared most parameters, which then need no checksum.
constexpr int kChecksumStep = 20;

}  // namespace

WatchedParameter::WatchedParameter(std::string name, const at::Tensor& tensor)
    : facts{.name = std::move(name)}, tensor_(tensor.getIntrusivePtr()) {}

bool WatchedParameter::wants_sample(int step) const {
  if (step > kVerdictStep - kLagSteps) return false;
  // One that was zero is measured in every step, so that no rhythm of turns can hide its gradient.
  return sampled_in_ == 0 || sampled_in_ == step || facts.zeros_in_a_row > 0 ||
         (step >= kSecondLook && sampled_in_ < kSecondLook);
}

void WatchedParameter::add_gradient(const at::Tensor& gradient, int step) {
  const at::Tensor parameter = tensor();
  if (!parameter.defined()) return;
  if (facts.reached && parameter._version() != version_) facts.changed = true;
  facts.reached = true;
  reached_in_ = step;
  version_ = parameter._version();
  grad_version_ = parameter.grad().defined() ? std::optional(parameter.grad()._version()) : std::nullopt;
  if (wants_sample(step) && is_measurable(gradient)) {
    samples_.push_back({step, Peak(gradient)});
    sampled_in_ = step;
  }
}

bool WatchedParameter::has_stepped(int step) const {
  const at::Tensor parameter = reached_in_ == step ? tensor() : at::Tensor();
  if (!parameter.defined()) return false;
  // Adding the gradient accounts for one version of `.grad`.
  return parameter._version() != version_ || !parameter.grad().defined() ||
         (grad_version_ && parameter.grad()._version() > *grad_version_ + 1);
}

void WatchedParameter::end_step(int step) {
  const at::Tensor parameter = tensor();
  facts.trainable_steps = parameter.defined() && parameter.requires_grad() ? facts.trainable_steps + 1 : 0;
  read_gradients(step - kLagSteps);
  if (facts.trainable_steps > 0 && facts.reached && !facts.held && !facts.changed) look_for_change(parameter, step);
}

void WatchedParameter::read_gradients(int step) {
  while (!samples_.empty() && samples_.front().step <= step) {
    const auto end = std::ranges::upper_bound(samples_, samples_.front().step, {}, &Sample::step);
    bool all_zero = true;
    const bool known = try_reading([&] {
      for (auto sample = samples_.begin(); sample != end; ++sample) {
        const double peak = sample->peak.read();
        all_zero = all_zero && peak == 0;
        if (std::isfinite(peak)) facts.largest_gradient = std::max(facts.largest_gradient, peak);
      }
    });
    if (known) facts.zeros_in_a_row = all_zero ? facts.zeros_in_a_row + 1 : 0;
    samples_.erase(samples_.begin(), end);
  }
}

bool WatchedParameter::holds_nan() const {
  const at::Tensor parameter = tensor();
  bool found = false;
  if (is_measurable(parameter))
    try_reading([&] { found = read_state(summary_of(parameter)) == Sighting::State::kNan; });
  return found;
}

void WatchedParameter::look_for_change(const at::Tensor& tensor, int step) {
  if (tensor._version() != version_) {
    facts.changed = true;
    return;
  }
  // An update through `.data`, as in LibTorch's SGD, leaves the version as it was.
  if (!is_measurable(tensor)) return;
  if (!checksum_ && step >= kChecksumStep && step <= kVerdictStep - kLeastSteps) {
    try_reading([&] { checksum_ = {step, read_checksum(tensor)}; });
  } else if (checksum_ && step == kVerdictStep && reached_in_ > checksum_->step) {
    try_reading([&] { facts.changed = read_checksum(tensor) != checksum_->value; });
  }
}

}  // namespace tutti
