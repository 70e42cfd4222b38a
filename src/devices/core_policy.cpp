#include "devices/core_policy.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <utility>

namespace tutti {
namespace {

constexpr int kMostDefaultDevices = 8;

/// The logical CPUs of each physical core, with the cores that share a socket and a NUMA node next to each other.
std::vector<std::vector<int>> physical_cores(const std::vector<Cpu>& cpus) {
  std::map<std::tuple<int, int, int>, std::vector<int>> by_place;
  for (const Cpu& cpu : cpus) by_place[{cpu.socket, cpu.node, cpu.core}].push_back(cpu.id);
  std::vector<std::vector<int>> cores;
  cores.reserve(by_place.size());
  for (auto& [place, siblings] : by_place) cores.push_back(std::move(siblings));
  return cores;
}

int count_nodes(const std::vector<Cpu>& cpus) {
  std::set<std::pair<int, int>> nodes;
  for (const Cpu& cpu : cpus) nodes.emplace(cpu.socket, cpu.node);
  return static_cast<int>(nodes.size());
}

/// Leaves the fewest cores idle; then keeps each group within a node; then has the most groups.
int default_devices(int cores, int nodes) {
  if (cores <= kMostDefaultDevices) return cores;
  const auto merit = [&](int devices) { return std::pair(-(cores % devices), devices % nodes == 0); };
  int best = kMostDefaultDevices;
  for (int devices = best - 1; devices >= kMostDefaultDevices / 2; --devices) {
    if (merit(devices) > merit(best)) best = devices;
  }
  return best;
}

}  // namespace

std::vector<CoreGroup> divide_cores(const CpuLimits& limits, int devices) {
  const std::vector<std::vector<int>> cores = physical_cores(limits.cpus);
  const auto masked = static_cast<double>(limits.cpus.size());
  const double quota = limits.quota.value_or(masked);
  // Rounded up, so that a quota's fraction of a core is used too.
  const int usable = std::max(1, static_cast<int>(std::min(std::ceil(quota), static_cast<double>(cores.size()))));
  if (devices == 0) devices = default_devices(usable, count_nodes(limits.cpus));

  // Devices get equal parts of the work, so one with a thread more would only wait for the others.
  std::vector<CoreGroup> groups(devices, CoreGroup{.cpus = {}, .threads = std::max(1, usable / devices)});
  if (devices == 1 || devices > usable || quota < masked) return groups;
  for (int device = 0; device < devices; ++device) {
    std::vector<int>& cpus = groups[device].cpus;
    for (int core = device * usable / devices; core < (device + 1) * usable / devices; ++core) {
      cpus.insert(cpus.end(), cores[core].begin(), cores[core].end());
    }
    std::ranges::sort(cpus);
  }
  return groups;
}

}  // namespace tutti
