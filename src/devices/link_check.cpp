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
bool ends_within(const Event& event, double seconds) {
  constexpr int kSlices = 8;
  for (int slice = 0; slice < kSlices; ++slice) {
    if (event.wait(seconds / kSlices)) return true;
  }
  return false;
}

Verdict probe_with(const at::Tensor& data, Device& from, Device& to, const c10::Stream& stream, double seconds) {
  at::Tensor source;
  from.visit([&] { source = put(from, data); });
  from.record_event().wait();
  Arrival arrival;
  to.visit([&] { arrival.tensor = empty_like_on(to, source); });
  to.record_event().block(stream);
  to.pull(arrival.tensor, 0, source, 0, static_cast<int64_t>(data.nbytes()), stream);
  if (!ends_within(Event::after(stream), seconds)) {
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

const c10::Stream& LinkProber::stream_of(const Device& device) {
  if (!streams_.contains(&device)) streams_.emplace(&device, new_stream(device, true).value());
  return streams_.at(&device);
}

Verdict LinkProber::probe(Platform& platform, Device& from, Device& to) {
  try {
    if (connected_.emplace(std::minmax<const Device*>({&from, &to})).second)
      platform.connect(stream_of(from), stream_of(to));
    for (const int64_t size : kProbeSizes) {
      const Verdict verdict =
          probe_with(random_words(size), from, to, stream_of(to), std::min(kProbeSeconds, timeout_ / 2));
      if (verdict == Verdict::kStalled)
        std::erase_if(streams_, [&](const auto& own) { return own.first == &from || own.first == &to; });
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
