#include "backend/trace/recorder.h"

#include <ATen/core/TensorBody.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "backend/trace/autograd_state.h"
#include "backend/trace/host_reads.h"
#include "backend/trace/launch.h"
#include "backend/trace/loading.h"
#include "backend/trace/note_launch.h"
#include "runtime/host.h"

namespace tutti {
namespace {

/// Activations below this fraction of a device's memory are not worth computing twice.
constexpr int64_t kNegligibleFraction = 32;

}  // namespace

Recorder& Recorder::get() {
  Context& context = Context::get();
  static auto* const recorder = new Recorder(context);
  return *recorder;
}

void Recorder::launch(std::vector<PendingOp> ops, const char* why) {
  if (tape_.size() == 0) {
    policy_.clear_backlog();
    policy_.clear_updates();
  }
  if (ops.empty()) return;
  if (context_.config().debug >= 2) std::cerr << "tutti: launching " << ops.size() << " nodes, because " << why << '\n';
  note_launch(ops, why);
  Pool& pool = *context_.current_pool();
  const std::optional<double> seconds = tutti::launch(std::move(ops), pool, context_.config());
  policy_.note_launch(seconds, pool.hardware().cluster().shared_memory);
}

/// What follows must read the values that the step leaves as they were, and not be dropped with it.
void Recorder::clear_dropped_step() {
  if (policy_.take_dropped_step()) launch_all("an error has ended an optimizer's step");
}

void Recorder::launch_to_boundary(const char* why) {
  policy_.clear_backlog();
  launch(tape_.take_to_boundary(leaving(true)), why);
  if (!tape_.has_boundary()) policy_.clear_updates();
}

void Recorder::leave(Context::Lock& lock) {
  const std::optional<size_t> runs = policy_.runs_allowed();
  if (!runs) return;
  context_.unlock(lock).wait_until_at_most(*runs);
  raise_any_failure();
}

void Recorder::raise_any_failure() {
  if (std::optional<std::string> advice = journal().take_advice()) warn_later(std::move(*advice));
  deliver_warnings();
  Context::Lock lock = context_.lock();
  const std::shared_ptr<Author> author = threads_.author_with_news();
  if (!author) return;
  // A thread may be joined, and its result read, a moment before it is known to have ended.
  const FailureRef known = author != threads_.own().author ? failure_read_ : nullptr;
  // What was recorded before the user could know of the error is dealt with under it, so that the next step is clean.
  launch_all("an error is being reported");
  context_.unlock(lock).wait_until_at_most(0);
  if (const FailureRef failure = author->hear(); failure && failure != known) failure->raise();
}

void Recorder::before_tracked_op(ThreadState& thread, std::span<const at::Tensor* const> operands) {
  if (thread.is_after_backward() && policy_.flushes_before_forward(tape_.size()))
    launch_to_boundary("a new forward pass begins");
  keep_backward_on_this_thread();
  thread.turn_to(SectionKind::kOrdinary);
  thread.in_forward = true;
  threads_.note_forward_pass(thread);
  // Plans place and shard only the parameters that are inputs.
  const auto is_pending_parameter = [](const at::Tensor* operand) {
    const ValueRef& value = storage_handle_of(operand->storage()).value;
    return value && !value->buffer && is_parameter(*operand);
  };
  if (std::ranges::any_of(operands, is_pending_parameter)) launch_all("a changed parameter is used");
}

void Recorder::record(std::span<const at::Tensor* const> operands, c10::function_ref<void(Recording&)> body) {
  Context::Lock lock = context_.start_and_lock();
  clear_dropped_step();
  Recording recording(tape_, policy_, threads_.own());
  const bool is_tracked = !recording.in_backward_ && c10::GradMode::is_enabled() &&
                          std::ranges::any_of(operands, &at::Tensor::requires_grad);
  if (is_tracked) before_tracked_op(recording.thread_, operands);
  const size_t first = tape_.size();
  body(recording);
  if (is_tracked) tape_.mark_tracked(first);
  journal().recorded(recording.thread_.in_forward);
  if (FlushPolicy::flushes_after_op(tape_.size())) launch(tape_.take_all(leaving(false)), "too many ops are pending");
  leave(lock);
}

bool Recorder::has_room_for_backward(std::span<const ValueRef> values) {
  Pool& pool = *context_.current_pool();
  const Cluster& cluster = pool.hardware().cluster();
  const auto [activations, parameters, largest] = tape_.footprint_for(values);
  const int64_t memory = std::ranges::min(cluster.devices, {}, &Cluster::Device::memory).memory;
  const int64_t devices =
      context_.config().strategy == Strategy::kSingle && !cluster.shared_memory ? 1 : cluster.size();
  if (parameters == 0 || activations / devices < memory / kNegligibleFraction) return true;
  // The weights and two moments, their gradients, a weight in transit, and the activations with their gradients.
  const int64_t state = std::max(std::ranges::max(pool.memory_tracker().bytes()), 3 * parameters / devices);
  return state + (parameters + 2 * activations) / devices + 2 * largest <= memory;
}

void Recorder::launch_for(std::span<const ValueRef> values) {
  // Without an optimizer hook, this keeps a step whose loss is read afterwards in one graph.
  if (policy_.has_pending_updates()) launch_to_boundary("a value is read after an update");
  // Launched without its backward pass, a forward pass would have to keep all its activations.
  if (!in_backward_pass() && tape_.needs_finished_forward(values)) {
    const char* const why = "a value is read after a backward pass";
    tape_.has_unfinished_forward() ? launch_to_boundary(why) : launch_all(why);
  }
  const auto preview = [&](const char* why) {
    launch(tape_.copy_for(values, std::make_shared<Section>(threads_.own().author)), why);
  };
  if (tape_.needs_any(values, leaving(false))) return preview("a value is read from another thread's step");
  if (tape_.needs_any(values, leaving(true)))
    return launch(tape_.take_all(leaving(false)), "a value is read from another thread's update");
  if (threads_.own().in_forward && !has_room_for_backward(values))
    return preview("a value is read, and there is no room to keep what backward will need");
  // A running total that is not read would otherwise keep every batch that the loop reads something else from.
  if (policy_.has_searched_too_much() || FlushPolicy::holds_too_much(tape_.held_bytes())) {
    return launch_all("a value is read and much is pending");
  }
  std::vector<PendingOp> ops = tape_.take_for(values);
  policy_.note_read(tape_.size());
  if (context_.config().strategy == Strategy::kAuto && run_on_host(ops, *context_.current_pool())) ops.clear();
  launch(std::move(ops), "a value is read");
}

std::vector<ValueRef> Recorder::compute(c10::function_ref<std::vector<ValueRef>()> choose) {
  Context::Lock lock = context_.start_and_lock();
  clear_dropped_step();
  std::vector<ValueRef> values = choose();
  if (std::ranges::any_of(values, [](const ValueRef& value) { return !value->buffer && !value->preview; }))
    launch_for(values);
  for (ValueRef& value : values) {
    if (!value->buffer) value = value->preview;
  }
  const std::shared_ptr<Author> reader = threads_.own().author;
  const Context::Waiter waiter = context_.unlock(lock);
  journal().read_at(host().line);
  for (const ValueRef& value : values) {
    waiter.pool->executor().wait_for(*value->buffer, waiter.timeout);
    // The thread whose op was dropped may never read anything again.
    if (NoticeRef notice = value->buffer->staleness()) reader->tell(std::move(notice));
  }
  if (!values.empty()) raise_any_failure();
  for (const ValueRef& value : values) {
    if (FailureRef failure = value->buffer->failure()) {
      const Context::Lock again = context_.lock();
      failure_read_ = std::move(failure);
    }
  }
  return values;
}

bool Recorder::flushes_at_upload() {
  const size_t recorded = tape_.size();
  if (policy_.must_flush_at_upload(recorded)) return true;
  if (!policy_.may_flush_at_upload(recorded, std::this_thread::get_id()) || in_backward_pass()) return false;
  const ThreadState& thread = threads_.own();
  if (thread.step) return false;
  if (!thread.in_forward) return true;
  // A forward pass is not interrupted, unless it is one of many that were dropped without a backward pass.
  if (!policy_.is_sweep_due(recorded)) return false;
  tape_.drop_dead_ops();
  return policy_.note_sweep(recorded, tape_.size());
}

void Recorder::before_upload(int64_t bytes) {
  Context::Lock lock = context_.lock();
  Pool* const pool = context_.current_pool();
  journal().uploading(pool != nullptr && pool->executor().idle());
  if (flushes_at_upload()) launch_all("much is pending and more is uploaded");
  policy_.note_upload(bytes);
  leave(lock);
}

void Recorder::after_upload(const at::Tensor& tensor) {
  if (std::cmp_less(tensor.nbytes(), FlushPolicy::kLeastSentAhead)) return;
  Context::Lock lock = context_.lock();
  Pool* const pool = context_.current_pool();
  const StorageHandle& handle = storage_handle_of(tensor.storage());
  Value* const value = handle.value.get();
  const bool waits = pool != nullptr && value->buffer && !value->entry && handle.pin == kUnpinned;
  if (waits && policy_.sends_ahead() && send_ahead(*value, *pool, context_.config())) policy_.note_sent_ahead();
  leave(lock);
}

void Recorder::flush(const char* why) {
  Context::Lock lock = context_.lock();
  if (context_.current_pool() == nullptr || threads_.own().step) return;
  launch_all(why);
  leave(lock);
}

std::shared_ptr<Section> Recorder::new_step() {
  const Context::Lock lock = context_.lock();
  if (context_.current_pool() == nullptr || threads_.own().step) return nullptr;
  return std::make_shared<Section>(threads_.own().author, SectionKind::kStep);
}

void Recorder::set_step(std::shared_ptr<Section> step) {
  const Context::Lock lock = context_.lock();
  threads_.own().step = std::move(step);
}

void Recorder::end_step(Section& step, bool is_complete) {
  const Context::Lock lock = context_.lock();
  threads_.own().step.reset();
  step.is_open = false;
  if (is_complete) return;
  step.is_dropped = true;
  policy_.note_dropped_step();
}

void Recorder::finish_pending(const char* why) {
  Context::Lock lock = context_.lock();
  if (context_.current_pool() == nullptr) return;
  launch(tape_.take_all(leaving(false)), why);
  context_.unlock(lock).wait_until_at_most(0);
}

void Recorder::synchronize() {
  finish_pending("of synchronize()");
  raise_any_failure();
}

}  // namespace tutti
