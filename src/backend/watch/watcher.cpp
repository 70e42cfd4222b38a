#include "backend/watch/watcher.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <iostream>
#include <map>
#include <mutex>
#include <utility>

#include "backend/trace/autograd_state.h"
#include "backend/watch/backward_trace.h"
#include "backend/watch/nan_trail.h"
#include "backend/watch/watched_parameter.h"
#include "observe/names.h"
#include "runtime/host.h"

namespace tutti {
namespace {

namespace autograd = torch::autograd;

/// Odd, so that two branches that take turns are both looked at.
constexpr int kStepsBetweenNanChecks = 7;

/// Loss scaling halves its factor until the gradients are finite, which takes fewer steps than this.
constexpr int kMostSkippedSteps = 30;

/// More than anyone accumulates. After so many passes with no sign of a step, each counts as one.
constexpr int kMostPassesInStep = 512;

/// Early enough for the trace to be read by the time its parameter counts as dead.
constexpr int kZerosBeforeTrace = kLeastZeros - kLagSteps;

class HookedWatcher final : public Watcher, public std::enable_shared_from_this<HookedWatcher> {
 public:
  HookedWatcher(std::span<const NamedParameter> parameters, WarnInBackward warn) : warn_in_backward_(warn) {
    for (const auto& [name, tensor] : parameters) parameters_.emplace_back(name, *tensor);
    choose_sentinels();
  }

  /// The model has been dropped before the verdict. Its tensors are gone, so this goes by what has been read.
  ~HookedWatcher() override {
    try {
      if (const auto message = judging() ? conclude() : std::nullopt) warn_in_backward_(*message);
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
    }
  }

  int steps() const override { return steps_; }
  bool judging() const override { return !done_ && steps_ < kVerdictStep; }
  void attach() override;
  void layer_called(std::string_view layer, std::span<const at::Tensor> inputs,
                    std::span<const at::Tensor> outputs) override;
  void optimizer_stepped(std::span<const size_t> held) override;
  void finish() override;
  void stop() override;

 private:
  using Warning = std::optional<std::string>;

  struct Hook final : autograd::FunctionPreHook {
    Hook(std::shared_ptr<HookedWatcher> owner, size_t position) : watcher(std::move(owner)), index(position) {}

    autograd::variable_list operator()(const autograd::variable_list& gradients) override {
      if (!watcher->done_ && gradients.front().defined()) watcher->add_gradient(index, gradients.front());
      return gradients;
    }

    std::shared_ptr<HookedWatcher> watcher;
    size_t index;
  };

  void add_gradient(size_t index, const at::Tensor& gradient);
  Warning begin_pass(c10::Device device);
  Warning end_step();
  void choose_sentinels();
  void trace_if_needed(c10::Device device);
  void read_trace(int step);
  bool find_nan(int step);
  Warning conclude();

  const WarnInBackward warn_in_backward_;
  std::atomic<int> steps_ = 0;
  std::atomic<bool> done_ = false;

  /// Recursive, because a garbage collector may call `finish` from wherever a tensor is dropped.
  std::recursive_mutex mutex_;
  std::vector<WatchedParameter> parameters_;
  bool knows_optimizers_ = false;
  int latest_task_ = -1;
  int passes_ = 0;
  bool ever_stepped_ = false;
  NanTrail trail_;
  std::optional<NanOrigin> nan_;
  std::optional<BackwardTrace> trace_;
  int traced_in_ = 0;
  std::vector<Blockage> blockages_;
};

void HookedWatcher::attach() {
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < parameters_.size() && !done_; ++i) {
    const at::Tensor tensor = parameters_[i].tensor();
    if (!tensor.defined()) continue;
    autograd::impl::materialize_autograd_meta(tensor);
    Hook* found = nullptr;
    for (const auto& hook : autograd::impl::hooks(tensor)) {
      if (auto* ours = dynamic_cast<Hook*>(hook.get())) found = ours;
    }
    if (found == nullptr) {
      // `add_hook` allows only one.
      autograd::impl::hooks(tensor).push_back(std::make_unique<Hook>(shared_from_this(), i));
    } else if (found->watcher.get() != this || found->index != i) {
      // That is an earlier watcher, or a weight that is tied and so listed twice.
      const auto earlier = std::exchange(found->watcher, shared_from_this());
      const std::scoped_lock earlier_lock(earlier->mutex_);
      WatchedParameter& taken = earlier->parameters_[std::exchange(found->index, i)];
      taken.release();
      taken.facts.trainable_steps = 0;
    }
  }
}

void HookedWatcher::layer_called(std::string_view layer, std::span<const at::Tensor> inputs,
                                 std::span<const at::Tensor> outputs) {
  // Checkpointing calls layers again.
  if (!judging() || in_backward_pass()) return;
  const std::scoped_lock lock(mutex_);
  trail_.add_call(layer, inputs, outputs);
}

void HookedWatcher::add_gradient(size_t index, const at::Tensor& gradient) {
  std::unique_lock lock(mutex_);
  WatchedParameter& parameter = parameters_[index];
  // A pass that goes on after a nested one has the smaller number.
  if (const int task = autograd::get_current_graph_task_id(); task > latest_task_) {
    latest_task_ = task;
    if (const Warning warning = begin_pass(gradient.device())) {
      lock.unlock();
      return warn_in_backward_(*warning);
    }
  }
  parameter.add_gradient(gradient, steps_ + 1);
  if (parameter.is_sentinel) trail_.add_gradient(index, layer_of(parameter.facts.name), gradient);
}

HookedWatcher::Warning HookedWatcher::begin_pass(c10::Device device) {
  const auto has_stepped = [&](const WatchedParameter& parameter) { return parameter.has_stepped(steps_ + 1); };
  const bool stepped = passes_ > 0 && std::ranges::any_of(parameters_, has_stepped);
  ever_stepped_ = ever_stepped_ || stepped;
  if (stepped || passes_ >= (ever_stepped_ || steps_ == 0 ? kMostPassesInStep : 1)) {
    if (Warning warning = end_step()) return warning;
  }
  ++passes_;
  trail_.begin_pass();
  if (judging() && !trace_) trace_if_needed(device);
  return std::nullopt;
}

void HookedWatcher::optimizer_stepped(std::span<const size_t> held) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  knows_optimizers_ = true;
  for (const size_t index : held) parameters_.at(index).facts.held = true;
  // Otherwise this is another model's step, or the second optimizer of one that has been counted.
  const bool cut_off = latest_task_ < 0 && !held.empty();
  if (passes_ == 0 && !cut_off) return;
  ever_stepped_ = true;
  const Warning warning = end_step();
  lock.unlock();
  if (warning) host().warn(*warning);
}

HookedWatcher::Warning HookedWatcher::end_step() {
  const int step = ++steps_;
  passes_ = 0;
  trail_.end_step(step);
  if (step <= kVerdictStep) {
    attach();
    choose_sentinels();
    for (WatchedParameter& parameter : parameters_) parameter.end_step(step);
    read_trace(step - kLagSteps);
  }
  const bool has_nan = (step - kLagSteps) % kStepsBetweenNanChecks == 1 && find_nan(step - kLagSteps);
  return has_nan || step == kVerdictStep ? conclude() : std::nullopt;
}

/// A NaN that reaches a layer reaches its smallest parameter, usually a bias.
void HookedWatcher::choose_sentinels() {
  using SizedParameter = std::pair<int64_t, WatchedParameter*>;
  std::map<std::string_view, SizedParameter> smallest;
  for (WatchedParameter& parameter : parameters_) {
    parameter.is_sentinel = false;
    const at::Tensor tensor = parameter.tensor();
    if (!is_measurable(tensor) || !tensor.requires_grad()) continue;
    const SizedParameter candidate(tensor.numel(), &parameter);
    SizedParameter& best = smallest.emplace(layer_of(parameter.facts.name), candidate).first->second;
    best = std::min(best, candidate);
  }
  // A large gradient costs a pass over it in every step, so one is used only for want of any other.
  std::optional<SizedParameter> least;
  for (const auto& [layer, candidate] : smallest) {
    candidate.second->is_sentinel = candidate.first <= NanTrail::kSmall;
    least = std::min(least.value_or(candidate), candidate);
  }
  if (least) least->second->is_sentinel = true;
}

void HookedWatcher::trace_if_needed(c10::Device device) {
  const auto is_due = [](const WatchedParameter& parameter) {
    if (parameter.traced || parameter.facts.zeros_in_a_row < kZerosBeforeTrace) return false;
    const at::Tensor tensor = parameter.tensor();
    return tensor.defined() && BackwardTrace::reaches(tensor);
  };
  if (std::ranges::none_of(parameters_, is_due)) return;
  std::vector<at::Tensor> tensors;
  tensors.reserve(parameters_.size());
  std::vector<NamedParameter> named;
  for (WatchedParameter& parameter : parameters_) {
    parameter.traced = parameter.traced || is_due(parameter);
    if (tensors.emplace_back(parameter.tensor()).defined()) named.push_back({parameter.facts.name, &tensors.back()});
  }
  trace_.emplace(device, named);
  traced_in_ = steps_ + 1;
}

void HookedWatcher::read_trace(int step) {
  if (!trace_ || traced_in_ > step) return;
  try_reading([&] { std::ranges::move(trace_->read(), std::back_inserter(blockages_)); });
  trace_.reset();
}

/// Gradients that are not finite do no harm by themselves, since loss scaling skips their steps.
bool HookedWatcher::find_nan(int step) {
  const std::optional<NanOrigin>& origin = trail_.review(step);
  if (!origin) return false;
  const bool lasting = step - origin->step >= kMostSkippedSteps;
  bool found = false;
  for (WatchedParameter& parameter : parameters_) {
    const auto spoils = [&](const Sighting& seen) {
      return seen.kind == Sighting::Kind::kGradient && seen.state != Sighting::State::kFinite &&
             seen.layer == layer_of(parameter.facts.name);
    };
    parameter.facts.poisoned = parameter.facts.reached &&
                               ((lasting && std::ranges::any_of(origin->sightings, spoils)) || parameter.holds_nan());
    found = found || parameter.facts.poisoned;
  }
  if (found) nan_ = origin;
  return found;
}

HookedWatcher::Warning HookedWatcher::conclude() {
  Evidence evidence{steps_, {}, knows_optimizers_, blockages_, nan_};
  for (const WatchedParameter& parameter : parameters_) evidence.parameters.push_back(parameter.facts);
  Warning warning = diagnose(evidence);
  if (warning) stop();
  return warning;
}

void HookedWatcher::finish() {
  std::unique_lock lock(mutex_);
  if (done_) return;
  const bool was_judging = judging();
  done_ = true;
  for (WatchedParameter& parameter : parameters_) parameter.read_gradients(steps_);
  read_trace(steps_);
  const Warning warning = find_nan(steps_) || was_judging ? conclude() : std::nullopt;
  stop();
  lock.unlock();
  if (warning) host().warn(*warning);
}

void HookedWatcher::stop() {
  const std::scoped_lock lock(mutex_);
  done_ = true;
  trail_ = {};
  trace_.reset();
}

}  // namespace

std::shared_ptr<Watcher> Watcher::start(std::span<const NamedParameter> parameters, WarnInBackward warn) {
  if (parameters.empty()) throw Error("watch was given a model with no parameters. Pass the module that is trained.");
  for (const auto& [name, tensor] : parameters) {
    if (tensor == nullptr || !tensor->defined() || !tensor->is_leaf() || tensor->is_inference()) {
      throw Error("watch cannot follow '" + name + "', which is not a leaf tensor that autograd can train.");
    }
  }
  const auto watcher = std::make_shared<HookedWatcher>(parameters, warn);
  watcher->attach();
  return watcher;
}

void watch_parameters(std::span<const NamedParameter> parameters) {
  for (const auto& [name, tensor] : parameters) {
    // The first `register_hook` would remove the watcher's hook, so it is made now.
    if (tensor != nullptr && tensor->defined() && tensor->requires_grad()) {
      tensor->remove_hook(tensor->register_hook([](const at::Tensor&) {}));
    }
  }
  // Autograd hands a c10 warning to the thread that called `backward`.
  Watcher::start(parameters, [](const std::string& message) { TORCH_WARN("tutti: ", message); });
}

}  // namespace tutti
