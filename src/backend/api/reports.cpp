// The public functions that write what the pool has done to a file, and what `tutti doctor` asks about the machine.
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <unordered_map>

#include "backend/api/hooks.h"
#include "backend/api/write_file.h"
#include "backend/device/context.h"
#include "devices/platform.h"
#include "distributed/transport/process_group.h"
#include "observe/report/markup.h"
#include "observe/report/report.h"
#include "tutti/tutti.h"

namespace tutti {
namespace {

Observations observe(std::span<const NamedParameter> parameters) {
  const Context::Waiter waiter = Context::get().waiter();
  Pool& pool = *waiter.pool;
  // The user has waited for a stuck pool once already, and may want to see the step before.
  if (!pool.executor().is_stuck()) waiter.wait_until_at_most(0);
  Observations seen{pool.hardware().cluster(), pool.executor().stats(), journal().history(), pool.last_step(),
                    pool.hardware().warnings()};
  if (!seen.step) return seen;
  std::unordered_map<const void*, const std::string*> names;
  for (const auto& [name, tensor] : parameters) {
    if (tensor->is_privateuseone() && tensor->has_storage()) names.emplace(tensor->storage().data(), &name);
  }
  for (StepRecord::Parameter& parameter : seen.step->parameters) {
    if (const auto found = names.find(parameter.storage); found != names.end()) parameter.name = *found->second;
  }
  return seen;
}

}  // namespace

void write_file(const std::filesystem::path& path, const std::string& text, const std::string& what) {
  std::FILE* file = std::fopen(path.c_str(), "we");
  const bool written = file != nullptr && std::fwrite(text.data(), 1, text.size(), file) == text.size();
  if (file != nullptr && std::fclose(file) == 0 && written) return;
  const std::string cause = std::generic_category().message(errno);
  throw Error("the " + what + " cannot be written to " + json_text(path.string()) + ": " + cause +
              ". Name a file in a folder that exists and that you may write to.");
}

std::string report_html(std::span<const NamedParameter> names) { return report_page(observe(names)); }

void report(const std::filesystem::path& path, std::span<const NamedParameter> names) {
  write_file(path, report_html(names), "report");
}

void trace(const std::filesystem::path& path, std::span<const NamedParameter> names) {
  write_file(path, trace_json(observe(names)), "trace");
}

MachineFacts machine_facts() {
  const std::shared_ptr<Pool> pool = Context::get().pool();
  Hardware& hardware = pool->hardware();
  const Cluster& cluster = hardware.cluster();
  MachineFacts facts;
  std::vector<int> gpus;
  for (const Cluster::Device& device : cluster.devices) {
    std::string model;
    constexpr std::string_view kCuda = "cuda:";
    if (const size_t at = device.name.find(kCuda); at != std::string::npos && device.rank == 0)
      model = cuda_platform().identity(gpus.emplace_back(std::stoi(device.name.substr(at + kCuda.size()))));
    if (hardware.process_group() != nullptr)
      model += (model.empty() ? "in " : ", in ") + hardware.process_group()->name(device.rank);
    facts.devices.push_back({device.name, model, device.memory, device.speeds.matmul});
  }
  for (int from = kHost; from < cluster.size() && !cluster.shared_memory; ++from) {
    for (int to = 0; to < cluster.size(); ++to) {
      if (from == to) continue;
      std::string verdict;
      for (const LinkReport& link : hardware.reports()) {
        if (link.from == from && link.to == to) verdict = describe(link.verdict);
      }
      const bool is_direct = hardware.is_local(from) && hardware.is_local(to) && hardware.link(from, to).is_direct();
      facts.links.push_back({from == kHost ? "host" : cluster.devices[from].name, cluster.devices[to].name, verdict,
                             is_direct, cluster.link(from, to).bytes_per_second});
    }
  }
  facts.iommu = name_of((gpus.empty() ? read_topology("/", {}) : cuda_platform().topology(gpus)).iommu);
  return facts;
}

}  // namespace tutti
