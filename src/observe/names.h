// Dotted parameter names, such as `encoder.0.weight`, in messages.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace tutti {

/// The name of the module that owns the parameter, which is empty for the model itself.
std::string_view layer_of(std::string_view parameter);

/// `layer 'encoder.0'`, or `the model` for the empty name.
std::string describe_layer(std::string_view layer);

/// A comma list of `chosen`. A long one is shortened to groups such as `blocks.{0-3,7}.mlp.*`, none of which covers
/// any of `others`.
std::string list_names(std::span<const std::string> chosen, std::span<const std::string> others);

}  // namespace tutti
