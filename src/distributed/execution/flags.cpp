#include "distributed/execution/flags.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>

#include <array>

#include "distributed/wire/validate.h"

namespace tutti {
namespace {

using at::Context;
using at::Float32Backend;
using at::Float32Op;

struct Switch {
  bool (Context::*get)() const;
  void (Context::*set)(bool);
};

constexpr std::array kSwitches{
    Switch{&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN},
    Switch{&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN},
    Switch{&Context::deterministicCuDNN, &Context::setDeterministicCuDNN},
    Switch{&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn},
    Switch{&Context::deterministicMkldnn, &Context::setDeterministicMkldnn},
    Switch{&Context::allowFP16BF16ReductionMathSDP, &Context::setAllowFP16BF16ReductionMathSDP},
    Switch{&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS},
};

/// Whether cuBLAS may add partial sums in 16 bits, and may split a sum at all.
struct Reduction {
  at::CuBLASReductionOption (Context::*get)() const;
  void (Context::*set)(bool, bool);
};

constexpr std::array kReductions{
    Reduction{&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS},
    Reduction{&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS},
};

constexpr std::array kBackends{Float32Backend::CUDA, Float32Backend::MKLDNN};
constexpr std::array kOps{Float32Op::MATMUL, Float32Op::CONV, Float32Op::RNN};

}  // namespace

Ints global_flags() {
  const Context& context = at::globalContext();
  Ints flags{static_cast<int64_t>(c10::get_default_dtype_as_scalartype()), context.deterministicAlgorithms(),
             context.deterministicAlgorithmsWarnOnly()};
  for (const Switch& each : kSwitches) flags.push_back((context.*each.get)());
  for (const Reduction& each : kReductions) flags.push_back(static_cast<int64_t>((context.*each.get)()));
  for (const Float32Backend backend : kBackends) {
    for (const Float32Op op : kOps) flags.push_back(static_cast<int64_t>(context.float32Precision(backend, op)));
  }
  return flags;
}

void adopt_global_flags(const Ints& flags) {
  const Ints present = global_flags();
  if (flags == present) return;
  const auto dtype = flags.size() == present.size() ? static_cast<DType>(flags.front()) : DType::kBool;
  if (!is_floating(dtype)) wire::refuse("a run's flags are unknown");
  Context& context = at::globalContext();
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<at::ScalarType>(dtype)));
  context.setDeterministicAlgorithms(flags[1] != 0, flags[2] != 0);
  size_t next = 3;
  for (const Switch& each : kSwitches) (context.*each.set)(flags[next++] != 0);
  for (const Reduction& each : kReductions) {
    using enum at::CuBLASReductionOption;
    const auto option = static_cast<at::CuBLASReductionOption>(flags[next++]);
    (context.*each.set)(option == AllowReducedPrecisionWithSplitK, option != DisallowReducedPrecisionDisallowSplitK);
  }
  for (const Float32Backend backend : kBackends) {
    for (const Float32Op op : kOps) {
      const auto precision = static_cast<at::Float32Precision>(flags[next]);
      // `NONE` would inherit from this machine's own settings.
      if (flags[next] != present[next])
        context.setFloat32Precision(backend, op,
                                    precision == at::Float32Precision::NONE ? at::Float32Precision::IEEE : precision);
      ++next;
    }
  }
}

}  // namespace tutti
