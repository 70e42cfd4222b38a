// The public functions, and those for language bindings.
#include "backend/api/hooks.h"
#include "backend/device/context.h"
#include "backend/trace/access.h"
#include "backend/trace/autograd_state.h"
#include "backend/trace/recorder.h"
#include "backend/trace/step_logger.h"
#include "backend/trace/threads.h"
#include "observe/explain.h"
#include "observe/journal.h"
#include "tutti/tutti.h"

namespace tutti {

c10::Device device() { return {c10::kPrivateUse1, 0}; }

void configure(const Settings& settings) { Context::get().configure(settings); }

void synchronize() { Recorder::get().synchronize(); }

Stats stats() { return Context::get().idle_pool()->executor().stats(); }

void reset_stats() { Context::get().idle_pool()->executor().reset_stats(); }

at::Tensor place(const at::Tensor& tensor, std::optional<int> index) {
  const int devices = Context::get().pool()->hardware().size();
  if (index && (*index < 0 || *index >= devices)) {
    throw Error("place() was given device " + std::to_string(*index) + ", but the pool has only 0 to " +
                std::to_string(devices - 1) + ". Set TUTTI_DEVICES for a larger one.");
  }
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested())
    throw Error("place() takes only dense tensors.");
  at::Tensor moved = tensor.is_privateuseone() ? tensor : tensor.to(device());
  Recorder::get().record({}, [&](Recording& recording) { pin(recording, moved, index.value_or(kUnpinned)); });
  return moved;
}

std::string explain() {
  const std::shared_ptr<Pool> pool = Context::get().idle_pool();
  const std::optional<StepRecord> step = pool->last_step();
  return step ? explain(*step, pool->hardware().cluster()) : "Nothing has run on this pool yet.\n";
}

OptimizerStep::OptimizerStep() : section_(in_forked_child() ? nullptr : Recorder::get().new_step()) {}

void OptimizerStep::enter() const { Recorder::get().set_step(section_); }

void OptimizerStep::leave() const { Recorder::get().set_step(nullptr); }

void OptimizerStep::end(bool is_complete) const { Recorder::get().end_step(*section_, is_complete); }

bool OptimizerStep::is_applied() const { return section_->is_applied; }

bool OptimizerStep::is_dropped() const { return section_->is_dropped; }

void before_flags_change() {
  if (!in_forked_child()) Recorder::get().finish_pending("one of PyTorch's flags changes");
}

void thread_ends() { Threads::end_own(); }

void optimizer_stepped() {
  // A forked child may well train on its CPU.
  if (in_forked_child()) return;
  Recorder::get().flush("an optimizer has stepped");
  const Context::Lock lock = Context::get().lock();
  if (StepLogger* logger = StepLogger::current()) logger->optimizer_stepped();
}

void shut_down() { Context::shut_down(); }

std::vector<std::string> device_names() {
  const std::shared_ptr<Pool> pool = Context::get().pool();
  std::vector<std::string> names;
  for (const Cluster::Device& each : pool->hardware().cluster().devices) names.push_back(each.name);
  return names;
}

bool has_launched() { return journal().has_launched(); }

bool in_backward() { return in_backward_pass(); }

bool in_bad_fork() { return in_forked_child(); }

}  // namespace tutti
