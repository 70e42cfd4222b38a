// Random numbers in blocks, each of which depends on a seed and its own index alone.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

namespace tutti::kernels {

constexpr int64_t kRandomBlock = 128;

/// Each function writes the `kRandomBlock` numbers of one block. Any thread may call them.
struct RandomBlocks {
  /// Philox4x32-10. The 32 counters from `32 * block` give the first quarter their first words, and so on.
  void (*bits32)(uint64_t seed, uint64_t block, uint32_t* out);
  void (*bits64)(uint64_t seed, uint64_t block, uint64_t* out);
  /// Standard normals. Their last bits may differ between instruction sets.
  void (*normal32)(uint64_t seed, uint64_t block, float* out);
  void (*normal64)(uint64_t seed, uint64_t block, double* out);
};

TUTTI_FOR_EACH_ISA(RandomBlocks, kRandomBlocks)

inline const RandomBlocks& random_blocks() { return TUTTI_OF_ISA(best_isa(), kRandomBlocks); }

}  // namespace tutti::kernels
