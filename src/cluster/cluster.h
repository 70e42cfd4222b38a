// A pool as the planner sees it: how much each device holds, and how fast it and its links are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "config/config.h"
#include "ir/graph.h"

namespace tutti {

/// Rates are for one device while all the others work too. The defaults are those of a typical core.
struct Speeds {
  /// Of a matmul's rate, what convolutions and attention are taken to reach where they have not been measured.
  static constexpr double kShareOfMatmuls = 0.5;

  /// Of a GPU's float32 rate, what elementwise ops reach once they are fused. Each takes several instructions.
  static constexpr double kShareOfPasses = 1.0 / 16;

  /// In floating-point operations a second, for float32 under PyTorch's default flags: TF32 only in convolutions.
  double matmul = 6e10;
  double convolution = 6e10;
  double attention = 3e10;
  double pass = 8e9;
  /// In bytes a second, for tensors that fit the caches and for those that don't.
  double cache = 4e10;
  double memory = 1.5e10;
  /// The least that a kernel takes.
  double op_seconds = 3e-6;
  /// The rates of matmuls in other dtypes. At 0, all work in that dtype is taken to run as it does in float32.
  double float16 = 0;
  double bfloat16 = 0;
  double float64 = 0;

  /// In floating-point operations a second, of compute-bound work.
  double rate(Work work, DType dtype) const;

  /// The time of a node that reads and writes `bytes` in all.
  double seconds(Work work, double flops, double bytes, DType dtype = DType::kFloat) const;

  /// Equal devices measure a little apart, and should get equal shares all the same.
  bool is_like(const Speeds& other) const;

  bool operator==(const Speeds&) const = default;
};

/// The dtype in which a node does its compute-bound work, if it has any.
DType dtype_of_work(const Graph& graph, const Node& node);

struct LinkSpeed {
  double bytes_per_second = 1e10;
  /// From the end of one device's op to the start of another's that waits for it.
  double latency = 1e-5;
  /// Between machines, what a message and each of its bytes take of a core's time, at either end.
  double core_seconds = 0;
  double core_seconds_per_byte = 0;
  /// Between machines: it leaves the hosts out, and is as fast while all their other accelerators use theirs too. Any
  /// other link there is one that a machine's devices share.
  bool is_direct = false;

  double seconds(double bytes) const { return latency + bytes / bytes_per_second; }
};

struct Cluster {
  struct Device {
    /// Of an accelerator's cap, at most this fraction is kept from plans, for the small temporaries that they don't
    /// count.
    static constexpr int64_t kSpareFraction = 64;

    std::string name;
    int64_t memory = int64_t{1} << 50;
    Speeds speeds{};
    /// Its kernels are queued on a stream.
    bool accelerator = false;
    /// The machine that it is in. Ranks start at 0, which has the host, and ascend along the list of devices.
    int rank = 0;
    Kernels kernels = Kernels::kAuto;

    bool is_like(const Device& other) const { return speeds == other.speeds && kernels == other.kernels; }
    bool has_own_cpu_kernels() const { return !accelerator && kernels != Kernels::kStock; }
    bool generates_kernels() const { return accelerator && kernels != Kernels::kStock; }
  };

  std::vector<Device> devices;
  /// The devices and the host have one memory, so a transfer is a pointer.
  bool shared_memory = true;
  /// For each source, the host first, its link to each device.
  std::vector<LinkSpeed> links;
  /// How much of the host's memory may be taken by what is offloaded.
  int64_t host_memory = 0;

  /// Equal devices with equal links.
  static Cluster uniform(int count, const Device& device, const LinkSpeed& link);
  static Cluster of_cpus(int count) { return uniform(count, {.name = "cpu"}, {}); }

  int size() const { return static_cast<int>(devices.size()); }
  int ranks() const { return devices.back().rank + 1; }
  int rank_of(int device) const { return device == kHost ? 0 : devices[device].rank; }
  /// Whether a collective is one node on each device, which pulls from its peers. So it is among accelerators.
  /// Elsewhere it is expanded into transfers between pairs.
  bool has_collectives() const;
  bool is_one_machine_of_accelerators() const { return ranks() == 1 && has_collectives(); }

  bool can_offload() const { return host_memory > 0 && is_one_machine_of_accelerators(); }
  /// Whether small ops run on every device, rather than on one that passes the result on. Only equal devices give equal
  /// bits.
  bool replicates_small_ops() const;
  /// Whether the link is one between two machines.
  bool crosses(int from, int to) const { return rank_of(from) != rank_of(to); }
  /// The lowest and the highest, of at least one device.
  std::pair<int, int> ranks_of(const std::vector<int>& some) const {
    const auto [first, last] = std::ranges::minmax(some);
    return {rank_of(first), rank_of(last)};
  }
  /// How many devices are in the machine that has this one.
  int devices_beside(int device) const;
  /// The link as a collective sees it, in which `sharers` devices of each machine divide the traffic between them.
  LinkSpeed shared_link(int from, int to, int sharers) const;
  LinkSpeed& link(int from, int to) { return links[(from - kHost) * devices.size() + to]; }
  const LinkSpeed& link(int from, int to) const { return links[(from - kHost) * devices.size() + to]; }
};

}  // namespace tutti
