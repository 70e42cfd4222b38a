// A run's transfers between machines.
//
// A value that was not computed crosses as zeros, so that nobody waits for it, and its transfer counts as tainted.
// Rank 0 drops what depends on that, once it has every machine's outcome.
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "devices/remote/workers.h"
#include "runtime/remote/exchange.h"
#include "runtime/run.h"
#include "runtime/tensors.h"

namespace tutti {

using Way = Routes::Way;

void Run::begin_exchange() {
  if (!launch_.assignment) send_orders();
  const Graph& graph = plan().program;
  // In the order in which they are needed.
  for (const int parcel : program_->routes->parcels) {
    const ValueId value = graph.nodes[parcel].inputs.front();
    const bool is_made = program_->input_of[value] >= 0 || plan().steps[parcel].sender == kHost;
    if (program_->routes->ways[parcel] == Way::kOut && is_made) send(parcel);
  }
}

void Run::begin_lane(int device) {
  for (const int parcel : program_->routes->parcels) {
    if (plan().program.nodes[parcel].device != device || plan().recipe.frugal) continue;
    if (exchange_->direct_way(parcel) == nullptr) exchange_->expect(parcel);
  }
  vote_if_due(device, 0);
}

void Run::vote_if_due(int device, int count) {
  exchange_->vote_if_due(device, count, [&] {
    settle_checks();
    return failed_.load();
  });
}

/// Dense in its type's order, or undefined. Call it where the sender's memory is the current one.
at::Tensor Run::take_source(int parcel) {
  const Node& node = plan().program.nodes[parcel];
  const Type& type = plan().program.values[node.outputs.front()];
  const at::Tensor tensor = slots_[node.inputs.front()];
  if (--uses_left_[node.inputs.front()] == 0) slots_[node.inputs.front()].reset();
  try {
    if (tensor.defined()) {
      TORCH_CHECK(tensor.numel() == type.numel() && tensor.nbytes() == static_cast<size_t>(type.bytes()),
                  "its source is ", to_text(type_of(tensor)));
      return in_order(tensor, type.order);
    }
  } catch (const std::exception& error) {
    fail_at(parcel, error);
  }
  const std::scoped_lock lock(mutex_);
  tainted_.push_back(parcel);
  return {};
}

void Run::send(int parcel) {
  if (exchange_->direct_way(parcel) != nullptr) return;
  const int sender = plan().steps[parcel].sender;
  at::Tensor tensor;
  if (sender != kHost && hardware_->device(sender).stream()) {
    Device& device = hardware_->device(sender);
    device.visit([&] {
      const at::Tensor source = take_source(parcel);
      const Arrival copy = source.defined() ? download(device, source, *device.stream()) : Arrival{};
      copy.done.wait();
      tensor = copy.tensor;
    });
  } else {
    tensor = take_source(parcel);
  }
  const Type& type = plan().program.values[plan().program.nodes[parcel].outputs.front()];
  exchange_->send(parcel, tensor.defined() ? tensor : empty_of(type, c10::GetCPUAllocator()).zero_());
}

/// Those that come before the node `until`, which keeps both ends of every direct link in the plan's order.
void Run::send_directly(int device, int until) {
  const std::vector<int>& parcels = program_->routes->parcels;
  for (size_t& seen = lanes_[device].parcels_seen; seen < parcels.size() && parcels[seen] < until; ++seen) {
    const int parcel = parcels[seen];
    const DirectLinks* links = plan().steps[parcel].sender == device ? exchange_->direct_way(parcel) : nullptr;
    if (links == nullptr) continue;
    hardware_->mesh()->check();
    const Node& node = plan().program.nodes[parcel];
    for (const int fence : plan().steps[parcel].fences) {
      if (plan().program.nodes[fence].op == ops::kTransfer) hardware_->device(device).await(marks_[fence].done);
    }
    at::Tensor tensor = take_source(parcel);
    if (!tensor.defined()) {
      const Type& type = plan().program.values[node.outputs.front()];
      tensor = put(hardware_->device(device), empty_of(type, c10::GetCPUAllocator()).zero_());
    }
    marks_[parcel].done = links->send(device, node.device, tensor);
  }
}

void Run::end_lane(int device) {
  send_directly(device, static_cast<int>(plan().steps.size()));
  for (const int parcel : program_->routes->parcels) {
    if (plan().steps[parcel].sender == device) hardware_->device(device).await(marks_[parcel].done);
  }
}

void Run::send_results(int index) {
  const Node& node = plan().program.nodes[index];
  for (const ValueId output : node.outputs) {
    if (output == kNoValue || program_->routes->sends[output].empty()) continue;
    // What is only passed on must have come first.
    if (program_->routes->ways[index] == Way::kIn) await_parcel(index, node.device);
    if (node.op == ops::kTransfer) hardware_->device(node.device).await(marks_[index].done);
    for (const int parcel : program_->routes->sends[output]) send(parcel);
  }
}

void Run::receive(int index) {
  const Node& node = plan().program.nodes[index];
  const int sender = plan().steps[index].sender;
  const ValueId result = node.outputs.front();
  if (sender != kHost) lanes_[node.device].bytes_from[sender] += plan().program.values[result].bytes();
  const DirectLinks* links = exchange_->direct_way(index);
  hardware_->mesh()->check();
  Arrival arrival = links != nullptr ? links->receive(sender, node.device, plan().program.values[result])
                                     : Arrival{exchange_->take(index)};
  if (links == nullptr && hardware_->device(node.device).stream()) {
    await_parcel(index, node.device);
    try {
      arrival = hardware_->link(kHost, node.device).carry(arrival.tensor, {});
    } catch (const std::exception& error) {
      return fail_at(index, error);
    }
  }
  marks_[index] = {arrival.room, arrival.done};
  if (program_->uses[result] > 0) slots_[result] = std::move(arrival.tensor);
}

void Run::await_parcel(int parcel, int device) {
  const int receiver = plan().program.nodes[parcel].device;
  lanes_[device].waits_for = hardware_->is_local(receiver) ? std::max(plan().steps[parcel].sender, 0) : receiver;
  exchange_->await(parcel);
  lanes_[device].waits_for = -1;
}

/// These take the place of the step's waits for other machines' devices.
void Run::await_machines(int index) {
  const Node& node = plan().program.nodes[index];
  for (const int fence : plan().steps[index].fences) {
    const Way way = program_->routes->ways[fence];
    // Plans that are not frugal have room for what has been sent to stay until the end.
    const bool may_stay = way == Way::kOut && node.op == ops::kRelease && !plan().recipe.frugal;
    if (way != Way::kNone && !may_stay) await_parcel(fence, node.device);
  }
  if (overwrites_for_good(index) && exchange_->has_failed_elsewhere(index)) failed_ = true;
}

}  // namespace tutti
