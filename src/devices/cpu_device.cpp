// A group of cores as a device, and the kernels that only it has.
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <utility>

#include "devices/arena.h"
#include "devices/cores.h"
#include "devices/device.h"
#include "kernels/elementwise.h"
#include "kernels/matmul.h"

namespace tutti {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(int index, CoreGroup cores) : index_(index), cores_(std::move(cores)) {}

  std::string name() const override { return "cpu:" + std::to_string(index_); }

  void serve(c10::function_ref<void()> work) override {
    adopt_cores(cores_);
    visit(work);
  }

  void visit(c10::function_ref<void()> work) override {
    const ArenaScope scope(arena_);
    work();
  }

  std::optional<c10::Stream> stream() const override { return std::nullopt; }

  c10::Allocator* pinned_allocator() const override { return c10::GetCPUAllocator(); }

  int64_t peak_bytes() const override { return arena_.peak_bytes(); }
  void reset_peak() override { arena_.reset_peak(); }

 private:
  int index_;
  CoreGroup cores_;
  Arena arena_;
};

}  // namespace

void run_formula(const Formula& formula, std::span<const FormulaInput> inputs, std::span<const at::Tensor> outputs) {
  const at::IntArrayRef shape = outputs.front().sizes();
  const bool is_double = outputs.front().scalar_type() == at::kDouble;
  c10::SmallVector<int64_t, 128> strides(inputs.size() * shape.size(), 0);
  c10::SmallVector<double, 32> doubles(inputs.size());
  c10::SmallVector<float, 32> floats(inputs.size());
  c10::SmallVector<kernels::Array, 32> arrays;
  for (size_t i = 0; i < inputs.size(); ++i) {
    int64_t* own = strides.data() + i * shape.size();
    if (const at::Tensor* tensor = inputs[i].tensor) {
      for (int64_t dim = 0; dim < tensor->dim(); ++dim) {
        if (tensor->size(dim) != 1) own[shape.size() - tensor->dim() + dim] = tensor->stride(dim);
      }
      arrays.push_back({tensor->data_ptr(), own});
    } else {
      doubles[i] = inputs[i].number;
      floats[i] = static_cast<float>(inputs[i].number);
      arrays.push_back({is_double ? static_cast<void*>(&doubles[i]) : &floats[i], own});
    }
  }
  for (const at::Tensor& output : outputs) arrays.push_back({output.data_ptr(), output.strides().data()});
  const std::span<const kernels::Array> all(arrays.data(), arrays.size());
  kernels::run_elementwise(
      formula, {is_double, {shape.data(), shape.size()}, all.first(inputs.size()), all.subspan(inputs.size())});
}

at::Tensor multiply(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (a.scalar_type() != at::kFloat ||
      (bias.defined() && (bias.sizes() != b.sizes().slice(1) || !bias.is_contiguous())))
    return {};
  const auto view_of = [](const at::Tensor& matrix) {
    return kernels::Matrix{matrix.const_data_ptr<float>(), matrix.stride(0), matrix.stride(1)};
  };
  kernels::Product product{a.size(0), b.size(1), a.size(1), view_of(a), view_of(b)};
  if (!kernels::worth_multiplying(product)) return {};
  at::Tensor out = a.new_empty({product.rows, product.columns});
  product.bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr;
  product.out = out.mutable_data_ptr<float>();
  product.out_row_stride = product.columns;
  kernels::multiply(product);
  return out;
}

std::shared_ptr<Device> make_cpu_device(int index, CoreGroup cores) {
  return std::make_shared<CpuDevice>(index, std::move(cores));
}

}  // namespace tutti
