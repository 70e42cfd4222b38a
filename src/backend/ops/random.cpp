// The common random ops, recorded as nodes that can be split. The others run whole, with a CPU generator of their own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "backend/device/generator.h"
#include "backend/ops/checked.h"
#include "backend/ops/factories.h"
#include "backend/ops/transfer.h"
#include "backend/trace/dispatch.h"
#include "runtime/boxed.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;
using MaybeGenerator = std::optional<at::Generator>;

/// Lets the stock kernel check a call's arguments, on a CPU tensor of at most one element.
void try_on_cpu(const Tensor& self, c10::function_ref<void(const Tensor&, const at::Generator&)> call) {
  static const auto* const spare = new at::Generator(at::detail::createCPUGenerator());
  const PlainDispatch plain;
  call(at::empty({std::min<int64_t>(self.numel(), 1)}, self.scalar_type()), *spare);
}

NamedNumber seed_from(const MaybeGenerator& generator) { return {"seed", static_cast<int64_t>(draw_seed(generator))}; }

/// Fills a real tensor, or each part of a complex one.
Tensor& by_parts(Tensor& self, c10::function_ref<void(const Tensor&)> fill) {
  if (!self.is_complex()) {
    fill(self);
    return self;
  }
  const Tensor real = at::empty(self.sizes(), self.options().dtype(c10::toRealValueType(self.scalar_type())));
  const Tensor imaginary = at::empty_like(real);
  fill(real);
  fill(imaginary);
  return self.copy_(at::complex(real, imaginary));
}

Tensor& uniform_(Tensor& self, double from, double to, MaybeGenerator generator) {
  try_on_cpu(self, [&](const Tensor& trial, const at::Generator& spare) { trial.uniform_(from, to, spare); });
  return by_parts(self, [&](const Tensor& part) {
    generate(part, "tutti::uniform", {seed_from(generator), {"low", from}, {"high", to}});
  });
}

Tensor& normal_(Tensor& self, double mean, double deviation, MaybeGenerator generator) {
  try_on_cpu(self, [&](const Tensor& trial, const at::Generator& spare) { trial.normal_(mean, deviation, spare); });
  if (self.is_complex()) deviation /= std::numbers::sqrt2;
  return by_parts(self, [&](const Tensor& part) {
    generate(part, "tutti::normal", {seed_from(generator), {"mean", mean}, {"std", deviation}});
  });
}

at::IntArrayRef sizes_of(double /*number*/) { return {}; }
at::IntArrayRef sizes_of(const Tensor& tensor) { return tensor.sizes(); }

/// `Mean` and `Deviation` are each a `double` or a `const Tensor&`.
template <typename Mean, typename Deviation>
Tensor& normal_out(Mean mean, Deviation deviation, MaybeGenerator generator, Tensor& out) {
  Ints sizes = at::infer_size(sizes_of(mean), sizes_of(deviation));
  if constexpr (std::is_same_v<Deviation, double>) {
    // Only this overload broadcasts to its `out`.
    if (out.numel() > 0) sizes = at::infer_size(sizes, out.sizes());
  }
  Tensor values = at::empty(sizes, out.options());
  if constexpr (std::is_same_v<Deviation, double>) {
    normal_(values, 0, deviation, std::move(generator));
  } else {
    TORCH_CHECK(!deviation.is_complex(), "normal expects standard deviation to be non-complex");
    normal_(values, 0, 1, std::move(generator))
        .mul_(checked(deviation, std::numeric_limits<double>::infinity(), "normal expects all elements of std >= 0.0"));
  }
  values.add_(mean);
  at::native::resize_output(out, sizes);
  return out.copy_(values);
}

template <typename Mean, typename Deviation>
Tensor normal(Mean mean, Deviation deviation, MaybeGenerator generator) {
  const Tensor& first = std::get<std::is_same_v<Mean, double> ? 1 : 0>(std::tie(mean, deviation));
  Tensor out = blank({0}, {1}, first.scalar_type());
  return normal_out<Mean, Deviation>(mean, deviation, std::move(generator), out);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes generators by value
Tensor& exponential_(Tensor& self, double rate, MaybeGenerator generator) {
  try_on_cpu(self, [&](const Tensor& trial, const at::Generator& spare) { trial.exponential_(rate, spare); });
  generate(self, "tutti::exponential", {seed_from(generator), {"rate", rate}});
  return self;
}

Tensor& bernoulli_(Tensor& self, double p, MaybeGenerator generator) {
  try_on_cpu(self, [&](const Tensor& trial, const at::Generator& spare) {
    // For a valid number, the stock kernel would spend longer setting up MKL's generator than a step takes to record.
    (p >= 0 && p <= 1) ? trial.bernoulli_(at::zeros({}), spare) : trial.bernoulli_(p, spare);
  });
  generate(self, "tutti::bernoulli", {seed_from(generator), {"p", p}});
  return self;
}
// NOLINTEND(performance-unnecessary-value-param)

Tensor& bernoulli_each_(Tensor& self, const Tensor& p, MaybeGenerator generator) {
  try_on_cpu(self, [&](const Tensor& trial, const at::Generator& spare) {
    trial.bernoulli_(at::zeros({}, p.scalar_type()), spare);
  });
  Tensor draws =
      at::empty(self.sizes(), self.options().dtype(p.scalar_type() == at::kDouble ? at::kDouble : at::kFloat));
  uniform_(draws, 0, 1, std::move(generator));
  return self.copy_(draws.lt(checked(p, 1, "bernoulli expects all elements of p to be in [0, 1]")));
}

Tensor& bernoulli_out(const Tensor& p, MaybeGenerator generator, Tensor& out) {
  out.resize_(p.sizes());
  return bernoulli_each_(out, p, std::move(generator));
}

/// Without replacement, the samples are the classes whose weights are largest once divided by exponential draws.
Tensor multinomial(const Tensor& self, int64_t samples, bool replacement, MaybeGenerator generator) {
  constexpr int64_t kMostClasses = 1 << 24;
  const int64_t classes = self.dim() > 0 ? self.size(-1) : 0;
  if (!self.is_floating_point() || self.dim() > 2 || self.numel() == 0 || classes == 0 || classes > kMostClasses ||
      samples < 1 || (samples > classes && !replacement)) {
    // The stock kernel says what is wrong, or has nothing to draw.
    static const c10::OperatorHandle op = find_op("aten::multinomial");
    torch::jit::Stack stack{self, samples, replacement, std::move(generator)};
    dispatch(op, &stack);
    return stack.front().toTensor();
  }
  const bool is_cumulative = replacement && samples > 1;
  const at::ScalarType dtype = is_cumulative || self.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const Tensor given = checked(self.to(dtype), std::numeric_limits<double>::max(),
                               "probability tensor contains either `inf`, `nan` or element < 0");
  const Tensor weights = given.div(given.amax(-1, true));
  // Weights that are all 0 have become NaN.
  const Tensor valid = checked(weights, 1, "invalid multinomial distribution (sum of probabilities <= 0)");
  Ints sizes = self.sizes().vec();
  if (is_cumulative) sizes.back() = samples;
  Tensor draws = blank(sizes, dense_strides(sizes, {}), dtype);
  if (is_cumulative) {
    const Tensor bounds = valid.cumsum(-1);
    uniform_(draws, 0, 1, std::move(generator));
    return at::searchsorted(bounds.div(bounds.narrow(-1, classes - 1, 1)), draws, false, true);
  }
  generate(draws, "tutti::exponential", {seed_from(generator), {"rate", 1.0}});
  const Tensor keys = valid.div(draws.add(std::numeric_limits<float>::min()));
  return samples == 1 ? keys.argmax(-1, true) : std::get<1>(keys.topk(samples));
}

/// Every integer from 0 up to this is a value of the dtype.
int64_t largest_whole_number(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
      return 1;
    case at::kBFloat16:
      return int64_t{1} << std::numeric_limits<at::BFloat16>::digits;
    case at::kHalf:
      return int64_t{1} << std::numeric_limits<at::Half>::digits;
    case at::kFloat:
      return int64_t{1} << std::numeric_limits<float>::digits;
    case at::kDouble:
      return int64_t{1} << std::numeric_limits<double>::digits;
    default:
      const size_t bits = 8 * c10::elementSize(dtype) - (c10::isSignedType(dtype) ? 1 : 0);
      return std::numeric_limits<int64_t>::max() >> (63 - std::min<size_t>(bits, 63));
  }
}

Tensor& random_(Tensor& self, int64_t from, std::optional<int64_t> to, MaybeGenerator generator) {
  try_on_cpu(self, [&](const Tensor& trial, const at::Generator& spare) { trial.random_(from, to, spare); });
  const int64_t largest = largest_whole_number(self.scalar_type());
  const int64_t most = to ? *to - 1 : largest;
  if (self.is_floating_point() && (from < -largest || most > largest)) {
    // The dtype has gaps in this range, and the stock kernel moves the ends so that rounding stays between them.
    static const c10::OperatorHandle op = find_op("aten::random_.from");
    torch::jit::Stack stack{self, from, to, std::move(generator)};
    dispatch(op, &stack);
  } else {
    generate(self, "tutti::integers", {seed_from(generator), {"least", from}, {"most", most}});
  }
  return self;
}

Tensor masked_and_scaled(const Tensor& values, const Tensor& mask, double scale) { return values.mul(mask).mul(scale); }

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  TORCH_CHECK(input.is_floating_point() || input.is_complex() || input.numel() == 0,
              "result type Float can't be cast to the desired output type ", input.scalar_type());
  Tensor mask = at::empty(input.sizes(), input.options().dtype(at::kBool));
  bernoulli_(mask, 1 - p, std::nullopt);
  return {masked_and_scaled(input, mask, p == 1 ? 0 : 1 / (1 - p)), mask};
}

/// Calls with a tutti generator come here first. A script that gives one to a CPU op, as a `DataLoader` does, was
/// right while its device was "cpu", so the op gets a CPU generator that is seeded from it.
void lend_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!keys.has_backend(c10::BackendComponent::PrivateUse1Bit)) {
    for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
      if (argument.isGenerator() && argument.toGenerator().device().is_privateuseone())
        argument = argument_for({.form = Slot::Form::kGenerator}, draw_seed(argument.toGenerator()));
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::CustomRNGKeyId),
                     stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("uniform_", uniform_);
  m.impl("normal_", normal_);
  m.impl("normal.Tensor_float", normal<const Tensor&, double>);
  m.impl("normal.float_Tensor", normal<double, const Tensor&>);
  m.impl("normal.Tensor_Tensor", normal<const Tensor&, const Tensor&>);
  m.impl("normal.Tensor_float_out", normal_out<const Tensor&, double>);
  m.impl("normal.float_Tensor_out", normal_out<double, const Tensor&>);
  m.impl("normal.Tensor_Tensor_out", normal_out<const Tensor&, const Tensor&>);
  m.impl("exponential_", exponential_);
  m.impl("bernoulli_.float", bernoulli_);
  m.impl("bernoulli_.Tensor", bernoulli_each_);
  m.impl("bernoulli.out", bernoulli_out);
  m.impl("multinomial", multinomial);
  m.impl("random_.from", random_);
  m.impl("random_.to", [](Tensor& self, int64_t to, MaybeGenerator generator) -> Tensor& {
    return random_(self, 0, to, std::move(generator));
  });
  m.impl("random_", [](Tensor& self, MaybeGenerator generator) -> Tensor& {
    return random_(self, 0, std::nullopt, std::move(generator));
  });
  m.impl("native_dropout", dropout);
  m.impl("native_dropout_backward", masked_and_scaled);
}

TORCH_LIBRARY_IMPL(_, CustomRNGKeyId, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<lend_generator>()); }

}  // namespace tutti
