#include "backend/trace/autograd_state.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <utility>

namespace tutti {

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() != -1; }

int64_t autograd_sequence(bool in_backward) {
  if (!in_backward) return static_cast<int64_t>(at::sequence_number::peek()) - 1;
  // A node that only stores a gradient has the largest number, which is -1 here.
  const auto node = torch::autograd::get_current_node();
  return node ? static_cast<int64_t>(node->sequence_nr()) : -1;
}

void keep_backward_on_this_thread() {
  constinit thread_local bool done = false;
  if (!std::exchange(done, true)) c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

bool is_parameter(const at::TensorBase& tensor) {
  return tensor.requires_grad() && (tensor.is_view() ? tensor._base() : tensor).is_leaf();
}

}  // namespace tutti
