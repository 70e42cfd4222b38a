// A run on several machines. Each does the steps of its own devices.
//
// A value that was not computed crosses as zeros, so that nobody waits for it, and its transfer counts as tainted.
// Rank 0 drops what depends on that, once it has every machine's outcome.
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "devices/remote/workers.h"
#include "runtime/remote/exchange.h"
#include "runtime/remote/flags.h"
#include "runtime/run.h"
#include "runtime/tensors.h"
#include "wire/codec.h"
#include "wire/vet.h"

namespace tutti {

using Way = Routes::Way;

/// A message that is not sent or not received would leave another machine waiting, so any error ends the pool.
void Run::across(c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    const std::string cause = hardware_->mesh()->lose(error);
    const std::scoped_lock lock(mutex_);
    failure_ = std::make_shared<const Failure>(Failure{cause, Failure::Kind::kDevice});
    failed_node_ = -1;
    failed_ = abandoned_ = all_tainted_ = true;
  }
}

void Run::send_orders() {
  Workers& workers = *hardware_->workers();
  workers.mesh().check();
  const std::vector<int>& ranks = program_->routes->ranks;
  if (ranks.size() == 1) return;
  const Graph& graph = plan().program;
  ordered_at_ = Clock::now();
  first_output_ = workers.reserve(std::ssize(graph.outputs) + 1);
  program_->names.resize(workers.mesh().size());
  std::vector<bool> given(launch_.inputs.size());
  for (size_t i = 0; i < given.size(); ++i) given[i] = launch_.inputs[i].donated;
  for (const Launch::Output& output : launch_.outputs) {
    if (output.replaces >= 0) given[output.replaces] = false;
  }
  for (const int rank : std::span(ranks).subspan(1)) {
    at::Tensor& name = program_->names[rank];
    if (!name.defined()) {
      name = workers.stand_in(rank, workers.reserve(1));
      exchange_->hold(workers.post(rank, wire::Define{Workers::handle_of(name), {program_, &plan()}}));
    }
    wire::Order order{Workers::handle_of(name), launch_.numbers, {}, spared_, first_output_, failed_, global_flags()};
    for (size_t i = 0; i < given.size(); ++i) {
      for (const Share& share : plan().input_layouts[i].shares) {
        const at::Tensor& part = slots_[graph.inputs[order.inputs.size()]];
        const bool is_there = part.defined() && hardware_->machine().rank_of(share.device) == rank;
        order.inputs.push_back({is_there ? Workers::handle_of(part) : wire::kNoHandle, given[i]});
      }
    }
    exchange_->hold(workers.post(rank, std::move(order)));
  }
}

void Run::bind_assignment() {
  Assignment& assignment = *launch_.assignment;
  bound_at_ = Clock::now();
  for (size_t value = 0; value < slots_.size(); ++value)
    uses_left_[value].store(program_->uses[value], std::memory_order_relaxed);
  for (size_t i = 0; i < assignment.inputs.size(); ++i) {
    const ValueId input = plan().program.inputs[i];
    if (program_->uses[input] > 0) slots_[input] = std::move(assignment.inputs[i]);
  }
  assignment.inputs.clear();
  spared_ = assignment.order.spared;
  failed_ = assignment.order.failed;
}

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
    if (plan().program.nodes[parcel].device == device && !plan().recipe.frugal) exchange_->expect(parcel);
  }
  vote_if_due(device, 0);
}

void Run::vote_if_due(int device, int count) {
  exchange_->vote_if_due(device, count, [&] {
    settle_checks();
    return failed_.load();
  });
}

void Run::send(int parcel) {
  const Node& node = plan().program.nodes[parcel];
  const Type& type = plan().program.values[node.outputs.front()];
  const int sender = plan().steps[parcel].sender;
  at::Tensor tensor = slots_[node.inputs.front()];
  if (--uses_left_[node.inputs.front()] == 0) slots_[node.inputs.front()].reset();
  try {
    if (tensor.defined() && sender != kHost && hardware_->device(sender).stream()) {
      const Device& device = hardware_->device(sender);
      const Arrival copy = download(device, tensor, *device.stream());
      copy.done.wait();
      tensor = copy.tensor;
    }
    if (tensor.defined()) {
      TORCH_CHECK(tensor.numel() == type.numel() && tensor.nbytes() == static_cast<size_t>(type.bytes()),
                  "its source is ", to_text(type_of(tensor)));
      tensor = in_order(tensor, type.order);
    }
  } catch (const std::exception& error) {
    fail_at(parcel, error);
    tensor.reset();
  }
  if (!tensor.defined()) {
    tensor = empty_of(type, c10::GetCPUAllocator()).zero_();
    const std::scoped_lock lock(mutex_);
    tainted_.push_back(parcel);
  }
  exchange_->send(parcel, tensor);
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
  at::Tensor tensor = exchange_->take(index);
  if (sender != kHost) lanes_[node.device].bytes_from[sender] += static_cast<int64_t>(tensor.nbytes());
  if (hardware_->device(node.device).stream()) {
    await_parcel(index, node.device);
    try {
      const Arrival arrival = hardware_->link(kHost, node.device).carry(tensor, {});
      marks_[index] = {arrival.room, arrival.done};
      tensor = arrival.tensor;
    } catch (const std::exception& error) {
      return fail_at(index, error);
    }
  }
  if (program_->uses[node.outputs.front()] > 0) slots_[node.outputs.front()] = std::move(tensor);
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

void Run::conclude() {
  if (!exchange_) return;
  across([&] {
    for (size_t i = 1; i < program_->routes->ranks.size() && !launch_.assignment; ++i) {
      const int rank = program_->routes->ranks[i];
      merge(wire::decode<wire::Outcome>(hardware_->mesh()->take(rank, tags::kOutcome)), rank);
    }
    exchange_->finish();
  });
  exchange_.reset();
}

void Run::merge(const wire::Outcome& outcome, int rank) {
  const Machine& machine = hardware_->machine();
  wire::vet(outcome, plan(), machine, rank);
  if (const auto& failure = outcome.failure) {
    const int kind = std::clamp(failure->kind, 0, static_cast<int>(Failure::Kind::kDevice));
    fail({failure->cause, static_cast<Failure::Kind>(kind)}, failure->node);
  }
  const std::scoped_lock lock(mutex_);
  tainted_.insert(tainted_.end(), outcome.tainted.begin(), outcome.tainted.end());
  all_tainted_ = all_tainted_ || outcome.all_tainted;
  for (size_t i = 0; i < clobbered_.size(); ++i) {
    if (outcome.clobbered[i]) clobbered_[i] = true;
  }
  Workers& workers = *hardware_->workers();
  for (int i = 0; i < std::ssize(outcome.kept); ++i) {
    if (outcome.kept[i]) slots_[plan().program.outputs[i]] = workers.stand_in(rank, first_output_ + i);
  }
  auto theirs = outcome.devices.begin();
  for (int device = 0; device < machine.size(); ++device) {
    if (machine.rank_of(device) != rank) continue;
    Lane& lane = lanes_[device];
    lane.flops = theirs->flops;
    lane.busy_seconds = theirs->busy_seconds;
    lane.bytes_from = theirs->bytes_from;
    lane.unsplit = theirs->unsplit;
    workers.note_peak(device, theirs->peak_bytes);
    // The clocks differ, so its run is taken to have begun when it was ordered.
    const double begun = std::chrono::duration<double>(ordered_at_ - start_).count();
    for (size_t step = 0; step < plan().streams[device].size(); ++step)
      record_.spans[plan().streams[device][step]] = {begun + theirs->times[2 * step], begun + theirs->times[2 * step + 1]};
    ++theirs;
  }
}

void Run::hand_back() {
  wire::Outcome outcome{.tainted = tainted_, .all_tainted = all_tainted_};
  if (failure_) outcome.failure = {failure_->cause, static_cast<int>(failure_->kind), failed_node_};
  outcome.clobbered.assign(clobbered_.begin(), clobbered_.end());
  std::vector<at::Tensor> outputs;
  for (const ValueId output : plan().program.outputs) {
    outputs.push_back(std::move(slots_[output]));
    outcome.kept.push_back(outputs.back().defined());
  }
  slots_.clear();
  for (int device = 0; device < hardware_->size(); ++device) {
    if (!hardware_->is_local(device)) continue;
    const Lane& lane = lanes_[device];
    outcome.devices.push_back(
        {lane.flops, lane.busy_seconds, hardware_->device(device).peak_bytes(), lane.bytes_from, lane.unsplit});
    for (const int node : plan().streams[device]) {
      for (const double time : {record_.spans[node].begin, record_.spans[node].end})
        outcome.devices.back().times.push_back(static_cast<float>(time));
    }
  }
  across([&] { launch_.assignment->done(std::move(outputs), std::move(outcome)); });
}

}  // namespace tutti
