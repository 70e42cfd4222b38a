// One pool out of the devices of several machines.
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <map>

#include "devices/cache_folder.h"
#include "devices/speed_cache.h"
#include "distributed/transport/direct_links.h"
#include "distributed/transport/workers.h"
#include "distributed/wire/codec.h"
#include "distributed/wire/validate.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// A probe grows until it takes this long, or has this size.
constexpr double kNetworkProbeSeconds = 0.02;
constexpr int64_t kLargestProbe = int64_t{16} << 20;
/// A link's stored figure stands as long as a fresh one is within this factor of it.
constexpr double kSteady = 2;
/// The direct links have this fraction of the timeout to connect and pass their check, and no less than this.
constexpr double kConnectingFraction = 1.0 / 3;
constexpr double kLeastConnectingSeconds = 5;

/// Another machine's device. Nothing runs on it here.
class RemoteDevice final : public Device {
 public:
  RemoteDevice(const Cluster::Device& described, int index, std::shared_ptr<Workers> workers)
      : name_(described.name), rank_(described.rank), index_(index), workers_(std::move(workers)) {}

  std::string name() const override { return name_; }
  std::optional<c10::Stream> stream() const override { return std::nullopt; }
  void serve(c10::function_ref<void()> work) override { visit(work); }
  void visit(c10::function_ref<void()> /*work*/) override { TORCH_INTERNAL_ASSERT(false, name_, " is not here"); }
  c10::Allocator* pinned_allocator() const override { return c10::GetCPUAllocator(); }
  int64_t peak_bytes() const override { return workers_ ? workers_->peak_bytes(index_) : 0; }

  void reset_peak() override {
    if (workers_) workers_->reset_peak(rank_, index_);
  }

 private:
  std::string name_;
  int rank_;
  int index_;
  std::shared_ptr<Workers> workers_;
};

struct Timing {
  double seconds = INFINITY;
  double core_seconds = INFINITY;
};

/// The leader names a size, and as many bytes go there and back. Size 0 ends it.
Timing bounce(ProcessGroup& process_group, int peer, const at::Tensor& buffer, int64_t bytes, int times) {
  const at::Tensor size = at::zeros({1}, at::kLong).fill_(bytes);
  const at::Tensor payload = buffer.narrow(0, 0, bytes);
  Timing best;
  for (int trial = 0; trial < times; ++trial) {
    process_group.wait(process_group.send(size, peer, tags::kProbe));
    if (bytes == 0) break;
    const auto start = std::chrono::steady_clock::now();
    const std::clock_t core_start = std::clock();
    process_group.wait(process_group.send(payload, peer, tags::kProbe));
    process_group.wait(process_group.receive(payload, peer, tags::kProbe));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = {std::min(best.seconds, taken.count() / 2),
            std::min(best.core_seconds, static_cast<double>(std::clock() - core_start) / CLOCKS_PER_SEC / 2)};
  }
  return best;
}

/// A network changes, so it is measured at every start. But the same script should get the same plan, so the first
/// stored figure that is near enough takes the fresh one's place.
double steadied(const std::string& key, double fresh) {
  constexpr int kMostStored = 16;
  for (int generation = 0; generation < kMostStored; ++generation) {
    const auto measure = [&] { return std::vector{fresh}; };
    const double stored = cached_figures(cache_folder(), key + ", " + std::to_string(generation), 1, measure).front();
    if (stored < kSteady * fresh && fresh < kSteady * stored) return stored;
  }
  return fresh;
}

LinkSpeed slower(const LinkSpeed& a, const LinkSpeed& b) { return a.bytes_per_second < b.bytes_per_second ? a : b; }

}  // namespace

LinkSpeed measure_link(ProcessGroup& process_group, int peer, bool leads) {
  const at::Tensor buffer = at::zeros({kLargestProbe}, at::kByte);
  if (!leads) {
    const at::Tensor size = at::zeros({1}, at::kLong);
    for (process_group.wait(process_group.receive(size, peer, tags::kProbe)); size.item<int64_t>() != 0;
         process_group.wait(process_group.receive(size, peer, tags::kProbe))) {
      const at::Tensor payload = buffer.narrow(0, 0, size.item<int64_t>());
      process_group.wait(process_group.receive(payload, peer, tags::kProbe));
      process_group.wait(process_group.send(payload, peer, tags::kProbe));
    }
    return {};
  }
  constexpr double kTick = 1e-6;
  const Timing small = bounce(process_group, peer, buffer, 64, 20);
  int64_t bytes = kLargestProbe / 64;
  Timing large = bounce(process_group, peer, buffer, bytes, 3);
  while (large.seconds < kNetworkProbeSeconds && bytes < kLargestProbe)
    large = bounce(process_group, peer, buffer, bytes *= 4, 3);
  bounce(process_group, peer, buffer, 0, 1);
  const auto size = static_cast<double>(bytes);
  return {size / std::max(large.seconds - small.seconds, large.seconds / 2), small.seconds,
          std::max(small.core_seconds, kTick), std::max(large.core_seconds, kTick) / size};
}

LinkSpeed Workers::measure(int from, int to) {
  process_group_->wait(post(to, wire::Measure{from, false}));
  if (from != 0) process_group_->wait(post(from, wire::Measure{to, true}));
  LinkSpeed speed = from == 0 ? measure_link(*process_group_, to, true)
                              : wire::decode<LinkSpeed>(process_group_->take(from, tags::kReply));
  int index = 0;
  for (double* figure : {&speed.bytes_per_second, &speed.latency, &speed.core_seconds, &speed.core_seconds_per_byte})
    *figure = steadied(
        c10::str("figure ", index++, " of ", process_group_->name(from), " to ", process_group_->name(to)), *figure);
  return speed;
}

/// Returns whether the pool has direct links.
bool Workers::connect(const std::shared_ptr<Hardware>& own, const std::vector<bool>& able, Cluster& whole) {
  wire::Connect command{.seed = *static_cast<const uint64_t*>(random_words(1).const_data_ptr()),
                        .memory = INT64_MAX,
                        .seconds = std::max(kLeastConnectingSeconds, kConnectingFraction * process_group_->timeout())};
  for (int device = 0; device < whole.size(); ++device) {
    if (!able[device]) continue;
    command.members.push_back({device, whole.rank_of(device)});
    command.memory = std::min(command.memory, whole.devices[device].memory);
  }
  if (command.members.empty() || command.members.front().rank == command.members.back().rank) return false;
  // A collective goes one way for all its devices.
  if (whole.has_collectives() && std::ssize(command.members) < whole.size()) return false;
  for (int rank = 1; rank < process_group_->size(); ++rank) process_group_->wait(post(rank, command));
  wire::Probe worst;
  for (int rank = 0; rank < process_group_->size(); ++rank) {
    wire::Probe found = rank == 0 ? process_group_->try_links(own, command)
                                  : wire::decode<wire::Probe>(process_group_->take(rank, tags::kReply));
    if (!found.fault.empty()) found.fault = label_of(rank) + "/" + found.fault;
    worst.add(found);
    const auto devices = std::ranges::equal_range(whole.devices, rank, {}, &Cluster::Device::rank);
    if (found.memory.size() != devices.size()) wire::refuse("a machine's description is incomplete");
    for (size_t i = 0; i < devices.size(); ++i)
      devices.begin()[static_cast<std::ptrdiff_t>(i)].memory = found.memory[i];
  }
  if (!worst.fault.empty()) {
    own->warn("a direct link between machines failed its check at " + worst.fault +
              (worst.fault.ends_with('.') ? "" : ".") +
              " All their copies go through the hosts, which is slower. NCCL_DEBUG=INFO may say why.");
    return false;
  }
  const std::optional<AssumedFigures>& assumed = own->assumed();
  const std::string key =
      c10::str(" of the direct links of ", process_group_->name(0), " with ", command.members.size());
  LinkSpeed speed = assumed && assumed->network ? *assumed->network
                    : assumed && assumed->card  ? *assumed->card
                                                : LinkSpeed{steadied("speed" + key, 1 / worst.seconds_per_byte),
                                                            steadied("latency" + key, worst.latency)};
  speed.is_direct = true;
  for (const auto [from, here] : command.members) {
    for (const auto [to, there] : command.members) {
      if (here != there) whole.link(from, to) = speed;
    }
  }
  return true;
}

std::shared_ptr<Hardware> Workers::open(const std::shared_ptr<Hardware>& own, const Config& config,
                                        const std::string& dataset, const std::function<void(std::string)>& doing) {
  const std::scoped_lock lock(asking_);
  std::vector<Cluster> machines{own->cluster()};
  std::vector<bool> able = DirectLinks::candidates(*own, process_group_->device_transports);
  for (int rank = 1; rank < process_group_->size(); ++rank) {
    doing("waiting for " + process_group_->name(rank) + " to open its devices");
    process_group_->wait(post(rank, wire::Describe{config.given_devices, config.given_memory}));
    const auto [machine, direct, warnings, its_dataset] =
        wire::decode<wire::Description>(process_group_->take(rank, tags::kReply));
    if (!dataset.empty() && its_dataset != dataset) {
      throw Error(process_group_->name(rank) + " has " + (its_dataset.empty() ? "no dataset" : its_dataset) + ", but " +
                  label_of(0) + " has " + dataset + ". Give every machine the same --data.");
    }
    wire::validate(machines.emplace_back(machine));
    for (const std::string& warning : warnings) own->warn("on " + process_group_->name(rank) + ", " + warning);
    if (direct.size() != machine.devices.size()) wire::refuse("a machine's description is incomplete");
    able.insert(able.end(), direct.begin(), direct.end());
  }

  // Each machine is timed with rank 0 and with the one before it, so that the start grows no faster than the pool.
  // Any other link is taken to be as slow as the slowest of the links between neighbours that it spans.
  std::map<std::pair<int, int>, LinkSpeed> between;
  const std::optional<LinkSpeed> assumed = own->assumed() ? own->assumed()->network : std::nullopt;
  const auto timed = [&](int from, int to) { return assumed ? *assumed : measure(from, to); };
  for (int to = 1; to < process_group_->size(); ++to) {
    for (int from = to - 1; from >= 0; --from) {
      doing("measuring the link from " + process_group_->name(from) + " to " + process_group_->name(to));
      between[{from, to}] =
          from == 0 || from == to - 1 ? timed(from, to) : slower(between[{from, from + 1}], between[{from + 1, to}]);
    }
  }

  Cluster whole{.devices = {}, .shared_memory = false, .links = {}};
  std::vector<int> first;
  for (int rank = 0; rank < std::ssize(machines); ++rank) {
    first.push_back(whole.size());
    for (Cluster::Device device : machines[rank].devices) {
      device.name = label_of(rank) + "/" + device.name;
      device.rank = rank;
      const auto is_like = [&](const Cluster::Device& other) {
        return other.accelerator == device.accelerator && device.speeds.is_like(other.speeds);
      };
      if (const auto like = std::ranges::find_if(whole.devices, is_like); like != whole.devices.end())
        device.speeds = like->speeds;
      whole.devices.push_back(std::move(device));
    }
  }
  for (int from = kHost; from < whole.size(); ++from) {
    for (int to = 0; to < whole.size(); ++to) {
      const int here = whole.rank_of(from);
      const int there = whole.rank_of(to);
      whole.links.push_back(here != there
                                ? between[std::minmax(here, there)]
                                : machines[here].link(from == kHost ? kHost : from - first[here], to - first[here]));
    }
  }
  wire::validate(whole);
  doing("checking the direct links between the machines");
  const bool is_direct = connect(own, able, whole);
  process_group_->use_links(is_direct);
  const wire::Open command{whole, is_direct};
  for (int rank = 1; rank < process_group_->size(); ++rank) process_group_->wait(post(rank, command));
  return std::make_shared<Hardware>(*own, std::move(whole), process_group_, shared_from_this());
}

Hardware::Hardware(const Hardware& own, Cluster whole, std::shared_ptr<ProcessGroup> process_group,
                   std::shared_ptr<Workers> workers)
    : process_group_(std::move(process_group)),
      workers_(std::move(workers)),
      tunes_(own.tunes_),
      rank_(process_group_->rank()),
      first_(static_cast<int>(std::ranges::find(whole.devices, rank_, &Cluster::Device::rank) - whole.devices.begin())),
      specs_(own.specs_),
      platforms_(own.platforms_),
      reading_streams_(own.reading_streams_),
      cluster_(std::move(whole)),
      warnings_(own.warnings_) {
  if (cluster_.ranks() != process_group_->size() ||
      std::ranges::count(cluster_.devices, rank_, &Cluster::Device::rank) != own.size()) {
    wire::refuse("a pool does not match its machines");
  }
  for (int index = 0; index < cluster_.size(); ++index) {
    devices_.push_back(is_local(index) ? own.devices_[index - first_]
                                       : std::make_shared<RemoteDevice>(cluster_.devices[index], index, workers_));
  }
  for (int from = kHost; from < own.size(); ++from) {
    for (const auto& to : own.devices_) links_.emplace_back(from == kHost ? nullptr : own.devices_[from], to);
  }
  for (const LinkReport& report : own.reports_) {
    reports_.push_back({report.from + first_, report.to + first_, report.verdict});
    if (report.verdict != Verdict::kGood) link(report.from + first_, report.to + first_).avoid_direct_copies();
  }
}

}  // namespace tutti
