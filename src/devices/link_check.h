// On some machines a direct copy between two GPUs gives zeros, arrives in part or hangs, while the driver says that it
// works. So a link is trusted only after fresh random data, small and large, has crossed it.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "devices/device.h"

namespace tutti {

enum class Verdict : uint8_t {
  kGood,
  kZeros,
  kDamaged,
  kStalled,
  /// The copy threw.
  kRefused,
  /// The IOMMU makes even a trial unsafe.
  kUntried,
  /// The user has asked for copies by way of the host.
  kUnwanted,
};

/// `delivers zeros`
std::string_view describe(Verdict verdict);

struct LinkReport {
  /// Positions in the pool.
  int from = 0;
  int to = 0;
  Verdict verdict = Verdict::kGood;
};

/// Tries direct copies, on streams that plans don't use: one for each device, until it stalls.
class LinkProber {
 public:
  explicit LinkProber(double timeout) : timeout_(timeout) {}

  /// Takes under a second, unless the driver's own calls hang.
  Verdict probe(Platform& platform, Device& from, Device& to);

 private:
  const c10::Stream& stream_of(const Device& device);

  double timeout_;
  std::map<const Device*, c10::Stream> streams_;
  std::set<std::pair<const Device*, const Device*>> connected_;
};

/// What to tell the user about links that have this verdict: `names` are such as `cuda:1 to cuda:0`.
std::string link_warning(Verdict verdict, std::span<const std::string> names, Iommu iommu);

/// The usual causes of a bad link, and what to do about them.
std::string link_remedy();

}  // namespace tutti
