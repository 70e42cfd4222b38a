#pragma once

#include <optional>
#include <string>

namespace tutti {

/// The argument of `configure`. A field left unset keeps its value, which at first is that of its environment
/// variable. Case and spaces don't matter.
struct Settings {
  /// `TUTTI_DEVICES`: a comma list such as `4xcpu`. By default, the usable cores in groups.
  std::optional<std::string> devices = std::nullopt;
  /// `TUTTI_STRATEGY`: `auto`, `single` or `data`.
  std::optional<std::string> strategy = std::nullopt;
  /// `TUTTI_TIMEOUT`: seconds without progress before a wait throws `DeviceError`.
  std::optional<double> timeout = std::nullopt;
};

}  // namespace tutti
