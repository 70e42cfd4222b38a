#include "devices/topology.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>

namespace tutti {
namespace {

namespace fs = std::filesystem;

Iommu mode_of(const fs::path& group) {
  std::error_code error;
  if (!fs::exists(group, error)) return Iommu::kOff;
  std::string type;
  std::ifstream(group / "type") >> type;
  // Kernels before 4.13 don't say, and translating is the usual default.
  return type == "identity" ? Iommu::kPassthrough : Iommu::kTranslating;
}

bool under_hypervisor(const fs::path& root) {
  std::ifstream file(root / "proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("flags")) return (line + ' ').find(" hypervisor ") != std::string::npos;
  }
  return false;
}

}  // namespace

std::string_view name_of(Iommu mode) {
  return std::array{"off", "passthrough", "translating"}[static_cast<size_t>(mode)];
}

Topology read_topology(const fs::path& root, std::span<const std::string> addresses) {
  Topology topology{.is_virtual = under_hypervisor(root)};
  std::error_code error;
  bool all_found = !addresses.empty();
  for (std::string address : addresses) {
    for (char& c : address) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    const fs::path device = root / "sys/bus/pci/devices" / address;
    all_found = all_found && !address.empty() && fs::exists(device, error);
    topology.iommu = std::max(topology.iommu, mode_of(device / "iommu_group"));
  }
  if (all_found) return topology;
  for (const auto& group : fs::directory_iterator(root / "sys/kernel/iommu_groups", error)) {
    topology.iommu = std::max(topology.iommu, mode_of(group.path()));
  }
  return topology;
}

}  // namespace tutti
