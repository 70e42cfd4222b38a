#include "backend/trace/step_logger.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "runtime/tensors.h"
#include "tutti/error.h"

namespace tutti {
namespace {

constexpr int64_t kMostComputedElements = int64_t{1} << 22;
constexpr int64_t kMostComputedFloats = int64_t{1} << 16;

bool is_index_or_mask(const Type& type) {
  return type.dtype == DType::kBool || type.dtype == DType::kInt || type.dtype == DType::kLong;
}

/// A check such as `isfinite(loss)` is computed from zeros, and passes. Arithmetic on zeros could give it NaN instead.
bool is_computed(const PendingOp& op, const HostTensors& made) {
  const auto is_small = [](const ValueRef& value) { return value && value->type->numel() <= kMostComputedElements; };
  const auto& name = op.call->node.op.name();
  if (!name.starts_with("aten::") && !name.starts_with("tutti::")) return false;
  if (!std::ranges::all_of(op.inputs, is_small) || !std::ranges::all_of(op.outputs, is_small)) return false;
  if (std::ranges::all_of(op.outputs, [](const ValueRef& value) { return is_index_or_mask(*value->type); }))
    return true;
  const auto is_known = [&](const ValueRef& value) {
    return value->buffer ? !value->buffer->is_blank() : made.contains(value.get());
  };
  return !op.is_tracked && !op.in_backward && std::ranges::all_of(op.inputs, is_known) &&
         std::ranges::all_of(op.outputs,
                             [](const ValueRef& value) { return value->type->numel() <= kMostComputedFloats; });
}

}  // namespace

StepLogger::~StepLogger() {
  living = nullptr;
  const auto failure = std::make_shared<const Failure>(
      Failure{"this tensor has no value, since it was made under plan(), which computes nothing. Make it again."});
  for (const std::weak_ptr<DistributedBuffer>& given : given_) {
    if (const auto buffer = given.lock()) buffer->fail(failure);
  }
}

bool StepLogger::keeps(const Type& type) {
  return type.numel() <= (is_index_or_mask(type) ? kMostComputedElements : kMostComputedFloats);
}

std::shared_ptr<DistributedBuffer> StepLogger::blank(const Type& type) {
  auto buffer = std::make_shared<DistributedBuffer>(type, Sharding::whole(kHost), 0);
  buffer->set_blank();
  given_.push_back(buffer);
  return buffer;
}

HostTensors StepLogger::compute(std::span<const PendingOp> ops) {
  const PlainDispatch plain;
  const at::DisableRecordFunctionGuard unprofiled;
  HostTensors made;
  for (const PendingOp& op : ops) {
    if (!is_computed(op, made)) continue;
    std::vector<Value*> blanks;
    for (const ValueRef& input : op.inputs) {
      if (!input->buffer && !made.contains(input.get()))
        made[blanks.emplace_back(input.get())] = zeros_of(*input->type);
    }
    try {
      run_op(op, made);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): zeros may be no valid operand, so it stays blank
    }
    for (Value* blank : blanks) made.erase(blank);
  }
  return made;
}

int StepLogger::number_of(const std::shared_ptr<DistributedBuffer>& buffer, bool is_computed) {
  const auto [entry, is_new] = known_.try_emplace(buffer.get(), Known{buffer, static_cast<int>(log_.tensors.size())});
  if (is_new) log_.tensors.push_back({buffer->type(), is_computed});
  return entry->second.number;
}

void StepLogger::add(const Key& key, const Launch& launch, bool is_tracked, const HostTensors& computed) {
  std::erase_if(known_, [](const auto& entry) { return entry.second.buffer.expired(); });
  StepLog::Launch logged{key, launch.request->problem};
  for (const Launch::Input& input : launch.inputs) logged.inputs.push_back(number_of(input.buffer, false));
  const std::unordered_set<int> inputs(logged.inputs.begin(), logged.inputs.end());
  for (const auto& [buffer, known] : known_) {
    if (!inputs.contains(known.number)) logged.others.push_back(known.number);
  }
  for (const auto& [value, tensor] : computed) {
    if (value->buffer) value->buffer->set({.tensors = {tensor}});
  }
  for (const Launch::Output& output : launch.outputs) {
    logged.outputs.push_back(number_of(output.buffer, true));
    if (!output.buffer->ready()) output.buffer->set_blank();
    given_.push_back(output.buffer);
  }
  logged.weights = launch.weights();
  if (is_tracked || launch.trains || !log_.launches.empty()) log_.launches.push_back(std::move(logged));
}

StepLog StepLogger::take_step() {
  if (launches_in_step_ > 0) log_.launches.resize(launches_in_step_);
  if (std::ranges::none_of(log_.launches, [](const StepLog::Launch& each) { return each.problem.has_backward(); })) {
    throw Error(
        "there is nothing to plan, since no backward pass was launched on tutti. Check that the model and its batch "
        "are on the device, and that the step ends with an optimizer's step, or in C++ with synchronize().");
  }
  // From the second step on, the optimizer's state is there from the start.
  std::vector<int> state;
  for (StepLog::Launch& launch : log_.launches | std::views::reverse) {
    launch.others.insert(launch.others.end(), state.begin(), state.end());
    for (const int output : launch.problem.new_state) state.push_back(launch.outputs[output]);
    for (const int output : launch.problem.copied_to_state) state.push_back(launch.outputs[output]);
  }
  return std::exchange(log_, {});
}

}  // namespace tutti
