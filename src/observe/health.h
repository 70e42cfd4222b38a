// From what `watch` has seen of a model to its warning.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tutti {

/// Fewer steps say too little: branches take turns, and loss scaling skips the first updates.
inline constexpr int kLeastSteps = 10;

/// A zero-initialised layer hides those before it for a step or two, and is healthy.
inline constexpr int kLeastZeros = 5;

struct ParameterFacts {
  std::string name;
  /// The latest steps in a row at whose end it required a gradient.
  int trainable_steps = 0;
  /// Whether any gradient has come.
  bool reached = false;
  /// The largest finite magnitude in any gradient that was measured.
  double largest_gradient = 0;
  /// How many of the latest gradients that were measured were all zero.
  int zeros_in_a_row = 0;
  /// Whether an optimizer that has stepped is known to hold it.
  bool held = false;
  /// Unset if that isn't known.
  std::optional<bool> changed{};
  /// Whether it holds a NaN, or its gradient has long not been finite. There is then a `NanOrigin`.
  bool poisoned = false;
};

/// An op whose backward was given a gradient and passed on only zeros.
struct Blockage {
  /// As autograd calls its node: `ReluBackward0`.
  std::string node;
  /// The nearest parameter before it.
  std::string parameter;
};

/// A tensor of one step, in the order in which they were computed.
struct Sighting {
  enum class Kind { kData, kInput, kOutput, kGradient };
  enum class State { kFinite, kInfinite, kNan };

  /// `kData` is a layer's input that nothing trainable has made.
  Kind kind;
  std::string layer;
  State state = State::kFinite;
};

/// The first step that was not finite.
struct NanOrigin {
  int step = 0;
  std::vector<Sighting> sightings;
};

struct Evidence {
  int steps = 0;
  std::vector<ParameterFacts> parameters;
  /// Whether `held` means anything. C++ optimizers don't announce themselves.
  bool knows_optimizers = false;
  std::vector<Blockage> blockages{};
  std::optional<NanOrigin> nan{};
};

/// The warning, with a line for each cause, or nothing for a healthy model.
std::optional<std::string> diagnose(const Evidence& evidence);

}  // namespace tutti
