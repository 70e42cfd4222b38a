#include "backend/ops/factories.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linspace.h>
#include <torch/library.h>

#include <algorithm>

#include "backend/trace/access.h"
#include "runtime/host.h"
#include "runtime/tensors.h"

namespace tutti {

void generate(const at::TensorBase& target, const char* op, std::initializer_list<NamedNumber> numbers) {
  at::assert_no_internal_overlap(target);
  if (target.numel() == 0) return;
  const Type type{from_aten(target.scalar_type()), target.sizes().vec()};
  std::vector<Arg> args{{"size", type.shape}, {"dtype", static_cast<int64_t>(type.dtype)}};
  PendingOp pending;
  for (const NamedNumber& number : numbers) {
    args.push_back({number.name, Slot{static_cast<int>(pending.numbers.size())}});
    pending.numbers.push_back(number.value);
  }
  translating_errors([&] {
    Recorder::get().record({}, [&](Recording& recording) {
      pending.call = own_call(op, args, type);
      write(recording, target, recording.append(std::move(pending)).front(), false);
    });
  });
}

namespace {

using at::Scalar;
using at::Tensor;

/// A sequence is written to an `out` tensor of any shape that has room for exactly its elements.
void make_room(const Tensor& out, int64_t count) {
  if (out.numel() != count) out.resize_({count});
}

Tensor& arange_out(const Scalar& start, const Scalar& end, const Scalar& step, Tensor& out) {
  const at::ScalarType dtype = out.scalar_type();
  if (at::isComplexType(dtype)) {
    // These are rare, and only newer versions of PyTorch have them, so the stock kernel makes them on the host.
    const Tensor range = at::arange(start, end, step, at::TensorOptions(at::kCPU).dtype(dtype));
    make_room(out, range.numel());
    return out.copy_(range);
  }
  const int64_t count = dtype == at::kLong ? at::native::compute_arange_size<int64_t>(start, end, step)
                                           : at::native::compute_arange_size<double>(start, end, step);
  {
    // The stock kernel's verdict on the dtype and the step, from a range with nothing in it.
    const PlainDispatch plain;
    at::arange(start, start, step, dtype);
  }
  make_room(out, count);
  generate(out, "tutti::arange", {{"start", from_aten(start)}, {"step", from_aten(step)}});
  return out;
}

Tensor& linspace_out(const Scalar& start, const Scalar& end, int64_t steps, Tensor& out) {
  {
    // The stock kernel's verdict on the arguments, from the two ends alone.
    const PlainDispatch plain;
    at::linspace(start, end, std::min<int64_t>(steps, 2), out.scalar_type());
  }
  make_room(out, steps);
  generate(out, "tutti::linspace", {{"start", from_aten(start)}, {"end", from_aten(end)}});
  return out;
}

Tensor& eye_out(int64_t n, int64_t m, Tensor& out) {
  TORCH_CHECK(n >= 0, "n must be greater or equal to 0, got ", n);
  TORCH_CHECK(m >= 0, "m must be greater or equal to 0, got ", m);
  const at::TensorOptions indices = out.options().dtype(at::kLong);
  out.resize_({n, m});
  return out.copy_(at::arange(n, indices).unsqueeze(1).eq(at::arange(m, indices)));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("arange.start_out", arange_out);
  m.impl("linspace.out", linspace_out);
  m.impl("eye.m_out", eye_out);
  m.impl("eye.out", [](int64_t n, Tensor& out) -> Tensor& { return eye_out(n, n, out); });
}

}  // namespace tutti
