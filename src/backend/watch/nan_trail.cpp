#include "backend/watch/nan_trail.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tutti {
namespace {

/// A loop that never calls `backward` must not pile up measures.
constexpr size_t kMostCalls = 4096;

}  // namespace

void NanTrail::add_call(std::string_view layer, std::span<const at::Tensor> inputs,
                        std::span<const at::Tensor> outputs) {
  using enum Sighting::Kind;
  if (calls_.size() >= kMostCalls) calls_.clear();
  const auto keep = [&](Sighting::Kind kind, const at::Tensor& tensor) {
    if (!is_measurable(tensor)) return;
    calls_.push_back({{kind, std::string(layer)}, summary_of(tensor)});
    last_output_.emplace(tensor.getIntrusivePtr());
  };
  const at::Tensor last = last_output_ ? lock(*last_output_) : at::Tensor();
  for (const at::Tensor& input : inputs) {
    if (!input.is_same(last)) keep(input.requires_grad() ? kInput : kData, input);
  }
  for (const at::Tensor& output : outputs) keep(kOutput, output);
}

void NanTrail::add_gradient(size_t parameter, std::string_view layer, const at::Tensor& gradient) {
  if (!is_measurable(gradient)) return;
  // A copy, since clipping spreads one NaN over every gradient.
  at::Tensor kept = gradient.numel() <= kSmall ? gradient.detach().clone() : summary_of(gradient);
  const auto [place, is_new] = places_.emplace(parameter, open_.backward.size());
  if (is_new) {
    open_.backward.push_back({{Sighting::Kind::kGradient, std::string(layer)}, std::move(kept)});
  } else {
    at::Tensor& total = open_.backward[place->second].tensor;
    total = total.device() == kept.device() && total.sizes() == kept.sizes() ? total.add(kept) : kept;
  }
}

void NanTrail::begin_pass() {
  if (open_.forward.size() < kMostCalls) std::ranges::move(calls_, std::back_inserter(open_.forward));
  calls_.clear();
}

void NanTrail::end_step(int step) {
  open_.number = step;
  if (!open_.backward.empty()) closed_.push_back(std::move(open_));
  open_ = {};
  places_.clear();
}

bool NanTrail::is_spoiled(const Step& step) {
  bool spoiled = false;
  const auto is_bad = [](const Kept& kept) { return read_state(kept.tensor) != Sighting::State::kFinite; };
  try_reading([&] {
    // An L1 loss turns a NaN into a gradient of zero, which spoils the weights and no bias.
    spoiled = std::ranges::any_of(step.backward, is_bad) ||
              (!step.forward.empty() && read_state(step.forward.back().tensor) == Sighting::State::kNan);
  });
  return spoiled;
}

NanOrigin NanTrail::read(const Step& step) {
  NanOrigin origin{step.number, {}};
  for (const std::vector<Kept>* pass : {&step.forward, &step.backward}) {
    for (const Kept& kept : *pass) {
      Sighting& sighting = origin.sightings.emplace_back(kept.sighting);
      try_reading([&] { sighting.state = read_state(kept.tensor); });
    }
  }
  return origin;
}

const std::optional<NanOrigin>& NanTrail::review(int step) {
  const auto end = std::ranges::upper_bound(closed_, step, {}, &Step::number);
  auto first = end;
  while (first != closed_.begin() && is_spoiled(*std::prev(first))) --first;
  if (first != closed_.begin()) origin_.reset();
  if (first != end && !origin_) origin_ = read(*first);
  closed_.erase(closed_.begin(), end);
  return origin_;
}

}  // namespace tutti
