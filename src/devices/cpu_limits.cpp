#include "devices/cpu_limits.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iterator>
#include <limits>
#include <sstream>
#include <string>

namespace tutti {
namespace {

namespace fs = std::filesystem;

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

int64_t first_number(const fs::path& file, int64_t otherwise) {
  int64_t number = 0;
  std::ifstream stream(file);
  stream.imbue(std::locale::classic());  // in another, the sibling list "0,64" could read as one number
  return stream >> number ? number : otherwise;
}

int numa_node(const fs::path& cpu_folder) {
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(cpu_folder, unreadable)) {
    const std::string name = entry.path().filename();
    int node = 0;
    if (name.starts_with("node") && std::from_chars(&name[4], name.data() + name.size(), node).ec == std::errc()) {
      return node;
    }
  }
  return 0;
}

Cpu read_cpu(const fs::path& root, int id) {
  const fs::path folder = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(id));
  return {.id = id,
          .core = static_cast<int>(first_number(folder / "topology/thread_siblings_list", id)),
          .socket = static_cast<int>(first_number(folder / "topology/physical_package_id", 0)),
          .node = numa_node(folder)};
}

bool lists_cpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

/// The process's cgroup in the unified hierarchy, or else in the version 1 hierarchy that controls CPU time.
std::optional<fs::path> own_cgroup(const fs::path& root, bool unified) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path)) {
    if (unified ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return std::nullopt;
}

double quota_of(const fs::path& cgroup, bool unified) {
  int64_t time = 0;
  int64_t period = 0;
  if (unified) {
    std::ifstream(cgroup / "cpu.max") >> time >> period;  // "max" leaves both 0
  } else {
    time = first_number(cgroup / "cpu.cfs_quota_us", 0);
    period = first_number(cgroup / "cpu.cfs_period_us", 0);
  }
  return time > 0 && period > 0 ? static_cast<double>(time) / static_cast<double>(period) : kNoQuota;
}

/// The tightest quota that one line of mountinfo leads to. A line is
/// `id parent device top mount-point options [tags...] - type source controllers`.
double quota_under_mount(const fs::path& root, const std::string& line) {
  std::istringstream stream(line);
  const std::vector<std::string> fields(std::istream_iterator<std::string>(stream), {});
  const auto dash = std::ranges::find(fields, "-");
  if (dash - fields.begin() < 6 || fields.end() - dash < 4) return kNoQuota;
  const bool unified = dash[1] == "cgroup2";
  if (!unified && (dash[1] != "cgroup" || !lists_cpu(dash[3]))) return kNoQuota;
  const std::optional<fs::path> cgroup = own_cgroup(root, unified);
  if (!cgroup) return kNoQuota;

  // A container's mount shows only the part of the hierarchy below `top`.
  const fs::path below_top = cgroup->lexically_relative(fields[3]);
  if (below_top.empty() || *below_top.begin() == "..") return kNoQuota;
  fs::path folder = root / fs::path(fields[4]).relative_path();
  double quota = quota_of(folder, unified);
  for (const fs::path& name : below_top) {
    folder /= name;
    quota = std::min(quota, quota_of(folder, unified));
  }
  return quota;
}

}  // namespace

CpuLimits read_cpu_limits(const fs::path& root, std::span<const int> mask) {
  CpuLimits limits;
  for (const int id : mask) limits.cpus.push_back(read_cpu(root, id));

  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const double quota = quota_under_mount(root, line);
    if (quota < limits.quota.value_or(kNoQuota)) limits.quota = quota;
  }
  return limits;
}

}  // namespace tutti
