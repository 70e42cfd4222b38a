#include "kernels/matmul.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

namespace tutti::kernels {

bool worth_multiplying([[maybe_unused]] const Product& product) {
#ifdef __x86_64__
  static const bool suits_processor = __builtin_cpu_is("amd") && best_isa() != Isa::kBaseline;
  // Smaller products don't repay the packing of their operands.
  return suits_processor && product.rows >= 48 && product.columns >= 64 && product.depth >= 32 &&
         (product.b.row_stride == 1 || product.b.column_stride == 1);
#else
  return false;
#endif
}

void multiply(const Product& product, [[maybe_unused]] Isa isa) {
  auto* serially = DEFAULT::multiply_serially;
#ifdef __x86_64__
  if (isa == Isa::kAvx2) serially = AVX2::multiply_serially;
  if (isa == Isa::kAvx512) serially = AVX512::multiply_serially;
#endif
  const c10::DataPtr scratch =
      c10::GetCPUAllocator()->allocate(at::get_num_threads() * kProductScratch * sizeof(float));
  constexpr int64_t kBand = 96;
  const bool by_rows = product.rows > product.columns;
  const int64_t length = by_rows ? product.rows : product.columns;
  at::parallel_for(0, (length + kBand - 1) / kBand, 1, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kBand;
    Product part = product;
    (by_rows ? part.rows : part.columns) = std::min(end * kBand, length) - first;
    if (by_rows) {
      part.a.data += first * part.a.row_stride;
      part.out += first * part.out_row_stride;
    } else {
      part.b.data += first * part.b.column_stride;
      part.out += first;
      if (part.bias != nullptr) part.bias += first;
    }
    serially(part, static_cast<float*>(scratch.get()) + at::get_thread_num() * kProductScratch);
  });
}

}  // namespace tutti::kernels
