// What the executor needs from a device.
#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "config/config.h"
#include "graph/formula.h"

namespace tutti {

class Device {
 public:
  /// An input of a formula: a tensor that broadcasts to the outputs, or a number if that is null.
  struct FormulaInput {
    const at::Tensor* tensor = nullptr;
    double number = 0;
  };

  virtual ~Device() = default;

  /// As messages and figures call it: `cpu:0`.
  virtual std::string name() const = 0;

  /// Makes the calling thread this device's worker while `work` runs.
  virtual void serve(c10::function_ref<void()> work) = 0;

  /// Runs `work` on the calling thread, whichever that is. The tensors that it makes are this device's.
  virtual void visit(c10::function_ref<void()> work) = 0;

  /// Another device's tensor, as this one can read it. Only its worker may call this and the next two.
  virtual at::Tensor receive(const at::Tensor& tensor) = 0;

  /// The outputs are dense, with one shape and the same strides. Each may be the very same tensor as an input.
  virtual void run_formula(const Formula& formula, std::span<const FormulaInput> inputs,
                           std::span<const at::Tensor> outputs) = 0;

  /// `a b + bias`, if the device has a faster way to it than ATen's, and otherwise undefined. `bias` may be undefined.
  virtual at::Tensor multiply(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) = 0;

  virtual int64_t peak_bytes() const = 0;
  virtual void reset_peak() = 0;
};

/// The devices that `specs` lists, or the machine's own if it is empty.
std::vector<std::shared_ptr<Device>> open_devices(const std::vector<DeviceSpec>& specs);

}  // namespace tutti
