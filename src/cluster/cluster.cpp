#include "cluster/cluster.h"

#include <algorithm>
#include <array>

namespace tutti {

double Speeds::rate(Work work, DType dtype) const {
  double matmuls = 0;
  if (dtype == DType::kHalf) matmuls = float16;
  if (dtype == DType::kBFloat16) matmuls = bfloat16;
  if (dtype == DType::kDouble) matmuls = float64;
  if (matmuls > 0) return work == Work::kMatmul ? matmuls : kShareOfMatmuls * matmuls;
  if (work == Work::kMatmul) return matmul;
  return work == Work::kConvolution ? convolution : attention;
}

double Speeds::seconds(Work work, double flops, double bytes, DType dtype) const {
  constexpr double kCachedBytes = 1 << 20;
  constexpr double kViewShare = 0.25;
  if (work == Work::kNone) return kViewShare * op_seconds;
  const double cached = std::min(bytes, kCachedBytes);
  const double moving = cached / cache + (bytes - cached) / memory;
  if (is_compute_bound(work)) return op_seconds + moving + flops / rate(work, dtype);
  return op_seconds + std::max(moving, flops / pass);
}

bool Speeds::is_like(const Speeds& other) const {
  constexpr double kAlike = 1.15;
  return std::ranges::all_of(std::array{DType::kFloat, DType::kHalf, DType::kBFloat16}, [&](DType dtype) {
    const double ratio = rate(Work::kMatmul, dtype) / other.rate(Work::kMatmul, dtype);
    return std::max(ratio, 1 / ratio) < kAlike;
  });
}

DType dtype_of_work(const Graph& graph, const Node& node) {
  return node.inputs.empty() ? DType::kFloat : graph.values[node.inputs.front()].dtype;
}

bool Cluster::has_collectives() const { return std::ranges::all_of(devices, &Device::accelerator); }

int Cluster::devices_beside(int device) const {
  return static_cast<int>(std::ranges::equal_range(devices, rank_of(device), {}, &Device::rank).size());
}

LinkSpeed Cluster::shared_link(int from, int to, int sharers) const {
  LinkSpeed speed = link(from, to);
  if (!speed.is_direct || sharers < 2 || devices_beside(to) < 2) return speed;
  const int neighbour = to > 0 && !crosses(to - 1, to) ? to - 1 : to + 1;
  speed.bytes_per_second = 1 / (1 / (sharers * speed.bytes_per_second) + 1 / link(neighbour, to).bytes_per_second);
  return speed;
}

bool Cluster::replicates_small_ops() const {
  return has_collectives() && std::ranges::all_of(devices, [&](const Device& one) { return one.is_like(devices[0]); });
}

Cluster Cluster::uniform(int count, const Device& device, const LinkSpeed& link) {
  Cluster cluster{std::vector(count, device), !device.accelerator, std::vector((count + 1) * count, link)};
  for (int i = 0; i < count; ++i) cluster.devices[i].name += ":" + std::to_string(i);
  return cluster;
}

}  // namespace tutti
