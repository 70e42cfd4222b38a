#include "backend/ops/checked.h"

#include "backend/trace/dispatch.h"
#include "runtime/boxed.h"

namespace tutti {

at::Tensor checked(const at::Tensor& values, double most, const char* message) {
  static const c10::OperatorHandle op = find_op("tutti::checked");
  torch::jit::Stack stack{values.to(at::kPrivateUse1), most, message};
  dispatch(op, &stack);
  return stack.front().toTensor();
}

}  // namespace tutti
