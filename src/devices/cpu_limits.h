// What Linux says about the CPUs that this process may use, as plain data.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace tutti {

/// A logical CPU. Hyper-thread siblings have the same `core`.
struct Cpu {
  int id = 0;
  /// The lowest id among its siblings.
  int core = 0;
  int socket = 0;
  /// Its NUMA node.
  int node = 0;
  bool operator==(const Cpu&) const = default;
};

struct CpuLimits {
  /// Those in the affinity mask.
  std::vector<Cpu> cpus;
  /// The tightest quota of the process's cgroups and their ancestors, in CPUs' worth of time.
  std::optional<double> quota;
};

/// Reads `root`/sys and `root`/proc for a process whose affinity mask is `mask`.
/// Where a file is missing or makes no sense, each CPU is a core of its own and there is no quota.
CpuLimits read_cpu_limits(const std::filesystem::path& root, std::span<const int> mask);

}  // namespace tutti
