#include "kernels/isa.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "kernels/tile_ops.h"

namespace tutti::kernels {
namespace {

/// Asks for the same features as ATen, whose flags the vector code is compiled with.
Isa detect_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa allowed_isa() {
  const char* const variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view name = variable == nullptr ? "" : variable;
  if (name == "default") return Isa::kBaseline;
  return name == "avx2" ? Isa::kAvx2 : Isa::kAvx512;
}

}  // namespace

Isa processor_isa() {
  static const Isa isa = detect_isa();
  return isa;
}

Isa best_isa() {
  static const Isa isa = std::min(processor_isa(), allowed_isa());
  return isa;
}

const TileOps& tile_ops(Isa isa, bool is_double) {
  isa = std::min(isa, processor_isa());
  return is_double ? TUTTI_OF_ISA(isa, kDoubleOps) : TUTTI_OF_ISA(isa, kFloatOps);
}

}  // namespace tutti::kernels
