#include "backend/autograd_state.h"

#include <torch/csrc/autograd/graph_task.h>

namespace tutti {

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() != -1; }

bool is_parameter(const at::TensorBase& tensor) {
  return tensor.requires_grad() && (tensor.is_view() ? tensor._base() : tensor).is_leaf();
}

}  // namespace tutti
