#include "cluster/assumed.h"

#include <algorithm>
#include <stdexcept>

namespace tutti {
namespace {

/// Peak rates of dense matmuls in TFLOP/s, and bandwidths in GB/s. Those of links are for one direction.
struct Datasheet {
  double float64, float32, tf32, float16, bfloat16;
  double memory, peer, host;
  double card = 0;
};

AssumedFigures from_datasheet(int64_t gibibytes, const Datasheet& sheet) {
  constexpr int64_t kContextBytes = int64_t{512} << 20;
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
      .card = sheet.card > 0 ? std::optional(LinkSpeed{sheet.card * kGiga, kCopyLatency, 0, 0, true}) : std::nullopt,
      .free_bytes = (gibibytes << 30) - kContextBytes};
}

}  // namespace

AssumedFigures figures_of(Assumed hardware) {
  switch (hardware) {
    case Assumed::kCpu:
      // About what Gloo does between two processes of one machine.
      return {.network = LinkSpeed{2e9, 1e-4, 5e-5, 4e-10}};
    case Assumed::kH100:  // SXM, with NVLink, PCIe 5 and 400 Gbit/s
      return from_datasheet(80, {67, 67, 495, 989, 989, 3350, 450, 64, 50});
    case Assumed::kA100:  // SXM of 80 GB, with NVLink, PCIe 4 and 200 Gbit/s
      return from_datasheet(80, {19.5, 19.5, 156, 312, 312, 2039, 300, 32, 25});
    case Assumed::kRtx4090:  // PCIe 4, which a copy between two crosses twice, for lack of peer access
      return from_datasheet(24, {1.3, 82.6, 82.6, 165, 165, 1008, 16, 32});
    case Assumed::kT4:  // PCIe 3; its tensor cores have neither TF32 nor bfloat16
      return from_datasheet(15, {0.25, 8.1, 8.1, 65, 8.1, 320, 16, 16});
  }
  throw std::logic_error("tutti: no figures for this hardware");
}

Cluster cluster_of(const AssumedFigures& figures, int count, int64_t memory) {
  Cluster cluster = Cluster::uniform(count, {"cuda", memory, figures.speeds, true}, figures.peer);
  for (int device = 0; device < count; ++device) cluster.link(kHost, device) = figures.host;
  return cluster;
}

int64_t usable_of(int64_t free) {
  // For the workspaces of cuDNN and cuBLAS, and for the gaps between the caching allocator's blocks.
  constexpr int64_t kLeastSpare = int64_t{512} << 20;
  constexpr int64_t kSpareFraction = 12;
  return std::max(free - std::max(kLeastSpare, free / kSpareFraction), free / 2);
}

}  // namespace tutti
