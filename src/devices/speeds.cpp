#include "devices/speeds.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cmath>
#include <ctime>
#include <future>

#include "devices/arena.h"
#include "devices/cpu_kernels.h"

namespace tutti {
namespace {

using at::Tensor;
using Trial = std::function<void()>;

constexpr int kRounds = 5;
constexpr int kTrials = 2;
/// A trial grows until it takes this long, or this much memory.
constexpr double kLeastSeconds = 2e-3;
constexpr int64_t kLargestScale = 256;

double seconds_of(const Trial& trial) {
  const auto start = std::chrono::steady_clock::now();
  trial();
  return std::max(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), 1e-8);
}

/// After one run that warms up. Whatever else the machine does can only make a trial slower.
double best_of(const Trial& trial) {
  trial();
  double best = INFINITY;
  for (int i = 0; i < kTrials; ++i) best = std::min(best, seconds_of(trial));
  return best;
}

class Bench {
 public:
  Bench(Device& device, std::barrier<>& together) : device_(device), together_(together) {}

  /// The median of rounds that lie far enough apart for a short disturbance to spoil only one.
  Speeds typical() {
    std::array<Speeds, kRounds> rounds;
    for (Speeds& round : rounds) round = run();
    Speeds speeds;
    for (const auto field : kSpeedFields) {
      std::ranges::sort(rounds, {}, field);
      speeds.*field = rounds[kRounds / 2].*field;
    }
    return speeds;
  }

 private:
  Speeds run() {
    constexpr int64_t kOps = 50;
    constexpr int64_t kCachedFloats = int64_t{1} << 15;
    constexpr int64_t kUncachedFloats = int64_t{1} << 23;
    Speeds speeds;
    const Tensor tiny = filled({4});
    speeds.op_seconds = 2 * timed([&] { repeat(kOps, [&] { tiny.add(tiny); }); }) / kOps;
    speeds.memory = 12 * kUncachedFloats / timed(adding(kUncachedFloats, 1));
    speeds.cache = device_.stream() ? speeds.memory : 12 * kOps * kCachedFloats / timed(adding(kCachedFloats, kOps));
    speeds.pass = speeds.cache / 8;
    speeds.matmul = rate(2.0 * 256 * 768 * 768, [&](int64_t scale) { return matmul_work(256 * scale, 768); });
    speeds.convolution = rate(6.0 * 2 * 64 * 64 * 9 * 28 * 28, [&](int64_t scale) { return convolving(2 * scale); });
    speeds.attention = speeds.matmul * Speeds::kShareOfMatmuls;
    return speeds;
  }

  Tensor filled(at::IntArrayRef shape) const {
    return at::empty(shape, at::TensorOptions(device_.place()).dtype(at::kFloat)).fill_(0.5);
  }

  static void repeat(int64_t times, const Trial& trial) {
    for (int64_t i = 0; i < times; ++i) trial();
  }

  Trial adding(int64_t count, int64_t times) const {
    return [times, a = filled({count}), b = filled({count})] { repeat(times, [&] { a.add_(b); }); };
  }

  Trial matmul_work(int64_t rows, int64_t width) const {
    return [own = !device_.stream(), a = filled({rows, width}), b = filled({width, width})] {
      if (!own || !cpu_matmul(a, b, {}).defined()) at::mm(a, b);
    };
  }

  Trial convolving(int64_t batch) const {
    return
        [own = !device_.stream(), x = filled({batch, 28, 28, 64}).permute({0, 3, 1, 2}), w = filled({64, 64, 3, 3})] {
          constexpr ConvolutionGeometry kPadded{{1, 1}, {1, 1}, {1, 1}};
          if (const Tensor y = own ? convolve(x, w, {}, x.sizes(), kPadded) : Tensor(); y.defined()) {
            convolve(y, w, {}, x.sizes(), kPadded);
            conv_weight_gradient(x, y, w, kPadded);
            return;
          }
          const Tensor y = at::convolution(x, w, {}, {1, 1}, {1, 1}, {1, 1}, false, {0, 0}, 1);
          at::convolution_backward(y, x, w, {}, {1, 1}, {1, 1}, {1, 1}, false, {0, 0}, 1, {true, true, false});
        };
  }

  double timed(const Trial& trial, bool in_step = true) {
    if (in_step) together_.arrive_and_wait();
    return best_of([&] {
      trial();
      device_.record_event().wait();
    });
  }

  /// `work` is that of the trial at scale 1.
  double rate(double work, const std::function<Trial(int64_t)>& trial_at) {
    for (int64_t scale = 1;; scale *= 4) {
      const double seconds = timed(trial_at(scale), scale == 1);
      if (seconds >= kLeastSeconds || scale >= kLargestScale) return work * static_cast<double>(scale) / seconds;
    }
  }

  Device& device_;
  std::barrier<>& together_;
};

}  // namespace

std::vector<Speeds> measure_devices(std::span<const std::shared_ptr<Device>> devices) {
  std::barrier together(std::ssize(devices));
  std::vector<std::future<Speeds>> futures;
  futures.reserve(devices.size());
  for (const auto& device : devices) {
    futures.push_back(std::async(std::launch::async, [&] {
      // One that fails must not leave the others waiting.
      const auto leave = [](std::barrier<>* barrier) { barrier->arrive_and_drop(); };
      const std::unique_ptr<std::barrier<>, decltype(leave)> member(&together);
      const c10::InferenceMode plain;
      Speeds speeds;
      // A device's own arena would keep the trials' pages.
      Arena passing;
      device->serve([&] {
        std::optional<ArenaScope> scope;
        if (!device->stream()) scope.emplace(passing);
        speeds = Bench(*device, together).typical();
      });
      return speeds;
    }));
  }
  std::vector<Speeds> speeds;
  speeds.reserve(futures.size());
  for (std::future<Speeds>& future : futures) speeds.push_back(future.get());
  return speeds;
}

bool cores_are_busy() {
  constexpr std::chrono::duration<double> kSpin(0.04);
  constexpr double kLeastFraction = 0.85;
  // One end for all: a thread that had to wait for a core must not make up for it afterwards.
  const auto end = std::chrono::steady_clock::now() + kSpin;
  const auto fraction_of_a_core = [&] {
    timespec used{};
    while (std::chrono::steady_clock::now() < end) continue;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (static_cast<double>(used.tv_sec) + 1e-9 * static_cast<double>(used.tv_nsec)) / kSpin.count();
  };
  std::vector<std::future<double>> fractions(core_groups(1).front().threads);
  on_all_cores([&] {
    for (std::future<double>& fraction : fractions) fraction = std::async(std::launch::async, fraction_of_a_core);
  });
  double total = 0;
  for (std::future<double>& fraction : fractions) total += fraction.get();
  return total < kLeastFraction * static_cast<double>(fractions.size());
}

LinkSpeed measure_link(const Link& link, Device* from) {
  constexpr int64_t kLargeBytes = int64_t{4} << 20;
  const auto seconds_for = [&](int64_t bytes) {
    Tensor source = at::empty({bytes}, at::kByte).zero_();
    if (from != nullptr) from->visit([&] { source = put(*from, source); });
    if (from != nullptr) from->record_event().wait();
    return best_of([&] { link.copy_now(source); });
  };
  const double latency = seconds_for(64);
  const double large = seconds_for(kLargeBytes);
  return {kLargeBytes / std::max(large - latency, large / 2), latency};
}

}  // namespace tutti
