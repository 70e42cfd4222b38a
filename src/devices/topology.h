// What the machine says about the paths between its GPUs, as plain data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace tutti {

enum class Iommu : uint8_t { kOff, kPassthrough, kTranslating };

std::string_view name_of(Iommu mode);

struct Topology {
  Iommu iommu = Iommu::kOff;
  /// A hypervisor sets the IOMMU up for direct copies, or hides them.
  bool is_virtual = false;
  /// The pairs of GPUs whose copies don't cross PCIe, in both directions.
  std::set<std::pair<int, int>> nvlinks{};

  /// A direct copy through a translating IOMMU can hang beyond `kill -9`, and so can a probe.
  bool may_probe(int from, int to) const {
    return iommu != Iommu::kTranslating || is_virtual || nvlinks.contains({from, to});
  }
};

/// Reads `root`/sys and `root`/proc. The mode is the strictest among the IOMMU groups of the PCI devices at
/// `addresses`, such as `0000:3B:00.0`, or among all groups if the list is empty or an address is not found.
Topology read_topology(const std::filesystem::path& root, std::span<const std::string> addresses);

}  // namespace tutti
