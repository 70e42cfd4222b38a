// A short benchmark of a GPU, for the planner's cost model. No flag of PyTorch's changes its figures, and it sets none.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cluster/cluster.h"
#include "devices/device.h"

namespace tutti {

inline constexpr std::array kGpuSpeedFields{
    &Speeds::matmul, &Speeds::convolution, &Speeds::attention, &Speeds::pass,     &Speeds::cache,
    &Speeds::memory, &Speeds::op_seconds,  &Speeds::float16,   &Speeds::bfloat16, &Speeds::float64};

/// The bytes of operands with which the benchmark stays within `budget`, workspaces included. 0 if it cannot.
inline int64_t scratch_within(int64_t budget) {
  constexpr int64_t kLeast = int64_t{64} << 20;
  constexpr int64_t kEnough = int64_t{512} << 20;
  if (budget < 2 * kLeast) return 0;
  return std::min(kEnough, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(budget / 2))));
}

Speeds measure_gpu(Device& gpu, int64_t scratch);

/// Whether other programs take turns on it.
bool gpu_is_busy(Device& gpu);

}  // namespace tutti
