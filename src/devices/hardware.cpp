#include "devices/hardware.h"

#include <c10/core/InferenceMode.h>
#include <torch/version.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>

#include "devices/cache_folder.h"
#include "devices/cgroups.h"
#include "devices/gpu_speeds.h"
#include "devices/speed_cache.h"
#include "devices/speeds.h"
#include "kernels/elementwise.h"

namespace tutti {
namespace {

Platform* platform_of(DeviceKind kind) {
  if (kind == DeviceKind::kCpu) return nullptr;
  return kind == DeviceKind::kCuda ? &cuda_platform() : &sim_platform();
}

/// What makes stored speeds stale, besides the devices themselves.
std::string describe_host() {
  std::ifstream file("/proc/cpuinfo");
  std::string line;
  while (std::getline(file, line) && !line.starts_with("model name")) continue;
  return "speeds 4, PyTorch " TORCH_VERSION ", instruction set " +
         std::to_string(static_cast<int>(kernels::best_isa())) + ", " + line;
}

Speeds cached_speeds(const std::string& key, std::span<double Speeds::* const> fields,
                     const std::function<Speeds()>& measure, const std::function<bool()>& is_busy) {
  const auto as_figures = [&] {
    const Speeds measured = measure();
    std::vector<double> figures;
    for (const auto field : fields) figures.push_back(measured.*field);
    return figures;
  };
  const std::vector<double> figures =
      cached_figures(cache_folder(), describe_host() + ", " + key, fields.size(), as_figures, is_busy);
  Speeds speeds;
  for (size_t f = 0; f < fields.size(); ++f) speeds.*fields[f] = figures[f];
  return speeds;
}

/// Of devices that have one identity and compute on the host.
Speeds speeds_on_host(const std::string& identity, std::span<const std::shared_ptr<Device>> equals) {
  const auto mean = [&] {
    const std::vector<Speeds> all = measure_devices(equals);
    Speeds means;
    for (const auto field : kSpeedFields) {
      means.*field = 0;
      for (const Speeds& speeds : all) means.*field += speeds.*field / static_cast<double>(all.size());
    }
    return means;
  };
  return cached_speeds(std::to_string(equals.size()) + " x " + identity, kSpeedFields, mean, cores_are_busy);
}

/// The same for every GPU of its model. `in_pool` keeps it so if the machine's load changes while a pool starts.
Speeds speeds_of_gpu(Device& gpu, int64_t budget, std::map<std::string, Speeds>& in_pool) {
  const int64_t scratch = scratch_within(budget);
  // Where no probe fits, no step does whose speed would matter.
  if (scratch == 0) return figures_of(Assumed::kT4).speeds;
  // With this variable, NVIDIA's libraries overrule every flag.
  const char* const tf32 = std::getenv("NVIDIA_TF32_OVERRIDE");
  const std::string key = gpu_model(gpu.place().index()) + ", in " + bytes_text(scratch) +
                          (tf32 != nullptr && tf32 == std::string_view("0") ? ", without TF32" : "");
  if (in_pool.contains(key)) return in_pool.at(key);
  return in_pool[key] = cached_speeds(
             key, kGpuSpeedFields, [&] { return measure_gpu(gpu, scratch); },
             [&] { return cores_are_busy() || gpu_is_busy(gpu); });
}

}  // namespace

Hardware::Hardware(const Config& config, const std::function<void(std::string)>& doing)
    : uses_graphs_(config.graphs), tunes_(config.tunes) {
  const c10::InferenceMode plain;
  doing("opening the devices");
  open_devices(config);
  const std::vector<int64_t> caps = config.caps(devices_.size());
  // A cap for each device means nothing unless each has memory of its own.
  cluster_.shared_memory = config.memory.empty() && std::ranges::count(platforms_, nullptr) == size();
  for (int from = kHost; from < size() && !cluster_.shared_memory; ++from) {
    for (const auto& to : devices_) links_.emplace_back(from == kHost ? nullptr : devices_[from], to);
  }
  static std::atomic<bool> gpus_were_used = false;
  may_free_probes_ = std::ranges::count(platforms_, &cuda_platform()) > 0 && !gpus_were_used.exchange(true);
  check_links(config, doing);
  cluster_.links.resize((devices_.size() + 1) * devices_.size());
  if (config.assumed) {
    assume(figures_of(*config.assumed));
  } else {
    measure_speeds(caps, doing);
    measure_links(doing);
  }
  set_budgets(caps);
  // The rest is for the script, its data loaders and the system.
  constexpr int64_t kSpareHostFraction = 8;
  if (cluster_.has_collectives()) {
    const int64_t free = free_host_memory("/");
    cluster_.host_memory = config.host_memory.value_or(free - free / kSpareHostFraction);
  }
}

std::vector<int> Hardware::indices_of(const Platform& platform) const {
  std::set<int> indices;
  for (size_t i = 0; i < specs_.size(); ++i) {
    if (platforms_[i] == &platform) indices.insert(specs_[i].index);
  }
  return {indices.begin(), indices.end()};
}

void Hardware::open_devices(const Config& config) {
  specs_ = config.devices;
  for (int index = 0; config.devices.empty() && index < std::min(visible_gpus(), kMaxDevices); ++index) {
    specs_.push_back({DeviceKind::kCuda, index});
  }
  std::vector<CoreGroup> groups = core_groups(static_cast<int>(specs_.size()));
  specs_.resize(groups.size());
  for (const DeviceSpec& spec : specs_) platforms_.push_back(platform_of(spec.kind));
  for (Platform* platform : std::set(platforms_.begin(), platforms_.end())) {
    if (platform != nullptr) platform->open(indices_of(*platform), config);
  }
  int cpus = 0;
  for (size_t i = 0; i < specs_.size(); ++i) {
    Platform* platform = platforms_[i];
    const bool on_host = platform == nullptr || platform->computes_on_host();
    identities_.push_back((platform != nullptr ? platform->identity(specs_[i].index) : "cpu") +
                          (on_host ? " of " + std::to_string(groups[i].threads) + " threads" : ""));
    // A GPU's worker mostly waits, so the scheduler may move it out of the way of data loaders.
    if (!on_host) groups[i].cpus.clear();
    devices_.push_back(platform != nullptr ? make_accelerator(*platform, specs_[i].index, groups[i])
                                           : make_cpu_device(cpus++, groups[i]));
    // A device that failed under an earlier pool says so here, and not in the first step. And a CPU device
    // replaces the process's allocator now, not on its worker while the caller goes on allocating.
    devices_.back()->visit([&] { devices_.back()->record_event(); });
    reading_streams_.push_back(new_stream(*devices_.back()));
    cluster_.devices.push_back(
        {.name = devices_.back()->name(), .accelerator = platform != nullptr, .kernels = config.kernels});
    if (cluster_.devices.back().generates_kernels() && devices_.back()->compiler() == nullptr) {
      cluster_.devices.back().kernels = Kernels::kStock;
      warn("NVRTC is missing or cannot compile for " + devices_.back()->name() +
           ", so nothing is fused there, which is slower. TUTTI_KERNELS=stock asks for that without this warning.");
    }
  }
}

void Hardware::check_links(const Config& config, const std::function<void(std::string)>& doing) {
  std::map<const Platform*, Topology> topologies;
  std::map<std::tuple<const Platform*, int, int>, Verdict> verdicts;
  std::vector<std::string> untried;
  LinkProber prober(config.timeout_seconds);
  for (int from = 0; from < size() && !cluster_.shared_memory; ++from) {
    for (int to = 0; to < size(); ++to) {
      if (!link(from, to).can_be_direct()) continue;
      Platform& platform = *platforms_[from];
      if (!topologies.contains(&platform)) topologies[&platform] = platform.topology(indices_of(platform));
      const Topology& topology = topologies[&platform];
      const auto [known, is_new] =
          verdicts.try_emplace({&platform, specs_[from].index, specs_[to].index}, Verdict::kUnwanted);
      Verdict& verdict = known->second;
      if (is_new && config.direct_links) {
        const std::string name = name_of_link(from, to);
        doing("checking the link from " + name + ". If that is what hangs, set TUTTI_LINKS=host");
        const bool safe = topology.may_probe(specs_[from].index, specs_[to].index);
        verdict = safe ? prober.probe(platform, *devices_[from], *devices_[to]) : Verdict::kUntried;
        if (verdict == Verdict::kStalled) may_free_probes_ = false;
        free_probes();
        if (!safe)
          untried.push_back(name);
        else if (verdict != Verdict::kGood)
          warnings_.push_back(link_warning(verdict, {&name, 1}, topology.iommu));
      }
      if (verdict != Verdict::kGood) link(from, to).avoid_direct_copies();
      reports_.push_back({from, to, verdict});
    }
  }
  if (!untried.empty()) warnings_.push_back(link_warning(Verdict::kUntried, untried, Iommu::kTranslating));
}

void Hardware::free_probes() const {
  if (may_free_probes_) release_cached_gpu_memory();
}

void Hardware::assume(const AssumedFigures& figures) {
  assumed_ = figures;
  for (int to = 0; to < size(); ++to) {
    if (platforms_[to] == nullptr) continue;
    cluster_.devices[to].speeds = figures.speeds;
    for (int from = kHost; from < size(); ++from) {
      if (from == to) continue;
      const bool is_peer = from != kHost && (link(from, to).is_direct() || specs_[from] == specs_[to]);
      cluster_.link(from, to) = is_peer ? figures.peer : figures.host;
    }
  }
}

void Hardware::measure_speeds(const std::vector<int64_t>& caps, const std::function<void(std::string)>& doing) {
  // Devices with one identity are equal. No more of them are measured than can work at once.
  const size_t cores = core_groups(1).front().threads;
  std::map<std::string, std::vector<std::shared_ptr<Device>>> kinds;
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (kinds[identities_[i]].size() < cores) kinds[identities_[i]].push_back(devices_[i]);
  }
  std::map<std::string, Speeds> of_gpus;
  for (size_t i = 0; i < devices_.size(); ++i) {
    doing("measuring the speed of " + devices_[i]->name());
    Speeds& speeds = cluster_.devices[i].speeds;
    const auto first = static_cast<size_t>(std::ranges::find(identities_, identities_[i]) - identities_.begin());
    if (first < i) {
      speeds = cluster_.devices[first].speeds;
    } else if (platforms_[i] == &cuda_platform()) {
      speeds = speeds_of_gpu(*devices_[i], platforms_[i]->budget(specs_[i].index, caps[i]), of_gpus);
      free_probes();
    } else {
      speeds = speeds_on_host(identities_[i], kinds[identities_[i]]);
    }
    for (size_t other = 0; other < i; ++other) {
      const Speeds& theirs = cluster_.devices[other].speeds;
      if (platforms_[other] == platforms_[i] && speeds.is_like(theirs)) speeds = theirs;
    }
  }
}

void Hardware::measure_links(const std::function<void(std::string)>& doing) {
  const std::string host = describe_host();
  // A pool may have dozens of links, so the question is asked once.
  std::optional<bool> busy;
  const auto is_busy = [&] { return busy ? *busy : busy.emplace(cores_are_busy()); };
  std::map<std::string, LinkSpeed> known;
  for (int from = kHost; from < size() && !cluster_.shared_memory; ++from) {
    for (int to = 0; to < size(); ++to) {
      if (from == to) continue;
      const std::string key = host + ", " + (from == kHost ? "the host" : identities_[from]) + " to " +
                              identities_[to] + (link(from, to).is_direct() ? ", direct" : "");
      if (!known.contains(key)) {
        const auto measure = [&] {
          doing("measuring the link from " + name_of_link(from, to));
          const LinkSpeed speed = measure_link(link(from, to), from == kHost ? nullptr : devices_[from].get());
          free_probes();
          return std::vector{speed.bytes_per_second, speed.latency};
        };
        const std::vector<double> figures = cached_figures(cache_folder(), key, 2, measure, is_busy);
        known[key] = {figures[0], std::max(figures[1], LinkSpeed().latency)};
      }
      cluster_.link(from, to) = known[key];
    }
  }
}

void Hardware::set_budgets(const std::vector<int64_t>& caps) {
  for (size_t i = 0; i < specs_.size(); ++i) {
    int64_t sharers = 0;
    int64_t total = 0;
    for (size_t other = 0; other < specs_.size(); ++other) {
      if (specs_[other] != specs_[i]) continue;
      ++sharers;
      total += caps[other];
    }
    int64_t& memory = cluster_.devices[i].memory;
    if (platforms_[i] == nullptr) {
      memory = caps[i] > 0 ? caps[i] : host_memory() / sharers;
      continue;
    }
    const auto budget = static_cast<double>(platforms_[i]->budget(specs_[i].index, total));
    memory = static_cast<int64_t>(total > 0 ? budget * static_cast<double>(caps[i]) / static_cast<double>(total)
                                            : budget / static_cast<double>(sharers));
  }
}

Ints Hardware::budgets_now() const {
  Ints budgets;
  for (size_t i = 0; i < specs_.size(); ++i) {
    int64_t& budget = budgets.emplace_back(cluster_.devices[i].memory);
    if (platforms_[i] != nullptr && !platforms_[i]->computes_on_host())
      budget = std::min(budget, platforms_[i]->budget(specs_[i].index, 0) / std::ranges::count(specs_, specs_[i]));
  }
  return budgets;
}

std::string Hardware::name_of_link(int from, int to) const {
  return (from == kHost ? "the host" : name(from)) + " to " + name(to);
}

void Hardware::graph_finished() const {
  for (auto platform = platforms_.begin(); platform != platforms_.end(); ++platform) {
    if (*platform != nullptr && std::find(platforms_.begin(), platform, *platform) == platform)
      (*platform)->graph_finished();
  }
}

}  // namespace tutti
