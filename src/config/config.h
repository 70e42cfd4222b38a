// The settings, parsed and checked. Plain data: any thread may use its own copy.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tutti/settings.h"

namespace tutti {

enum class Strategy : uint8_t { kAuto, kSingle, kData, kPipeline, kTensor };

std::string_view name_of(Strategy strategy);

/// A strategy such as `pipeline=2,data=2,tensor=2`: the length of each axis of the mesh.
struct DeviceMesh {
  int pipeline = 1;
  int data = 1;
  /// These two are the mesh's inner axis, so one of them is 1.
  int tensor = 1;
  int sequence = 1;

  /// Throws `Error` unless it has as many devices as the pool.
  void check_size(int devices) const;

  bool operator==(const DeviceMesh&) const = default;
};

/// Whose kernels run. `kUnchecked` is `kAuto` without the first-use check of generated kernels.
enum class Kernels : uint8_t { kAuto, kStock, kUnchecked };

enum class DeviceKind : uint8_t { kCpu, kCuda, kSim };

std::string_view name_of(DeviceKind kind);

struct DeviceSpec {
  DeviceKind kind = DeviceKind::kCpu;
  /// Among the machine's accelerators of its kind. Two devices of a pool may be the same one.
  int index = 0;

  bool operator==(const DeviceSpec&) const = default;
};

/// An entry of `TUTTI_SIM_FAULT`.
struct SimFault {
  enum class Kind : uint8_t { kZeros, kPartial, kStall };
  Kind kind = Kind::kZeros;
  int from = 0;
  int to = 0;
  int64_t after_graphs = 0;

  bool operator==(const SimFault&) const = default;
};

/// A value of `TUTTI_ASSUME`.
enum class Assumed : uint8_t { kCpu, kH100, kA100, kRtx4090, kT4 };

/// The most devices that a pool may have.
inline constexpr int kMaxDevices = 64;

struct Config {
  /// One entry for each device of the pool. Empty leaves the choice to the pool.
  std::vector<DeviceSpec> devices;
  /// Caps in bytes: none, one for all devices, or one for each.
  std::vector<int64_t> memory;
  /// Those two as they were given to `configure`, if they were.
  std::optional<std::string> given_devices;
  std::optional<std::string> given_memory;
  /// The cap on what is offloaded. Without one, it follows from what the machine has free.
  std::optional<int64_t> host_memory;
  /// The hardware whose figures plans use. Without one, the devices are measured.
  std::optional<Assumed> assumed;
  std::vector<SimFault> sim_faults;
  /// False sends everything that passes between two accelerators by way of the host.
  bool direct_links = true;
  Kernels kernels = Kernels::kAuto;
  /// False launches every kernel by itself, however often its plan has run.
  bool graphs = true;
  /// The best few plans of a step are timed, and the fastest is kept.
  bool tunes = false;
  Strategy strategy = Strategy::kAuto;
  /// If the strategy was given so. `strategy` then names its innermost axis that is longer than 1.
  std::optional<DeviceMesh> mesh;
  double timeout_seconds = 300;
  /// 1 prints each new plan; 2 also each launch; 3 also each stage of planning.
  int debug = 0;

  /// Whether one pool serves both.
  bool has_same_pool(const Config& other) const {
    return devices == other.devices && memory == other.memory && host_memory == other.host_memory &&
           assumed == other.assumed && sim_faults == other.sim_faults && direct_links == other.direct_links &&
           kernels == other.kernels && graphs == other.graphs && tunes == other.tunes;
  }

  bool has_same_strategy(const Config& other) const { return strategy == other.strategy && mesh == other.mesh; }

  /// The cap of each of `count` devices, or 0 where there is none. Throws `Error` if the list has another length.
  std::vector<int64_t> caps(size_t count) const;
};

/// Takes each setting from `settings`, else from its environment variable, else its default.
/// Throws `Error`, naming the setting and what it accepts.
Config resolve(const Settings& settings);

/// For a machine that serves rank 0: its `own` config, with what rank 0 has been given for whatever that leaves open.
/// Throws `Error` as `resolve` does.
Config completed(Config own, const std::optional<std::string>& devices, const std::optional<std::string>& memory);

/// As `TUTTI_ASSUME` would give it. Throws `Error` if it is none of those.
Assumed assumed_named(const std::string& name);

/// False under `TUTTI_PROGRESS=off`. A wait may begin before the settings are resolved, so this never throws.
bool shows_progress();

/// `base` with the fields that `changes` sets replaced.
Settings merged(Settings base, const Settings& changes);

}  // namespace tutti
