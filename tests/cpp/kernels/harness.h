// Runs formulas on tensors, and compares the results element by element.
#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/elementwise.h"

namespace tutti::kernels {

/// Runs each test in float and double on each instruction set that the processor has.
class KernelTest : public testing::TestWithParam<std::tuple<Isa, at::ScalarType>> {
 public:
  static auto variants() {
    std::vector<Isa> sets;
    for (const Isa isa : {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512}) {
      if (isa <= processor_isa()) sets.push_back(isa);
    }
    return testing::Combine(testing::ValuesIn(sets), testing::Values(at::kFloat, at::kDouble));
  }

  static std::string name(const testing::TestParamInfo<ParamType>& info) {
    constexpr std::array kNames = {"Baseline", "Avx2", "Avx512"};
    return std::string(kNames.at(static_cast<size_t>(std::get<0>(info.param)))) + toString(std::get<1>(info.param));
  }

 protected:
  static Isa isa() { return std::get<0>(GetParam()); }
  static at::ScalarType dtype() { return std::get<1>(GetParam()); }

  /// Inputs are broadcast to the outputs' shape.
  static void run(const Formula& formula, std::vector<at::Tensor> inputs, const std::vector<at::Tensor>& outputs) {
    const at::IntArrayRef shape = outputs.front().sizes();
    for (at::Tensor& input : inputs) input = input.expand(shape);
    run_elementwise(formula, {dtype() == at::kDouble, {shape.data(), shape.size()}, arrays(inputs), arrays(outputs)},
                    isa());
  }

 private:
  static std::vector<Array> arrays(const std::vector<at::Tensor>& tensors) {
    std::vector<Array> result;
    result.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) result.push_back({tensor.data_ptr(), tensor.strides().data()});
    return result;
  }
};

/// NaN must meet NaN, and zeros and infinities must agree in sign. Other values may differ by `tolerance`, if given.
inline testing::AssertionResult agree(const at::Tensor& actual, const at::Tensor& expected,
                                      const at::Tensor& tolerance = {}) {
  const auto values = [&](const at::Tensor& tensor) {
    const at::Tensor flat = tensor.to(at::kDouble).expand(actual.sizes()).contiguous();
    return std::vector(flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel());
  };
  const std::vector<double> got = values(actual);
  const std::vector<double> wanted = values(expected);
  const std::vector<double> allowed = tolerance.defined() ? values(tolerance) : std::vector<double>(got.size());
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(got[i]) && std::isnan(wanted[i])) continue;
    const double error = std::abs(got[i] - wanted[i]);
    if (got[i] == wanted[i] ? std::signbit(got[i]) == std::signbit(wanted[i])
                            : std::isfinite(error) && error <= allowed[i]) {
      continue;
    }
    return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not " << wanted[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace tutti::kernels
