#include "devices/link_check.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "devices/link.h"

namespace tutti {
namespace {

/// In words. Drivers take different paths for small and for large copies.
constexpr std::array<int64_t, 2> kProbeSizes{32, int64_t{1} << 19};
constexpr double kProbeSeconds = 0.4;

/// In slices, so that a thread which was kept from running does not take that for a stall.
bool ends_within(const Fence& fence, double seconds) {
  constexpr int kSlices = 8;
  for (int slice = 0; slice < kSlices; ++slice) {
    if (fence.wait(seconds / kSlices)) return true;
  }
  return false;
}

Verdict probe_with(const at::Tensor& data, const Link& link, Device& from, Device& to, double seconds) {
  at::Tensor source;
  from.visit([&] { source = put(from, data); });
  const Fence ready = from.mark();
  ready.wait();
  Arrival arrival;
  to.visit([&] { arrival = link.carry(source, ready); });
  if (!ends_within(arrival.done, seconds)) {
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

// NOLINTNEXTLINE(modernize-use-string-view): every caller appends it to a string
std::string link_remedy() {
  return "The likely cause is the IOMMU or PCIe ACS, or cards that only claim peer access. To fix it, boot with "
         "iommu=pt or turn off the IOMMU (VT-d, AMD-Vi) and ACS in the BIOS, and update the driver.";
}

std::string link_warning(Verdict verdict, std::span<const std::string> names, Iommu iommu) {
  std::string message = "a direct copy from";
  for (size_t i = 0; i < names.size(); ++i) message += (i == 0 ? " " : ", or from ") + names[i];
  return message + " " + std::string(describe(verdict)) +
         ". Such copies now go through the host, which is correct but slower. " + link_remedy() +
         " The IOMMU here is " + std::string(name_of(iommu)) + ".";
}

}  // namespace tutti
