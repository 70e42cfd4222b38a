// Prints the float32 FLOP/s that one core reaches on independent multiply-adds in its widest registers.

#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { kLanes = 16 };
#elif defined(__AVX__)
enum { kLanes = 8 };
#else
enum { kLanes = 4 };
#endif
// Enough chains to hide the latency of two units, and few enough for 16 registers.
enum { kChains = 12, kRepeats = 1 << 20 };

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
  volatile float opaque = 0.5f;
  const Vector half = (Vector){0} + opaque;
  double flops = 0, start = now();
  while (now() - start < 0.25) {
    Vector chains[kChains];
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) chains[chain] = (Vector){0} + opaque;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll 16
      for (int chain = 0; chain < kChains; ++chain) chains[chain] = chains[chain] * half + half;
    }
    Vector sum = {0};
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) sum += chains[chain];
    volatile Vector kept = sum;
    (void)kept;
    flops += 2.0 * kLanes * kChains * kRepeats;
  }
  printf("%g\n", flops / (now() - start));
}
