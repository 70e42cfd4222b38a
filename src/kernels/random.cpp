#include "kernels/random.h"

#include "kernels/elementwise.h"

namespace tutti::kernels {

const RandomBlocks& random_blocks() {
#ifdef __x86_64__
  if (best_isa() == Isa::kAvx512) return AVX512::kRandomBlocks;
  if (best_isa() == Isa::kAvx2) return AVX2::kRandomBlocks;
#endif
  return DEFAULT::kRandomBlocks;
}

}  // namespace tutti::kernels
