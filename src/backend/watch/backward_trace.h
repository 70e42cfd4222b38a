// Finds the ops at which a gradient becomes zero. That measures every gradient of one backward pass, so it is done only
// for a model that has already shown such a fault.
#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <span>
#include <vector>

#include "observe/health.h"
#include "tutti/watch.h"

namespace tutti {

class BackwardTrace {
 public:
  /// Whether the running backward pass leads to the parameter.
  static bool reaches(const at::Tensor& parameter);

  /// Follows the rest of the running pass. Call it from a hook, with the `device` of the gradient that it was given.
  BackwardTrace(c10::Device device, std::span<const NamedParameter> parameters);

  /// In the order of the pass, which must have ended.
  std::vector<Blockage> read() const;

 private:
  class Hook;
  struct Visit;
  std::shared_ptr<std::vector<Visit>> visits_;
};

}  // namespace tutti
