#include "runtime/custom_kernel.h"

#include <c10/util/ScopeExit.h>

namespace tutti {
namespace {

thread_local bool is_in_custom_kernel = false;

}  // namespace

Kernel custom_kernel(const Graph& program, const Node& node) {
  return [&program, &node](const Frame& frame) {
    is_in_custom_kernel = true;
    const auto leave = c10::make_scope_exit([] { is_in_custom_kernel = false; });
    dispatched_kernel(program, node)(frame);
    for (at::Tensor& result : frame.outputs) {
      if (result.defined() && (result.use_count() > 1 || result.storage().use_count() > 1)) result = result.clone();
    }
  };
}

bool in_custom_kernel() { return is_in_custom_kernel; }

}  // namespace tutti
