#include "runtime/run.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "runtime/tensors.h"
#include "tutti/error.h"

namespace tutti {
namespace {

using Clock = std::chrono::steady_clock;

/// Most waits within a run are shorter than going to sleep and being woken.
constexpr auto kSpin = std::chrono::microseconds(200);

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

std::shared_ptr<const Failure> failure_of(const std::string& doing, const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string what = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  return std::make_shared<Failure>(
      Failure{doing + " failed: " + what, dynamic_cast<const OutOfMemoryError*>(&error) != nullptr});
}

std::shared_ptr<const Failure> passed_on(std::shared_ptr<const Failure> failure) {
  if (failure->is_old) return failure;
  return std::make_shared<Failure>(Failure{
      .cause = "an earlier error left a tensor without a value, and it is still in use. Assign it a new one, or load a "
               "checkpoint. That error was: " +
               failure->cause,
      .is_old = true});
}

}  // namespace

Program::Program(Plan planned)
    : plan(std::move(planned)),
      uses(plan.program.values.size()),
      input_of(owners_of(plan.program, plan.program.inputs, plan.input_layouts)) {
  for (const Node& node : plan.program.nodes) {
    kernels.push_back(kernel_for(plan.program, node));
    for (const ValueId input : node.inputs) ++uses[input];
  }
  for (const ValueId output : plan.program.outputs) ++uses[output];
}

Run::Run(std::shared_ptr<const Program> program, Launch launch)
    : program_(std::move(program)),
      launch_(std::move(launch)),
      slots_(program_->uses.size()),
      uses_left_(program_->uses.size()),
      clobbered_(launch_.inputs.size()),
      lanes_(program_->plan.streams.size()) {}

void Run::fail(std::shared_ptr<const Failure> failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = std::move(failure);
  failed_ = true;
}

void Run::bind(const std::shared_ptr<const Failure>& earlier) {
  if (earlier) fail(earlier);
  for (size_t value = 0; value < slots_.size(); ++value) {
    uses_left_[value].store(program_->uses[value], std::memory_order_relaxed);
  }
  std::vector<bool> is_fallback(launch_.inputs.size());
  for (const Launch::Output& output : launch_.outputs) {
    if (output.replaces >= 0) is_fallback[output.replaces] = true;
  }
  const Plan& plan = program_->plan;
  auto first_part = plan.program.inputs.begin();
  for (size_t i = 0; i < launch_.inputs.size(); ++i) {
    Resident& resident = *launch_.inputs[i].resident;
    if (auto failure = resident.failure()) {
      fail(passed_on(std::move(failure)));
    } else {
      try {
        auto part = first_part;
        for (at::Tensor& tensor : resident.parts(plan.input_layouts[i], plan.joined[i]))
          slots_[*part++] = std::move(tensor);
        if (launch_.inputs[i].donated && !is_fallback[i]) resident.release();
      } catch (const std::exception& error) {
        fail(failure_of("moving a tensor", error));
      }
    }
    first_part += std::ssize(plan.input_layouts[i].shares);
  }
}

void Run::wait(const Step::Wait& until, Lane& lane) {
  const auto reached = [&] { return lanes_[until.device].done >= until.count; };
  if (reached()) return;
  lane.waiting = true;
  const auto start = Clock::now();
  while (!reached() && Clock::now() - start < kSpin) std::this_thread::yield();
  if (!reached()) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    progressed_.wait(lock, reached);
    --sleepers_;
  }
  lane.busy_seconds -= seconds_since(start);
  lane.waiting = false;
}

void Run::run_step(int index, Lane& lane, Device& device) {
  const Node& node = program_->plan.program.nodes[index];
  const Step& step = program_->plan.steps[index];
  c10::SmallVector<at::Tensor, 16> inputs;
  for (const ValueId input : node.inputs) {
    inputs.push_back(slots_[input]);
    if (--uses_left_[input] == 0) slots_[input].reset();
  }
  if (!std::ranges::all_of(inputs, &at::Tensor::defined)) return;

  c10::SmallVector<at::Tensor, 8> outputs(node.outputs.size());
  for (size_t i = 0; i < step.reuses.size() && !failed_; ++i) {
    if (step.reuses[i].operand < 0) continue;
    outputs[i] = inputs[step.reuses[i].operand];
    if (const int input = program_->input_of[step.reuses[i].root]; input >= 0) clobbered_[input] = true;
  }
  try {
    program_->kernels[index](
        {device, {inputs.data(), inputs.size()}, {outputs.data(), outputs.size()}, launch_.numbers});
  } catch (const std::exception& error) {
    return fail(failure_of(node.op + " on " + device.name(), error));
  }

  lane.flops += step.flops;
  if (step.unsplit) lane.unsplit.push_back(index);
  if (step.sender >= 0) lane.bytes_from[step.sender] += inputs.front().numel() * inputs.front().element_size();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ValueId output = node.outputs[i];
    if (output != kNoValue && program_->uses[output] > 0) slots_[output] = std::move(outputs[i]);
  }
}

void Run::execute(int index, Device& device, const std::shared_ptr<const Failure>& earlier) {
  std::call_once(bound_, [&] { bind(earlier); });
  Lane& lane = lanes_[index];
  lane.bytes_from.resize(lanes_.size());
  const auto start = Clock::now();
  for (const int node : program_->plan.streams[index]) {
    for (const Step::Wait& until : program_->plan.steps[node].waits) wait(until, lane);
    run_step(node, lane, device);
    ++lane.done;
    if (sleepers_ > 0 && program_->plan.steps[node].awaited) {
      const std::scoped_lock lock(mutex_);
      progressed_.notify_all();
    }
  }
  lane.busy_seconds += seconds_since(start);
}

bool Run::fall_back(const Launch::Output& output) {
  try {
    const Type& type = output.resident->type();
    at::Tensor before;
    if (output.replaces >= 0 && !clobbered_[output.replaces]) {
      before = launch_.inputs[output.replaces].resident->whole().clone();
    } else if (output.follows >= 0) {
      before = launch_.outputs[output.follows].resident->whole().clone();
    } else if (output.filled_with) {
      before = at::full(type.shape, to_aten(*output.filled_with), to_aten(type.dtype));
    } else {
      return false;
    }
    output.resident->set(Layout{}, {std::move(before)});
    return true;
  } catch (const std::exception&) {
    // The old value had failed too, or there is no room for it. The failure that is reported covers this one.
    return false;
  }
}

std::shared_ptr<const Failure> Run::finish() {
  const Plan& plan = program_->plan;
  auto part = plan.program.outputs.begin();
  for (size_t i = 0; i < launch_.outputs.size(); ++i) {
    const Launch::Output& output = launch_.outputs[i];
    std::vector<at::Tensor> parts(plan.output_layouts[i].shares.size());
    for (at::Tensor& tensor : parts) tensor = std::move(slots_[*part++]);
    const bool computed = std::ranges::all_of(parts, &at::Tensor::defined);
    if (failure_ && (!computed || output.is_update) && fall_back(output)) continue;
    if (computed) {
      output.resident->set(plan.output_layouts[i], std::move(parts));
    } else {
      output.resident->fail(failure_);
    }
  }
  slots_.clear();
  launch_.inputs.clear();
  launch_.outputs.clear();
  return failure_;
}

void Run::count(Stats& stats) const {
  ++stats.graphs_run;
  for (size_t device = 0; device < lanes_.size(); ++device) {
    const Lane& lane = lanes_[device];
    stats.devices[device].flops += lane.flops;
    stats.devices[device].busy_seconds += lane.busy_seconds;
    for (size_t from = 0; from < lanes_.size(); ++from) stats.devices[from].bytes_sent += lane.bytes_from[from];
    for (const int node : lane.unsplit) ++stats.unsplit_ops[program_->plan.program.nodes[node].op];
  }
}

int64_t Run::steps_done() const {
  int64_t total = 0;
  for (const Lane& lane : lanes_) total += lane.done;
  return total;
}

std::string Run::activity(int device) const {
  const std::vector<int>& stream = program_->plan.streams[device];
  const int done = lanes_[device].done;
  if (done == std::ssize(stream)) return "has finished";
  return (lanes_[device].waiting ? "waits for another device before " : "is running ") +
         program_->plan.program.nodes[stream[done]].op;
}

}  // namespace tutti
