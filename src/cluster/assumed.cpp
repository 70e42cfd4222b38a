#include "cluster/assumed.h"

#include <stdexcept>

namespace tutti {
namespace {

/// Peak rates of dense matmuls in TFLOP/s, and bandwidths in GB/s. Those of links are for one direction.
struct Datasheet {
  double float64, float32, tf32, float16, bfloat16;
  double memory, peer, host;
  double card = 0;
};

AssumedFigures from_datasheet(const Datasheet& sheet) {
  constexpr double kTera = 1e12;
  constexpr double kGiga = 1e9;
  // These are the host's doing, and in no datasheet.
  constexpr double kLaunchSeconds = 1e-5;
  constexpr double kCopyLatency = 2e-5;
  return {
      .speeds = {.matmul = sheet.float32 * kTera,
                 .convolution = sheet.tf32 * kTera * Speeds::kShareOfMatmuls,
                 .attention = sheet.float32 * kTera * Speeds::kShareOfMatmuls,
                 .pass = sheet.float32 * kTera * Speeds::kShareOfPasses,
                 .cache = sheet.memory * kGiga,
                 .memory = sheet.memory * kGiga,
                 .op_seconds = kLaunchSeconds,
                 .float16 = sheet.float16 * kTera,
                 .bfloat16 = sheet.bfloat16 * kTera,
                 .float64 = sheet.float64 * kTera},
      .peer = {sheet.peer * kGiga, kCopyLatency},
      .host = {sheet.host * kGiga, kCopyLatency},
      .card = sheet.card > 0 ? std::optional(LinkSpeed{sheet.card * kGiga, kCopyLatency, 0, 0, true}) : std::nullopt};
}

}  // namespace

AssumedFigures figures_of(Assumed hardware) {
  switch (hardware) {
    case Assumed::kCpu:
      // About what Gloo does between two processes of one machine.
      return {.network = LinkSpeed{2e9, 1e-4, 5e-5, 4e-10}};
    case Assumed::kH100:  // SXM, with NVLink, PCIe 5 and 400 Gbit/s
      return from_datasheet({67, 67, 495, 989, 989, 3350, 450, 64, 50});
    case Assumed::kA100:  // SXM of 80 GB, with NVLink, PCIe 4 and 200 Gbit/s
      return from_datasheet({19.5, 19.5, 156, 312, 312, 2039, 300, 32, 25});
    case Assumed::kRtx4090:  // PCIe 4, which a copy between two crosses twice, for lack of peer access
      return from_datasheet({1.3, 82.6, 82.6, 165, 165, 1008, 16, 32});
    case Assumed::kT4:  // PCIe 3; its tensor cores have neither TF32 nor bfloat16
      return from_datasheet({0.25, 8.1, 8.1, 65, 8.1, 320, 16, 16});
  }
  throw std::logic_error("tutti: no figures for this hardware");
}

}  // namespace tutti
