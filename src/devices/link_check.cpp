#include "devices/link_check.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "devices/link.h"

namespace tutti {
namespace {

/// In words. Drivers take different paths for small and for large copies.
constexpr std::array<int64_t, 2> kProbeSizes{32, int64_t{1} << 19};
constexpr double kProbeSeconds = 0.4;

/// Fresh each time, so that what an earlier probe left in memory cannot pass for this one's.
at::Tensor random_words(int64_t count) {
  const at::Tensor words = at::empty({count}, at::kLong);
  std::mt19937_64 engine(std::random_device{}());
  std::generate_n(static_cast<uint64_t*>(words.mutable_data_ptr()), count, std::ref(engine));
  return words;
}

Verdict probe_with(const at::Tensor& data, const Link& link, Device& from, Device& to, double seconds) {
  at::Tensor source;
  from.visit([&] { source = put(from, data); });
  const Fence ready = from.mark();
  ready.wait();
  Arrival arrival;
  to.visit([&] { arrival = link.carry(source, ready); });
  if (!arrival.done.wait(seconds)) {
    // The copy may yet go on, so its memory must never be used again.
    source.unsafeReleaseTensorImpl();
    arrival.tensor.unsafeReleaseTensorImpl();
    return Verdict::kStalled;
  }
  const Arrival back = download(to, arrival.tensor, *to.stream());
  back.done.wait();
  if (std::memcmp(back.tensor.const_data_ptr(), data.const_data_ptr(), data.nbytes()) == 0) return Verdict::kGood;
  const std::span words(back.tensor.const_data_ptr<int64_t>(), data.numel());
  return std::ranges::count(words, 0) == data.numel() ? Verdict::kZeros : Verdict::kDamaged;
}

}  // namespace

std::string_view describe(Verdict verdict) {
  return std::array{"works",          "delivers zeros", "delivers incomplete or wrong data",
                    "never finishes", "fails",          "was not tried, since it can hang this machine",
                    "is turned off"}[static_cast<size_t>(verdict)];
}

Verdict probe(const std::shared_ptr<Device>& from, const std::shared_ptr<Device>& to, double timeout) {
  const Link link(from, to, true);
  try {
    for (const int64_t size : kProbeSizes) {
      const Verdict verdict = probe_with(random_words(size), link, *from, *to, std::min(kProbeSeconds, timeout / 2));
      if (verdict != Verdict::kGood) return verdict;
    }
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return Verdict::kRefused;
  }
  return Verdict::kGood;
}

std::string link_remedy() {
  return "The likely cause is the IOMMU or PCIe ACS, or cards that only claim peer access. To fix it, boot with "
         "iommu=pt "
         "or turn off the IOMMU (VT-d, AMD-Vi) and ACS in the BIOS, and update the driver.";
}

std::string link_warning(Verdict verdict, std::span<const std::string> names, Iommu iommu) {
  std::string message = "a direct copy from";
  for (size_t i = 0; i < names.size(); ++i) message += (i == 0 ? " " : ", or from ") + names[i];
  return message + " " + std::string(describe(verdict)) +
         ". Such copies now go through the host, which is correct but slower. " + link_remedy() +
         " The IOMMU here is " + std::string(name_of(iommu)) + ".";
}

}  // namespace tutti
