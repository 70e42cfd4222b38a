// ATen's vector types, for the files that are compiled once for each instruction set.
#pragma once

// GCC 12 warns about its own AVX-512 intrinsics.
#if defined(CPU_CAPABILITY_AVX512) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <ATen/cpu/vec/vec.h>
