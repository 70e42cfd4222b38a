#include "plan/machine.h"

#include <algorithm>

namespace tutti {

double Speeds::seconds(Work work, double flops, double bytes) const {
  constexpr double kCachedBytes = 1 << 20;
  constexpr double kViewShare = 0.25;
  if (work == Work::kNone) return kViewShare * op_seconds;
  const double cached = std::min(bytes, kCachedBytes);
  const double moving = cached / cache + (bytes - cached) / memory;
  switch (work) {
    case Work::kProduct:
      return op_seconds + moving + flops / product;
    case Work::kConvolution:
      return op_seconds + moving + flops / convolution;
    case Work::kAttention:
      return op_seconds + moving + flops / attention;
    default:
      return op_seconds + std::max(moving, flops / pass);
  }
}

bool Speeds::is_like(const Speeds& other) const {
  constexpr double kAlike = 1.15;
  return std::max(product, other.product) < kAlike * std::min(product, other.product);
}

Machine Machine::uniform(int count, const Device& device, const LinkSpeed& link) {
  Machine machine{std::vector(count, device), !device.accelerator, std::vector((count + 1) * count, link)};
  for (int i = 0; i < count; ++i) machine.devices[i].name += ":" + std::to_string(i);
  return machine;
}

}  // namespace tutti
