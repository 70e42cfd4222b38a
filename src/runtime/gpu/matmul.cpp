// A shard of a 16-bit matmul, whose partial sums stay in the float32 that tensor cores add them in.
#include <ATen/ops/bmm.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/mm.h>

#include "rules/table.h"
#include "runtime/gpu/call.h"

namespace tutti {
namespace {

at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b) {
  try {
    return a.dim() == 2 ? at::mm(a, b, at::kFloat) : at::bmm(a, b, at::kFloat);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    // PyTorch refuses for bfloat16 before Ampere, and while it is allowed to accumulate in float16.
    return at::matmul(widen(a), widen(b));
  }
}

Results wide_matmul(DeviceCall& call) {
  if (!call.takes("beta")) return {wide_product(call.tensor("self"), call.tensor("mat2"))};
  const bool is_batched = call.takes("batch1");
  const at::Tensor result =
      wide_product(call.tensor(is_batched ? "batch1" : "mat1"), call.tensor(is_batched ? "batch2" : "mat2"));
  if (!call["alpha"].toScalar().equal(1)) result.mul_(call["alpha"].toScalar());
  // With a beta of 0, not even a NaN of the addend counts.
  if (!call["beta"].toScalar().equal(0)) result.add_(call.tensor("self"), call["beta"].toScalar());
  return {result};
}

}  // namespace

const Lowering* wide_matmul_lowering(const Graph& program, const Node& node) {
  static constexpr Lowering kLowering{wide_matmul, true};
  const Rule* rule = node.work == Work::kMatmul ? find_rule(node.op.name()) : nullptr;
  const bool is_wide = rule != nullptr && rule->wide_sums == WideSums::kByOutDtype && !node.inputs.empty() &&
                       !node.outputs.empty() && node.outputs.front() != kNoValue &&
                       program.values[node.outputs.front()].dtype != program.values[node.inputs.back()].dtype;
  return is_wide ? &kLowering : nullptr;
}

}  // namespace tutti
