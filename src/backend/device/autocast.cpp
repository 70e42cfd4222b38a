// `torch.autocast("tutti")`. It casts what CUDA's does, by ATen's own lists, with one boxed kernel for each policy.
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "runtime/boxed.h"

namespace tutti {
namespace {

using BoxedArguments = std::span<c10::IValue>;

constexpr auto kType = c10::DeviceType::PrivateUse1;

void cast(BoxedArguments arguments, at::ScalarType dtype) {
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(argument,
                           [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
  }
}

void to_lower(const c10::FunctionSchema& /*schema*/, BoxedArguments arguments) {
  cast(arguments, at::autocast::get_autocast_dtype(kType));
}

void to_float(const c10::FunctionSchema& /*schema*/, BoxedArguments arguments) { cast(arguments, at::kFloat); }

void to_widest(const c10::FunctionSchema& /*schema*/, BoxedArguments arguments) {
  at::ScalarType widest = at::autocast::get_autocast_dtype(kType);
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.defined()) widest = at::autocast::prioritize(widest, tensor, kType);
    });
  }
  cast(arguments, widest);
}

void float_unless_given(const c10::FunctionSchema& schema, BoxedArguments arguments) {
  c10::IValue& dtype = arguments[schema.argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && at::autocast::is_eligible(arguments.front().toTensor(), kType)) dtype = at::kFloat;
}

template <void (*kPolicy)(const c10::FunctionSchema&, BoxedArguments)>
void with_policy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  kPolicy(op.schema(), std::span(*stack).last(op.schema().arguments().size()));
  op.callBoxed(stack);
}

template <void (*kPolicy)(const c10::FunctionSchema&, BoxedArguments)>
void add(torch::Library& m, std::initializer_list<const char*> names) {
  for (const char* name : names) m.impl(name, torch::CppFunction::makeFromBoxedFunction<with_policy<kPolicy>>());
}

/// Ops that fail or are refused under CUDA's autocast, and that the CPU's runs in float.
bool needs_float(const c10::OperatorHandle& op) {
  constexpr std::array kPrefixes{"aten::binary_cross_entropy",
                                 "aten::cholesky",
                                 "aten::ctc_loss",
                                 "aten::fft_",
                                 "aten::inverse",
                                 "aten::linalg_",
                                 "aten::nanquantile",
                                 "aten::pinverse",
                                 "aten::polar",
                                 "aten::quantile",
                                 "aten::stft",
                                 "aten::svd",
                                 "aten::view_as_complex"};
  const auto matches = [&](std::string_view prefix) { return op.schema().name().starts_with(prefix); };
  return op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::AutocastPrivateUse1) && std::ranges::any_of(kPrefixes, matches);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define TUTTI_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): a name and its overload are joined on purpose
  add<to_lower>(m, {AT_FORALL_LOWER_PRECISION_FP(TUTTI_NAME)});
  add<to_float>(m, {AT_FORALL_FP32(TUTTI_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  add<float_unless_given>(m, {AT_FORALL_FP32_SET_OPT_DTYPE(TUTTI_NAME)});
  add<to_widest>(m, {AT_FORALL_PROMOTE(TUTTI_NAME) "index_copy"});
  // NOLINTEND(bugprone-suspicious-missing-comma)
#undef TUTTI_NAME
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && needs_float(*op)) add<to_float>(m, {name_of(op->schema()).c_str()});
  }
}

}  // namespace tutti
