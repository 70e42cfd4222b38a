// Chooses among the copies of a kernel, which is compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace tutti::kernels {

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

/// The widest instruction set that this processor has. It has the narrower ones too.
Isa processor_isa();

/// The widest instruction set that this processor has and `ATEN_CPU_CAPABILITY` allows.
Isa best_isa();

/// A kernel for one thread.
template <typename Task>
struct Serial {
  /// The floats of working memory that it needs, aligned to 64 bytes.
  int64_t (*scratch_for)(const Task& task);
  void (*run)(const Task& task, float* scratch);
};

}  // namespace tutti::kernels

/// Declares a constant in the namespace of each instruction set, which is named after ATen's CPU_CAPABILITY.
#define TUTTI_FOR_EACH_ISA(Type, name) \
  namespace DEFAULT {                  \
  extern const Type name;              \
  }                                    \
  namespace AVX2 {                     \
  extern const Type name;              \
  }                                    \
  namespace AVX512 {                   \
  extern const Type name;              \
  }

#ifdef __x86_64__
#define TUTTI_OF_ISA(isa, name) \
  ((isa) == Isa::kAvx512 ? AVX512::name : (isa) == Isa::kAvx2 ? AVX2::name : DEFAULT::name)
#else
#define TUTTI_OF_ISA(isa, name) (static_cast<void>(isa), DEFAULT::name)
#endif
