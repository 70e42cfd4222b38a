// tutti's own ops that give the local part of a reduction, combine two such parts, or finish one.
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "runtime/ops/define.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

at::Tensor power_sum(const at::Tensor& self, double ord, at::IntArrayRef dim, bool keepdim) {
  return at::linalg_vector_norm(self, ord, dim, keepdim).pow_(ord);
}

/// The count, the mean, and the sum of squared deviations from it, in double.
at::Tensor moments(const at::Tensor& self, at::IntArrayRef dim, bool keepdim) {
  const at::Tensor values = self.to(to_aten(widened(from_aten(self.scalar_type()))));
  const at::Tensor centre = values.mean(dim, true);
  const at::Tensor deviations = values - centre;
  const int64_t count = self.numel() / centre.numel();
  // The rounding of the centre would count as a difference between shards, so what it left over is added back.
  const at::Tensor rest = deviations.sum(dim, keepdim).to(at::kDouble).div_(count);
  const at::Tensor m2 = deviations.square_().sum(dim, keepdim).to(at::kDouble).addcmul_(rest, rest, -count);
  return at::stack({at::full_like(m2, count), centre.view(m2.sizes()) + rest, m2.clamp_min_(0)});
}

/// Chan, Golub and LeVeque's update, which stays accurate when the means are far apart or far from zero.
at::Tensor merge_moments(const at::Tensor& self, const at::Tensor& other) {
  const at::Tensor count = self[0] + other[0];
  const at::Tensor gap = other[1] - self[1];
  const at::Tensor shift = gap * other[0] / count;
  return at::stack({count, self[1] + shift, self[2] + other[2] + gap * shift * self[0]});
}

/// Of moments that are stacked along the first dimension.
at::Tensor reduce_moments(const at::Tensor& self) {
  const at::Tensor counts = self.select(1, 0);
  const at::Tensor count = counts.sum(0);
  const at::Tensor mean = self[0][1] + (counts * (self.select(1, 1) - self[0][1])).sum(0) / count;
  const at::Tensor gaps = self.select(1, 1) - mean;
  return at::stack({count, mean, (self.select(1, 2) + counts * gaps * gaps).sum(0)});
}

std::tuple<at::Tensor, at::Tensor> mean_and_m2(const at::Tensor& self) { return {self[1].clone(), self[2].clone()}; }

/// The sum of the class weights of the labels that count.
at::Tensor label_weight(const at::Tensor& target, const std::optional<at::Tensor>& weight, int64_t ignore_index,
                        at::ScalarType dtype) {
  const at::Tensor labels = target.to(at::kLong).flatten();
  const at::Tensor counts = labels.ne(ignore_index);
  if (!weight) return counts.sum().to(dtype);
  return at::where(counts, weight->flatten().index_select(0, labels * counts), 0).sum(dtype);
}

/// A CPU checks at once, and has no labels to guard.
at::Tensor guard_indices(const at::Tensor& self, int64_t size, std::optional<int64_t> /*ignore_index*/,
                         std::optional<int64_t> dim, bool from_either_end) {
  const at::Tensor indices = self.to(at::kLong).contiguous();
  for (const int64_t index : std::span(indices.const_data_ptr<int64_t>(), indices.numel())) {
    if (index >= (from_either_end ? -size : 0) && index < size) continue;
    TORCH_CHECK_INDEX(dim, "index out of range in self");
    TORCH_CHECK_INDEX(false, "index ", index, " is out of bounds for dimension ", *dim, " with size ", size);
  }
  return self.clone();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tutti, m) {
  m.def("power_sum(Tensor self, float ord, int[] dim, bool keepdim=False) -> Tensor", everywhere(power_sum));
  m.def("moments(Tensor self, int[] dim, bool keepdim=False) -> Tensor", everywhere(moments));
  m.def("merge_moments(Tensor self, Tensor other) -> Tensor", everywhere(merge_moments));
  m.def("reduce_moments(Tensor self) -> Tensor", everywhere(reduce_moments));
  m.def("mean_and_m2(Tensor self) -> (Tensor, Tensor)", everywhere(mean_and_m2));
  m.def("label_weight(Tensor target, Tensor? weight, int ignore_index, ScalarType dtype) -> Tensor",
        everywhere(label_weight));
  // Accelerators have it as a lowering.
  m.def("guard(Tensor self, int size, int? ignore_index, int? dim=None, bool from_either_end=False) -> Tensor",
        torch::dispatch(c10::DispatchKey::CPU, guard_indices));
}

}  // namespace tutti
