// Compiled once for each instruction set, and so under the limits that tile_ops.isa.cpp explains.

#include "kernels/random.h"

#include "kernels/vec.h"

#include <numbers>

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

/// Salmon, Moraes, Dror and Shaw's generator. The compiler unrolls the rounds and runs the counters side by side.
void bits32(uint64_t seed, uint64_t block, uint32_t* out) {
  constexpr uint32_t kCounters = kRandomBlock / 4;
  const uint64_t first = block * kCounters;
  for (uint32_t lane = 0; lane < kCounters; ++lane) {
    uint32_t a = static_cast<uint32_t>(first) + lane;
    auto b = static_cast<uint32_t>(first >> 32);
    uint32_t c = 0;
    uint32_t d = 0;
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t left = uint64_t{0xD2511F53} * a;
      const uint64_t right = uint64_t{0xCD9E8D57} * c;
      a = static_cast<uint32_t>(right >> 32) ^ b ^ (static_cast<uint32_t>(seed) + round * 0x9E3779B9);
      b = static_cast<uint32_t>(right);
      c = static_cast<uint32_t>(left >> 32) ^ d ^ (static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85);
      d = static_cast<uint32_t>(left);
    }
    uint32_t* const words = out + lane;
    words[0] = a;
    words[kRandomBlock / 4] = b;
    words[kRandomBlock / 2] = c;
    words[kRandomBlock / 4 * 3] = d;
  }
}

// NOLINTBEGIN(modernize-avoid-c-arrays): the members of std::array are inline functions
void bits64(uint64_t seed, uint64_t block, uint64_t* out) {
  uint32_t high[kRandomBlock];
  uint32_t low[kRandomBlock];
  bits32(seed, 2 * block, high);
  bits32(seed, 2 * block + 1, low);
  for (int64_t i = 0; i < kRandomBlock; ++i) out[i] = uint64_t{high[i]} << 32 | low[i];
}

/// Turns a block of uniforms in (0, 1] into normals.
template <typename T>
void box_muller(T* block) {
  using Vec = at::vec::Vectorized<T>;
  constexpr int64_t kHalf = kRandomBlock / 2;
  for (int64_t i = 0; i < kHalf; i += Vec::size()) {
    const Vec radius = (Vec(T{-2}) * Vec::loadu(block + i).log()).sqrt();
    const Vec angle = Vec(2 * std::numbers::pi_v<T>) * Vec::loadu(block + kHalf + i);
    (radius * angle.cos()).store(block + i);
    (radius * angle.sin()).store(block + kHalf + i);
  }
}

void normal32(uint64_t seed, uint64_t block, float* out) {
  uint32_t bits[kRandomBlock];
  bits32(seed, block, bits);
  // More bits than a float has, since those of the smallest uniforms make the tails.
  for (int64_t i = 0; i < kRandomBlock; ++i)
    out[i] = (static_cast<float>(static_cast<int32_t>(bits[i] >> 1)) + 0.5F) * 0x1p-31F;
  box_muller(out);
}

void normal64(uint64_t seed, uint64_t block, double* out) {
  uint64_t bits[kRandomBlock];
  bits64(seed, block, bits);
  for (int64_t i = 0; i < kRandomBlock; ++i)
    out[i] = (static_cast<double>(static_cast<int64_t>(bits[i] >> 1)) + 0.5) * 0x1p-63;
  box_muller(out);
}
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace

constinit const RandomBlocks kRandomBlocks{bits32, bits64, normal32, normal64};

}  // namespace tutti::kernels::CPU_CAPABILITY
