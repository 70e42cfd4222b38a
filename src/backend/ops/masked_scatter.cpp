// `masked_scatter` and its gradient, as lookups that can be split by the rows of the mask.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "backend/ops/checked.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;

/// For each element that the mask picks, its place in a source of `count` elements. The others get some place too.
/// Only the rows' totals are summed across rows.
Tensor places_in_source(const Tensor& mask, int64_t count) {
  const Tensor rows = mask.reshape({-1, mask.dim() > 0 ? mask.size(-1) : 1});
  const Tensor totals = rows.sum(1, true, at::kDouble);
  const Tensor ends =
      checked(totals.cumsum(0), static_cast<double>(count), "Number of elements of source < number of ones in mask");
  return rows.cumsum(1).add(ends.sub(totals).sub(1).to(at::kLong)).clamp_min(0).view(mask.sizes());
}

Tensor& masked_scatter_(Tensor& self, const Tensor& mask, const Tensor& source) {
  at::assert_no_internal_overlap(self);
  TORCH_CHECK(self.device() == mask.device() && self.device() == source.device(),
              "Expected all tensors to be on the same device, but found ", self.device(), ", ", mask.device(), " and ",
              source.device(), "! (when checking the arguments of masked_scatter_)");
  {
    // The stock kernel's verdict on the dtypes.
    const PlainDispatch plain;
    at::empty({1}, self.scalar_type())
        .masked_scatter_(at::zeros({1}, mask.scalar_type()), at::empty({1}, source.scalar_type()));
  }
  const Tensor picks = *at::expand_inplace(self, mask, "masked_scatter");
  if (self.numel() == 0) return self;
  const Tensor elements = source.numel() > 0 ? source.flatten() : source.new_zeros({1});
  return self.copy_(at::where(picks, elements.index({places_in_source(picks, source.numel())}), self));
}

/// The stock formula counts the mask on the host. What the mask leaves out goes to a spare place at the end.
Tensor masked_scatter_backward(const Tensor& grad, const Tensor& mask, at::IntArrayRef sizes) {
  const int64_t count = c10::multiply_integers(sizes);
  if (count == 0 || grad.numel() == 0) return grad.new_zeros(sizes);
  const Tensor picks = mask.expand(grad.sizes());
  const Tensor places = at::where(picks, places_in_source(picks, count), count);
  return grad.new_zeros({count + 1}).index_add(0, places.flatten(), grad.flatten()).narrow(0, 0, count).view(sizes);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("masked_scatter_", masked_scatter_);
  m.impl("masked_scatter_backward", masked_scatter_backward);
}

}  // namespace tutti
