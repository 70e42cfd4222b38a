#include "runtime/run.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "runtime/remote/exchange.h"

namespace tutti {
namespace {

/// An accelerator's stream gets a fence at least this often, so that a stall or a late error can be placed.
constexpr int kStepsBetweenFences = 16;
/// How often its worker looks which of them have been passed.
constexpr int kStepsBetweenLooks = 4;

Failure passed_on(const Failure& failure) {
  if (failure.is_old) return failure;
  return {.cause =
              "an earlier error left a tensor without a value, and it is still in use. Assign it a new one, or load a "
              "checkpoint. That error was: " +
              failure.cause,
          .is_old = true};
}

}  // namespace

Run::Run(std::shared_ptr<const Program> program, Launch launch, std::shared_ptr<Hardware> hardware)
    : program_(std::move(program)),
      launch_(std::move(launch)),
      hardware_(std::move(hardware)),
      shared_memory_(hardware_->machine().shared_memory),
      slots_(program_ ? program_->uses.size() : 0),
      uses_left_(slots_.size()),
      clobbered_(program_ ? plan().input_layouts.size() : launch_.inputs.size()),
      spared_(launch_.inputs.size()),
      lanes_(hardware_->size()),
      marks_(program_ && !shared_memory_ ? program_->kernels.size() : 0),
      trials_(program_ ? program_->sampled.size() : 0) {
  for (Lane& lane : lanes_) lane.bytes_from.resize(lanes_.size());
  if (program_) record_.spans.resize(program_->kernels.size());
  if (launch_.refusal) fail(*launch_.refusal);
  if (!shared_memory_) spare_small_buffers();
  if (program_ && program_->routes) exchange_ = std::make_shared<Exchange>(plan(), *program_->routes, *hardware_);
}

/// Running statistics and totals change in the middle of a step, when any later allocation may yet fail. Their old
/// values are what training goes on from, and the room that plans leave free is enough to keep the small ones.
void Run::spare_small_buffers() {
  constexpr int64_t kSmallBytes = 16384;
  constexpr int64_t kSpareShare = 256;
  int64_t room = std::ranges::min(hardware_->machine().devices, {}, &Machine::Device::memory).memory / kSpareShare;
  for (const Launch::Output& output : launch_.outputs) {
    const int64_t bytes = output.resident->type().bytes();
    if (output.is_update || output.replaces < 0 || bytes > std::min(kSmallBytes, room)) continue;
    spared_[output.replaces] = true;
    room -= bytes;
  }
}

void Run::note_moving(std::shared_ptr<Resident> resident) {
  if (shared_memory_) return;
  const std::scoped_lock lock(mutex_);
  std::swap(moving_, resident);
}

void Run::bind_input(size_t index, std::span<const ValueId> parts, bool is_fallback) {
  Resident& resident = *launch_.inputs[index].resident;
  inputs_bound_.fetch_add(1, std::memory_order_relaxed);
  if (const auto failure = resident.failure()) return fail(passed_on(*failure));
  try {
    std::vector<at::Tensor> tensors = resident.parts(plan().input_layouts[index], hardware_, plan().joined[index]);
    const bool is_given = launch_.inputs[index].donated && !is_fallback;
    if (!is_given && !shared_memory_) borrowed_.insert(borrowed_.end(), tensors.begin(), tensors.end());
    for (size_t i = 0; i < parts.size(); ++i) {
      if (program_->uses[parts[i]] > 0) slots_[parts[i]] = std::move(tensors[i]);
    }
    if (is_given) resident.release();
  } catch (const std::exception& error) {
    fail_to_move(index, error);
  }
}

void Run::bind_host_inputs() {
  for (size_t value = 0; value < slots_.size(); ++value) {
    uses_left_[value].store(program_->uses[value], std::memory_order_relaxed);
  }
  std::span parts(plan().program.inputs);
  for (size_t i = 0; i < launch_.inputs.size(); ++i) {
    if (plan().input_layouts[i].on_host()) bind_input(i, parts.first(1), true);
    parts = parts.subspan(plan().input_layouts[i].shares.size());
  }
  for (const int node : plan().host_stream) run_node(node);
}

void Run::bind(const FailureRef& earlier) {
  if (earlier) fail(*earlier);
  bound_at_ = Clock::now();
  std::call_once(host_bound_, [&] { bind_host_inputs(); });
  std::vector<bool> is_fallback(launch_.inputs.size());
  for (const Launch::Output& output : launch_.outputs) {
    if (output.replaces >= 0) is_fallback[output.replaces] = true;
  }
  // All that must move leave their devices before any arrives, so that moving takes no extra room.
  for (size_t i = 0; i < launch_.inputs.size() && !shared_memory_; ++i) {
    Resident& resident = *launch_.inputs[i].resident;
    try {
      if (resident.failure() || resident.is_at(plan().input_layouts[i], *hardware_)) continue;
      note_moving(launch_.inputs[i].resident);
      resident.move_to_host(endless_patience);
      ++inputs_bound_;
    } catch (const std::exception& error) {
      fail_to_move(i, error);
    }
  }
  std::span parts(plan().program.inputs);
  for (size_t i = 0; i < launch_.inputs.size(); ++i) {
    const Layout& layout = plan().input_layouts[i];
    note_moving(launch_.inputs[i].resident);
    if (!layout.on_host())
      bind_input(i, parts.first(layout.shares.size()), is_fallback[i]);
    else if (launch_.inputs[i].donated && !is_fallback[i])
      launch_.inputs[i].resident->release();
    parts = parts.subspan(layout.shares.size());
  }
  note_moving(nullptr);
}

void Run::wait(const Step::Wait& until, Lane& lane) {
  const auto reached = [&] { return lanes_[until.device].done >= until.count; };
  if (reached()) return;
  lane.waits_for = until.device;
  crew_.help_until(reached);
  lane.waits_for = -1;
}

bool Run::overwrites_for_good(int index) const {
  return std::ranges::any_of(plan().steps[index].reuses, [&](const Step::Reuse& reuse) {
    return reuse.operand >= 0 && program_->input_of[reuse.root] >= 0 && !spared_[program_->input_of[reuse.root]];
  });
}

void Run::run_node(int index) {
  if (exchange_ && program_->routes->ways[index] == Routes::Way::kIn) return across([&] { receive(index); });
  const Node& node = plan().program.nodes[index];
  const Step& step = plan().steps[index];
  c10::SmallVector<at::Tensor, 16> inputs;
  for (const ValueId input : node.inputs) {
    inputs.push_back(slots_[input]);
    if (--uses_left_[input] == 0) slots_[input].reset();
  }
  if (node.outputs.empty() || !std::ranges::all_of(inputs, &at::Tensor::defined)) return;
  if (abandoned_) return fail({"its pool was given up before it had finished."});

  c10::SmallVector<at::Tensor, 8> outputs(node.outputs.size());
  const auto overwrites_input = [&](const Step::Reuse& reuse) {
    return reuse.operand >= 0 && program_->input_of[reuse.root] >= 0;
  };
  const auto is_spared = [&](const Step::Reuse& reuse) {
    return overwrites_input(reuse) && spared_[program_->input_of[reuse.root]];
  };
  if (!shared_memory_ && overwrites_for_good(index)) settle_checks();
  const bool failed = failed_;
  for (size_t i = 0; i < step.reuses.size(); ++i) {
    if (step.reuses[i].operand < 0 || is_spared(step.reuses[i]) || (failed && overwrites_input(step.reuses[i])))
      continue;
    outputs[i] = inputs[step.reuses[i].operand];
    if (overwrites_input(step.reuses[i])) clobbered_[program_->input_of[step.reuses[i].root]] = true;
  }
  Device* const device = node.device == kHost ? nullptr : &hardware_->device(node.device);
  try {
    if (const Kernel& kernel = program_->kernels[index]) {
      kernel(
          {device, {inputs.data(), inputs.size()}, {outputs.data(), outputs.size()}, launch_.numbers, checks_, index});
    } else {
      transfer(index, inputs.front(), outputs.front());
    }
  } catch (const std::exception& error) {
    return fail_at(index, error);
  }
  if (device != nullptr) lanes_[node.device].flops += node.flops;
  if (node.work == Work::kUnruled) lanes_[node.device].unsplit.push_back(index);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ValueId output = node.outputs[i];
    if (output != kNoValue && program_->uses[output] > 0) slots_[output] = std::move(outputs[i]);
  }
}

/// A failed device no longer says which of its fences it had passed, so that has to be noted beforehand.
void Run::note_sound_steps(int device, int until) {
  Lane& lane = lanes_[device];
  for (; lane.searched < until; ++lane.searched) {
    const int index = plan().streams[device][lane.searched];
    if (!program_->kernels[index] || !marks_[index].done) continue;
    if (!marks_[index].done.passed()) return;
    lane.sound = lane.searched + 1;
  }
}

void Run::take_step(int device) {
  Lane& lane = lanes_[device];
  const int position = lane.done.load(std::memory_order_relaxed);
  const int index = plan().streams[device][position];
  const Step& step = plan().steps[index];
  if (exchange_) across([&] { send_directly(device, index); });
  for (const Step::Wait& until : step.waits) {
    if (hardware_->is_local(until.device)) wait(until, lane);
  }
  if (exchange_) across([&] { await_machines(index); });
  const auto begin = Clock::now();
  if (shared_memory_) {
    run_node(index);
  } else {
    // Whatever fails, the step counts as done, so that no other worker waits for it for ever.
    try {
      const Device& own = hardware_->device(device);
      const bool on_own_stream = program_->kernels[index] || plan().program.nodes[index].outputs.empty();
      for (size_t i = 0; i < step.fences.size() && on_own_stream; ++i) own.await(marks_[step.fences[i]].done);
      run_node(index);
      // After a failure, a fence also shows at once whether the device is lost.
      if (on_own_stream && (step.fenced || failed_ || position % kStepsBetweenFences == 0)) {
        marks_[index].done = own.mark();
      }
      if (position % kStepsBetweenLooks == 0) note_sound_steps(device, position - kStepsBetweenFences);
    } catch (const std::exception& error) {
      lose_device(device, error);
    }
  }
  if (exchange_) {
    across([&] {
      send_results(index);
      vote_if_due(device, position + 1);
    });
  }
  const auto end = Clock::now();
  record_.spans[index] = {std::chrono::duration<double>(begin - start_).count(),
                          std::chrono::duration<double>(end - start_).count()};
  lane.busy_seconds += std::chrono::duration<double>(end - begin).count();
  ++lane.done;
  if (step.awaited) crew_.wake();
}

void Run::prefetch(int device) {
  if (!program_ || shared_memory_ || program_->routes) return;
  for (size_t i = 0; i < launch_.inputs.size(); ++i) {
    const Resident& resident = *launch_.inputs[i].resident;
    const Layout& layout = plan().input_layouts[i];
    if (layout.on_host() && !(resident.ready() && resident.is_at(layout, *hardware_))) return;
  }
  std::call_once(host_bound_, [&] { bind_host_inputs(); });
  const std::vector<int>& stream = plan().streams[device];
  for (int next = lanes_[device].done; next < std::ssize(stream) && !plan().recipe.frugal; ++next) {
    if (plan().program.nodes[stream[next]].op != ops::kTransfer || plan().steps[stream[next]].sender != kHost) break;
    take_step(device);
  }
}

/// A device that the plan leaves out stays out.
void Run::work_in_crew(int device) {
  const std::vector<int>& stream = plan().streams[device];
  if (stream.empty()) return;
  std::optional<kernels::Crew::Membership> membership;
  if (program_->working_devices > 1) membership.emplace(crew_);
  while (lanes_[device].done < std::ssize(stream)) take_step(device);
  ++devices_finished_;
  crew_.wake();
  crew_.help_until([&] { return devices_finished_ == program_->working_devices; });
}

void Run::execute_alone(const FailureRef& earlier) {
  hardware_->device(0).stand_in([&] {
    bind(earlier);
    for (const Node& node : plan().program.nodes) {
      if (node.device != kHost) hardware_->device(node.device).visit([&] { take_step(node.device); });
    }
  });
}

void Run::execute(int device, const FailureRef& earlier) {
  if (!program_) return;
  std::call_once(bound_, [&] {
    launch_.assignment ? bind_assignment() : bind(earlier);
    if (exchange_) across([&] { begin_exchange(); });
  });
  if (exchange_) across([&] { begin_lane(device); });
  Lane& lane = lanes_[device];
  const std::vector<int>& stream = plan().streams[device];
  if (shared_memory_) return work_in_crew(device);
  while (lane.done < std::ssize(stream)) take_step(device);
  if (exchange_) across([&] { end_lane(device); });
  try {
    const Device& own = hardware_->device(device);
    for (const int index : plan().unawaited[device]) own.await(marks_[index].done);
    lane.end = own.mark();
    lane.has_end = true;
  } catch (const std::exception& error) {
    lose_device(device, error);
  }
}

bool Run::drain(int device, double seconds) {
  Lane& lane = lanes_[device];
  const auto start = Clock::now();
  try {
    const bool over = lane.end.wait(seconds);
    if (lane.end) lane.busy_seconds += std::chrono::duration<double>(Clock::now() - start).count();
    if (!over) note_sound_steps(device, lane.done);
    return over;
  } catch (const std::exception& error) {
    lose_device(device, error);
    return true;
  }
}

}  // namespace tutti
