// How ops and writes get onto the tape.
#include <c10/core/GradMode.h>

#include <utility>

#include "backend/trace/autograd_state.h"
#include "backend/trace/recorder.h"

namespace tutti {

Recording::Recording(Tape& tape, FlushPolicy& policy, ThreadState& thread)
    : tape_(tape),
      policy_(policy),
      thread_(thread),
      in_backward_(in_backward_pass()),
      sequence_(autograd_sequence(in_backward_)) {
  if (in_backward_) {
    thread_.turn_to(SectionKind::kBackward);
    thread_.in_forward = false;
  } else if (thread_.section->kind == SectionKind::kBackward) {
    thread_.turn_to(SectionKind::kAfterBackward);
  }
}

c10::SmallVector<ValueRef, 2> Recording::append(PendingOp op) {
  for (const auto& type : op.call->results) {
    op.outputs.push_back(type ? std::make_shared<Value>(Value{.type = {op.call, &*type}, .is_gradient = in_backward_})
                              : nullptr);
  }
  op.section = in_step() ? thread_.step : thread_.section;
  op.in_backward = in_backward_;
  op.sequence = sequence_;
  policy_.note_op(std::this_thread::get_id());
  auto outputs = op.outputs;
  tape_.append(std::move(op));
  if (in_backward_) tape_.mark_boundary();
  return outputs;
}

ValueRef Recording::emit(const char* op, std::initializer_list<Arg> args, std::initializer_list<ValueRef> inputs,
                         const Type& result, std::optional<Number> number) {
  PendingOp pending{.call = own_call(op, args, result), .inputs = inputs};
  if (number) pending.numbers.push_back(*number);
  return append(std::move(pending)).front();
}

void Recording::store(StorageHandle& handle, ValueRef value, bool computed) {
  if (handle.value && !value->buffer && handle.value->serial < value->serial &&
      handle.value->type->bytes() == value->type->bytes()) {
    // A constant fails only with its step, so elsewhere the old value can be freed at once.
    if (computed || in_step()) value->predecessor = handle.value;
    value->is_gradient = value->is_gradient || handle.value->is_gradient;
    if (computed && (thread_.is_after_backward() || in_step()) && !in_backward_ && !c10::GradMode::is_enabled()) {
      value->is_update = true;
      policy_.note_update();
      tape_.mark_boundary();
    }
  }
  value->in_storage = true;
  if (handle.pin != kUnpinned) value->pin = handle.pin;
  handle.value = std::move(value);
}

}  // namespace tutti
