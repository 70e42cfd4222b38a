// The `fused=True` optimizers and GradScaler's ops, as ordinary elementwise ops that the planner shards and fuses.
// Nothing here reads a value on the device, so a step that may be skipped is still one graph with one plan.
#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>

#include "backend/device/context.h"
#include "backend/ops/transfer.h"
#include "backend/trace/dispatch.h"
#include "runtime/boxed.h"
#include "runtime/host.h"
#include "runtime/ops/adam_ops.h"

namespace tutti {
namespace {

using at::Tensor;
using at::TensorList;
using MaybeTensor = std::optional<Tensor>;

/// Half-precision tensors are updated in float and rounded once.
Tensor wide(const Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

/// A number as a zero-dimensional double on the device. One that is on the host becomes a slot, not an upload.
Tensor on_device(double number) { return at::scalar_tensor(number, at::device(at::kPrivateUse1).dtype(at::kDouble)); }
Tensor on_device(const Tensor& number) {
  return number.is_cpu() ? on_device(number.item<double>()) : number.reshape({}).to(at::kDouble);
}

/// The parameters' step counts as one vector, so that what depends on them takes one op for all.
Tensor counts_of(TensorList steps) { return at::stack(steps).flatten().to(at::kPrivateUse1, at::kDouble); }

void check_lists(TensorList params, std::initializer_list<TensorList> others) {
  const auto same_size = [](const Tensor& a, const Tensor& b) { return a.sizes() == b.sizes(); };
  for (const TensorList list : others) {
    TORCH_CHECK(std::ranges::equal(params, list, same_size),
                "a fused optimizer needs one gradient and one of each state for each parameter, with its size");
  }
}

/// What the optimizers have in common: the gradients' scale and sign, and leaving all as it was after an overflow.
class Step {
 public:
  Step(TensorList params, bool maximize, const MaybeTensor& grad_scale, const MaybeTensor& found_inf)
      : maximize_(maximize) {
    for (const Tensor& param : params) {
      TORCH_CHECK(param.is_floating_point(), "a fused optimizer needs floating-point parameters, not ", param.dtype());
      dtype_ = c10::promoteTypes(dtype_, param.scalar_type());
    }
    if (grad_scale && grad_scale->defined()) scale_ = coefficient(on_device(*grad_scale));
    if (found_inf && found_inf->defined()) {
      const Tensor found = on_device(*found_inf);
      skipped_ = coefficient(found.eq(1));
      taken_ = coefficient(found.ne(1));
    }
  }

  bool is_plain() const { return !maximize_ && !scale_.defined() && !skipped_.defined(); }

  /// Coefficients are worked out in double, but ops fuse only if all their tensors have one dtype.
  Tensor coefficient(const Tensor& exact) const { return exact.to(dtype_); }

  /// The direction to move against. The unscaled gradient is also left in `grad`.
  Tensor gradient(const Tensor& grad) const {
    Tensor value = wide(grad);
    if (scale_.defined()) {
      value = value.div(scale_);
      store(grad, value);
    }
    return maximize_ ? value.neg() : value;
  }

  void store(const Tensor& target, const Tensor& value) const {
    target.copy_(skipped_.defined() ? only_if(taken_, value).add(only_if(skipped_, wide(target))) : value);
  }

 private:
  /// `value`, or zeros even in place of NaN. Unlike `where`, it takes no bool tensor and so can be fused.
  static Tensor only_if(const Tensor& flag, const Tensor& value) { return at::threshold_backward(value, flag, 0); }

  c10::AutoGradMode untracked_{false};
  at::ScalarType dtype_ = at::kFloat;
  bool maximize_;
  Tensor scale_;
  Tensor skipped_;
  Tensor taken_;
};

/// A generated kernel can take a whole update as one op, which is a tenth of the recording. A CPU fuses only its parts.
bool generates_kernels() {
  return translating_errors([] {
    return std::ranges::all_of(Context::get().pool()->hardware().cluster().devices,
                               &Cluster::Device::generates_kernels);
  });
}

/// `Rate` is a `double` or a `const Tensor&`, here and below.
template <typename Rate, bool kDecoupled>
void adam_(TensorList params, TensorList grads, TensorList means, TensorList squares, TensorList max_squares,
           TensorList steps, Rate lr, double beta1, double beta2, double weight_decay, double eps, bool amsgrad,
           bool maximize, const MaybeTensor& grad_scale, const MaybeTensor& found_inf) {
  check_lists(params, {grads, means, squares, amsgrad ? max_squares : params});
  TORCH_CHECK(steps.size() == params.size(), "fused Adam needs one step count for each parameter");
  if (params.empty()) return;
  const Step step(params, maximize, grad_scale, found_inf);
  const Tensor rate = on_device(lr);
  const Tensor counts = counts_of(steps);
  const Tensor step_sizes = step.coefficient(rate.div(at::pow(beta1, counts).neg().add(1)));
  const Tensor corrections = step.coefficient(at::pow(beta2, counts).neg().add(1).sqrt());
  const Tensor decay = step.coefficient(rate.mul(-weight_decay).add(1));
  const bool as_one_op = step.is_plain() && !amsgrad && (kDecoupled || weight_decay == 0) && generates_kernels();
  for (int64_t i = 0; i < std::ssize(params); ++i) {
    if (as_one_op) {
      static const c10::OperatorHandle op = find_op("tutti::adamw");
      torch::jit::Stack stack{params[i],   grads[i], means[i],  squares[i], decay,     step_sizes,
                              corrections, i,        1 - beta1, beta2,      1 - beta2, eps};
      dispatch(op, &stack);
      for (size_t result = 0; const TensorList list : {params, means, squares})
        translating_errors([&] { hand_over(stack[result++].toTensor(), list[i]); });
      continue;
    }
    Tensor param = wide(params[i]);
    Tensor grad = step.gradient(grads[i]);
    if (weight_decay != 0 && kDecoupled) param = param.mul(decay);
    if (weight_decay != 0 && !kDecoupled) grad = grad.add(param, weight_decay);
    const auto [mean, square] = adam_moments(grad, wide(means[i]), wide(squares[i]), 1 - beta1, beta2, 1 - beta2);
    const Tensor used = amsgrad ? wide(max_squares[i]).maximum(square) : square;
    step.store(params[i], adam_parameter(param, mean, used, step_sizes[i], corrections[i], eps));
    step.store(means[i], mean);
    step.store(squares[i], square);
    if (amsgrad) step.store(max_squares[i], used);
  }
}

template <typename Rate>
void sgd_(TensorList params, TensorList grads, TensorList buffers, double weight_decay, double momentum, Rate lr,
          double dampening, bool nesterov, bool maximize, bool is_first_step, const MaybeTensor& grad_scale,
          const MaybeTensor& found_inf) {
  check_lists(params, {grads, momentum != 0 ? buffers : params});
  const Step step(params, maximize, grad_scale, found_inf);
  const Tensor rate = step.coefficient(on_device(lr));
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor param = wide(params[i]);
    Tensor grad = step.gradient(grads[i]);
    if (weight_decay != 0) grad = grad.add(param, weight_decay);
    if (momentum != 0) {
      // The first buffer is a value of its own, or it and the gradient could not both be updated in place.
      const Tensor buffer = is_first_step ? grad.mul(1) : wide(buffers[i]).mul(momentum).add(grad, 1 - dampening);
      step.store(buffers[i], buffer);
      grad = nesterov ? grad.add(buffer, momentum) : buffer;
    }
    step.store(params[i], param.addcmul(grad, rate, -1));
  }
}

template <typename Rate>
void adagrad_(TensorList params, TensorList grads, TensorList sums, TensorList steps, Rate lr, double lr_decay,
              double weight_decay, double eps, bool maximize, const MaybeTensor& grad_scale,
              const MaybeTensor& found_inf) {
  check_lists(params, {grads, sums});
  TORCH_CHECK(steps.size() == params.size(), "fused Adagrad needs one step count for each parameter");
  if (params.empty()) return;
  const Step step(params, maximize, grad_scale, found_inf);
  const Tensor rates = step.coefficient(on_device(lr).div(counts_of(steps).sub(1).mul(lr_decay).add(1)));
  for (int64_t i = 0; i < std::ssize(params); ++i) {
    const Tensor param = wide(params[i]);
    Tensor grad = step.gradient(grads[i]);
    if (weight_decay != 0) grad = grad.add(param, weight_decay);
    const Tensor sum = wide(sums[i]).addcmul(grad, grad);
    step.store(params[i], param.addcdiv(grad.mul(rates[i]), sum.sqrt().add(eps), -1));
    step.store(sums[i], sum);
  }
}

void check_number(const Tensor& tensor, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(tensor.is_privateuseone() && tensor.numel() == 1 && tensor.scalar_type() == dtype, name,
              " must be a 1-element ", dtype, " tensor on tutti.");
}

void check_and_unscale_(TensorList grads, Tensor& found_inf, const Tensor& inv_scale) {
  if (grads.empty()) return;
  check_number(found_inf, "found_inf", at::kFloat);
  check_number(inv_scale, "inv_scale", at::kFloat);
  const Step step(grads, false, std::nullopt, std::nullopt);
  const Tensor factor = step.coefficient(inv_scale.reshape({}));
  std::vector<Tensor> probes;
  for (const Tensor& grad : grads) {
    const Tensor value = wide(grad);
    // Zero times infinity is NaN, and a sum of zeros cannot overflow.
    probes.push_back(value.mul(0).sum());
    grad.copy_(value.mul(factor));
  }
  found_inf.masked_fill_(at::stack(probes).sum().isnan(), 1);
}

Tensor& update_scale_(Tensor& scale, Tensor& growth_tracker, const Tensor& found_inf, double growth, double backoff,
                      int64_t interval) {
  check_number(scale, "current_scale", at::kFloat);
  check_number(growth_tracker, "growth_tracker", at::kInt);
  check_number(found_inf, "found_inf", at::kFloat);
  const Tensor old = scale.reshape({});
  const auto times = [&](double factor) { return old.to(at::kDouble).mul(factor).to(at::kFloat); };
  const Tensor overflowed = found_inf.reshape({}).ne(0);
  const Tensor streak = growth_tracker.reshape({}).add(1);
  const Tensor due = streak.eq(interval);
  const Tensor grown = times(growth);
  const Tensor grows = due.logical_and(grown.abs().le(std::numeric_limits<float>::max()));
  growth_tracker.copy_(streak.masked_fill(overflowed.logical_or(due), 0));
  return scale.copy_(at::where(overflowed, times(backoff), at::where(grows, grown, old)));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_fused_adam_", adam_<double, false>);
  m.impl("_fused_adam_.tensor_lr", adam_<const Tensor&, false>);
  m.impl("_fused_adamw_", adam_<double, true>);
  m.impl("_fused_adamw_.tensor_lr", adam_<const Tensor&, true>);
  m.impl("_fused_sgd_", sgd_<double>);
  m.impl("_fused_sgd_.tensor_lr", sgd_<const Tensor&>);
  m.impl("_fused_adagrad_", adagrad_<double>);
  m.impl("_fused_adagrad_.tensor_lr", adagrad_<const Tensor&>);
  m.impl("_amp_foreach_non_finite_check_and_unscale_", check_and_unscale_);
  m.impl("_amp_update_scale_", update_scale_);
}

}  // namespace tutti
