#pragma once

#include <span>
#include <string>
#include <vector>

#include "tutti/error.h"
#include "tutti/export.h"

namespace at {
class Tensor;
}  // namespace at

namespace tutti {

struct NamedParameter {
  /// With dots between the names of the modules that lead to it.
  std::string name;
  /// Borrowed for the call.
  const at::Tensor* tensor;
};

namespace detail {

template <typename Items>
std::vector<NamedParameter> borrow_names(const Items& items) {
  std::vector<NamedParameter> names;
  names.reserve(items.size());
  for (const auto& item : items) names.push_back({item.key(), &item.value()});
  return names;
}

}  // namespace detail

/// As below, for tensors that belong to no module.
TUTTI_API void watch_parameters(std::span<const NamedParameter> parameters);

/// Warns once, through c10's warning handler, if within 50 steps some of the model's parameters get no gradient, get
/// one that is all zero, or are never updated; or if at any step they become NaN. Those that require no gradient are
/// left out. The model may be on any device, now or later, and is not kept alive. A second call starts again.
///
/// `model` is a `torch::nn::Module`, or a holder of or pointer to one. Don't call this during its backward pass.
template <typename Model>
void watch(const Model& model) {
  if constexpr (requires { model.named_parameters(); }) {
    watch_parameters(detail::borrow_names(model.named_parameters()));
  } else {
    static_assert(requires { model->named_parameters(); }, "tutti::watch takes a torch::nn::Module or its holder");
    if (!model) throw Error("watch was given an empty module holder. Construct the model first.");
    tutti::watch(*model);
  }
}

}  // namespace tutti
