// The settings, parsed and checked. Plain data: any thread may use its own copy.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tutti/settings.h"

namespace tutti {

enum class Strategy : uint8_t { kAuto, kSingle, kData };

std::string_view name_of(Strategy strategy);

enum class DeviceKind : uint8_t { kCpu };

struct DeviceSpec {
  DeviceKind kind = DeviceKind::kCpu;
  bool operator==(const DeviceSpec&) const = default;
};

/// The most devices that a pool may have.
inline constexpr int kMaxDevices = 64;

struct Config {
  /// One entry for each device of the pool. Empty leaves the choice to the pool.
  std::vector<DeviceSpec> devices;
  Strategy strategy = Strategy::kAuto;
  double timeout_seconds = 300;
  /// 1 prints each new plan; 2 also each launch.
  int debug = 0;
};

/// Takes each setting from `settings`, else from its environment variable, else its default.
/// Throws `Error`, naming the setting and what it accepts.
Config resolve(const Settings& settings);

/// `base` with the fields that `changes` sets replaced.
Settings merged(Settings base, const Settings& changes);

}  // namespace tutti
