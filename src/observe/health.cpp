#include "observe/health.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "observe/names.h"

namespace tutti {
namespace {

enum class Cause { kNone, kNan, kNoGradient, kZeroGradient, kNoOptimizer };

/// A gradient this far below the model's largest may be rounding noise, which an update would not show.
constexpr double kFaint = 1e-4;

constexpr size_t kMostBlockages = 3;

bool is_zero(const ParameterFacts& parameter) { return parameter.zeros_in_a_row >= kLeastZeros; }

/// What a parameter is judged against.
struct Context {
  double largest_gradient = 0;
  /// The layers in which some gradient is not zero.
  std::set<std::string_view> live_layers;
};

Context context_of(const Evidence& evidence) {
  Context context;
  for (const ParameterFacts& parameter : evidence.parameters) {
    context.largest_gradient = std::max(context.largest_gradient, parameter.largest_gradient);
    if (parameter.reached && !is_zero(parameter)) context.live_layers.insert(layer_of(parameter.name));
  }
  return context;
}

bool is_harmless_zero(const ParameterFacts& parameter, const Context& context) {
  // A hinge loss that has been met leaves no gradient anywhere.
  if (context.live_layers.empty()) return parameter.largest_gradient > 0;
  // A norm or a softmax cancels the bias before it, at times to the last bit.
  return parameter.name.ends_with("bias") && context.live_layers.contains(layer_of(parameter.name));
}

Cause cause_of(const ParameterFacts& parameter, const Evidence& evidence, const Context& context) {
  if (parameter.poisoned) return Cause::kNan;
  if (parameter.trainable_steps < kLeastSteps) return Cause::kNone;
  if (!parameter.reached) return Cause::kNoGradient;
  if (is_zero(parameter) && !is_harmless_zero(parameter, context)) return Cause::kZeroGradient;
  // With a NaN about, loss scaling skips every update.
  if (evidence.nan || parameter.held || parameter.changed.value_or(!evidence.knows_optimizers)) return Cause::kNone;
  const bool would_show = !is_zero(parameter) && parameter.largest_gradient > kFaint * context.largest_gradient;
  return evidence.knows_optimizers || would_show ? Cause::kNoOptimizer : Cause::kNone;
}

std::string explain_forward_nan(const std::vector<Sighting>& seen, std::vector<Sighting>::const_iterator first) {
  const std::string layer = describe_layer(first->layer);
  if (first->kind == Sighting::Kind::kData) {
    return "in the data given to " + layer + ". Check the batch and how it is normalised.";
  }
  std::string where = (first->kind == Sighting::Kind::kOutput ? "the output of " : "the input of ") + layer;
  if (first->kind == Sighting::Kind::kInput && first != seen.begin()) {
    where += ", after " + describe_layer(std::prev(first)->layer);
  }
  return "in the forward pass, in " + where +
         ". Look there for a log, root or division out of range, or lower the learning rate.";
}

std::string explain_nan(const NanOrigin& origin) {
  using enum Sighting::State;
  const std::vector<Sighting>& seen = origin.sightings;
  const auto backward = std::ranges::find(seen, Sighting::Kind::kGradient, &Sighting::kind);
  const auto bad = std::find_if(backward, seen.end(), [](const Sighting& one) { return one.state != kFinite; });
  auto forward = std::ranges::find(seen.begin(), backward, kNan, &Sighting::state);
  if (forward != backward) {
    // An overflow turns into NaN a layer or two later.
    while (forward != seen.begin() && std::prev(forward)->state == kInfinite) --forward;
  } else if (bad == backward) {
    forward = std::ranges::find(seen.begin(), backward, kInfinite, &Sighting::state);
  }

  const std::string text = "It began in step " + std::to_string(origin.step) + ", ";
  if (forward != backward) return text + explain_forward_nan(seen, forward);
  if (bad != backward && bad != seen.end()) {
    return text + "in the backward pass, between " + describe_layer(bad->layer) + " and " +
           describe_layer(std::prev(bad)->layer) +
           ". Look there for a root, norm or power at zero, or a where() that hides a NaN; or lower the learning rate.";
  }
  if (backward != seen.begin()) {
    return text + "in the loss or its gradient, after " + describe_layer(std::prev(backward)->layer) +
           ". Check the targets, and look for a log, root or division out of range.";
  }
  return text + "in the data, the forward pass or the loss" +
         (bad == seen.end() ? "" : ", and reached " + describe_layer(bad->layer) + " first") +
         ". Check that step's batch, look for a log, root or division out of range, or lower the learning rate.";
}

/// `Relu` for `ReluBackward0`, and `Gate` for `torch::autograd::CppNode<Gate>`.
std::string op_of(std::string_view node) {
  if (node.ends_with('>')) node.remove_suffix(1);
  node.remove_prefix(node.find_last_of(":<") + 1);
  return std::string(node.substr(0, node.rfind("Backward")));
}

std::string explain_zeros(const Evidence& evidence, const std::vector<std::string>& names) {
  std::vector<std::string> places;
  for (const Blockage& blockage : evidence.blockages) {
    const std::string place = "at " + op_of(blockage.node) + " after " + describe_layer(layer_of(blockage.parameter));
    if (std::ranges::count(names, blockage.parameter) > 0 && std::ranges::count(places, place) == 0) {
      places.push_back(place);
    }
  }
  if (places.empty()) places.push_back("at or after " + describe_layer(layer_of(names.back())));
  std::string text = "It vanishes ";
  for (size_t i = 0; i < std::min(places.size(), kMostBlockages); ++i)
    text.append(i > 0 ? ", and " : "").append(places[i]);
  return text +
         ". Look for a dead ReLU, a saturated or rounding op, or a factor of zero; try LeakyReLU, another "
         "initialisation or a lower learning rate.";
}

std::string line_for(Cause cause, const Evidence& evidence, const std::vector<std::string>& names,
                     const std::vector<std::string>& others) {
  const std::string list = list_names(names, others);
  if (cause == Cause::kNan) return "A NaN or infinity has reached " + list + ". " + explain_nan(*evidence.nan);
  if (cause == Cause::kZeroGradient)
    return "The gradient is all zero for " + list + ". " + explain_zeros(evidence, names);
  if (cause == Cause::kNoGradient) {
    return "No gradient reaches " + list +
           ". Look for a layer that is never called, or for a detach(), no_grad or copy on the way to the loss.";
  }
  return "No optimizer updates " + list +
         ". Build one from this model's own parameters, after any copy or replacement, and call its step().";
}

}  // namespace

std::optional<std::string> diagnose(const Evidence& evidence) {
  const Context context = context_of(evidence);
  std::string lines;
  size_t count = 0;
  for (const Cause cause : {Cause::kNan, Cause::kNoGradient, Cause::kZeroGradient, Cause::kNoOptimizer}) {
    std::vector<std::string> names;
    std::vector<std::string> others;
    for (const ParameterFacts& parameter : evidence.parameters) {
      (cause_of(parameter, evidence, context) == cause ? names : others).push_back(parameter.name);
    }
    if (!names.empty()) lines.append("\n- ").append(line_for(cause, evidence, names, others));
    count += names.size();
  }
  if (count == 0) return std::nullopt;
  return "after " + std::to_string(evidence.steps) + (evidence.steps == 1 ? " step, " : " steps, ") +
         std::to_string(count) + " of " + std::to_string(evidence.parameters.size()) +
         (count == 1 ? " parameters is" : " parameters are") + " not learning." + lines +
         (evidence.nan ? "" : "\nTo freeze a parameter on purpose, turn its requires_grad off.");
}

}  // namespace tutti
