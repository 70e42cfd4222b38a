// A run's transfers and collectives between machines, and their votes before an input is overwritten.
//
// A value that was not computed crosses as zeros, so that nobody waits for it, and its node counts as tainted.
// Rank 0 drops what depends on that, once it has every machine's reply.
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "distributed/execution/exchange.h"
#include "distributed/execution/run_requests.h"
#include "distributed/transport/direct_links.h"
#include "distributed/transport/workers.h"
#include "runtime/comm/itinerary.h"
#include "runtime/comm/peer_communicator.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

class C10dCommunicator final : public PeerCommunicator {
 public:
  explicit C10dCommunicator(RunState& run)
      : PeerCommunicator(run),
        plan_(run.plan()),
        itinerary_(*run.program->itinerary),
        legs_(itinerary_.routes.legs),
        hardware_(*run.hardware),
        direct_(hardware_.process_group()->direct_links()),
        receives_ahead_(receives_ahead(plan_, run.cluster())),
        exchange_(std::in_place, plan_, itinerary_.routes, hardware_),
        carried_(legs_.size()),
        legs_seen_(hardware_.size()) {}

  void start_run() override {
    PeerCommunicator::start_run();
    across_machines(state, [&] {
      if (!state.launch.assignment) request_run(state, *exchange_);
      // In the order in which they are needed.
      for (int leg = 0; leg < std::ssize(legs_); ++leg) {
        if (legs_[leg].source != kNoValue && (itinerary_.makers[leg] < 0 || legs_[leg].device == kHost))
          send_through_host(leg);
      }
    });
  }

  void finish_run() override {
    across_machines(state, [&] {
      if (!state.launch.assignment) merge_replies(state);
      exchange_->finish();
    });
    exchange_.reset();
    carried_.clear();
  }

  void begin(int device) override {
    across_machines(state, [&] {
      for (const int leg : itinerary_.of_device[device]) {
        if (receives_ahead_ && legs_[leg].node >= 0 && !is_direct(leg)) exchange_->expect(leg);
      }
      vote_if_due(device, 0);
    });
    PeerCommunicator::begin(device);
  }

  void end(int device) override {
    across_machines(state, [&] {
      carry_directly(device, std::ssize(plan_.steps));
      if (std::ranges::any_of(itinerary_.of_device[device], [&](int leg) { return is_direct(leg); }))
        hardware_.device(device).await(direct_->after(device, {}));
    });
  }

  void before_waits(int node) override {
    across_machines(state, [&] { carry_directly(state.node(node).device, node); });
  }

  /// These take the place of the step's waits for other machines' devices.
  void before_step(int index) override {
    across_machines(state, [&] {
      const Node& node = state.node(index);
      for (const int other : plan_.steps[index].events) {
        if (const int leg = itinerary_.received[other]; leg >= 0) await_through_host(leg, false);
      }
      for (const int leg : itinerary_.released[index]) {
        hardware_.device(node.device).await(carried_[leg].done);
        // A plan that receives ahead has room for what has been sent to stay until the end.
        if (node.op != OpKind::kRelease || !receives_ahead_) await_through_host(leg, true);
      }
      if (state.inputs.overwrites_for_good(index) && exchange_->has_failed_elsewhere(index)) state.faults.mark_failed();
    });
  }

  void after_step(int node, int position) override {
    across_machines(state, [&] {
      const int device = state.node(node).device;
      send_results(node);
      // A message that fails must do so before its machine votes on the commit.
      const std::vector<int>& nodes = plan_.device_nodes[device];
      if (position + 1 == std::ssize(nodes) || state.node(nodes[position + 1]).op == OpKind::kCommit)
        carry_directly(device, std::ssize(plan_.steps));
      vote_if_due(device, position + 1);
    });
  }

  void receive(int node) override {
    if (itinerary_.received[node] < 0) return PeerCommunicator::receive(node);
    across_machines(state, [&] { finish_receiving(itinerary_.received[node]); });
  }

 private:
  /// What a leg has under way on its device.
  struct Carried {
    Event room{};
    Event done{};
    at::Tensor result{};
    /// A source that no node holds.
    at::Tensor copy{};
  };

  bool is_direct(int leg) const { return direct_ && direct_->carries(legs_[leg]); }

  at::Tensor target_of(int node) override {
    return itinerary_.received[node] < 0 ? at::Tensor() : carried_[itinerary_.received[node]].result;
  }

  at::Tensor zeros_for(int leg) const { return empty_of(legs_[leg].sent, c10::GetCPUAllocator()).zero_(); }

  void vote_if_due(int device, int count) {
    exchange_->vote_if_due(device, count, [&] {
      state.settle_checks();
      return state.faults.has_failed();
    });
  }

  /// Dense in its type's order, or undefined. Call it where the sender's memory is the current one.
  at::Tensor take_source(int leg) {
    const Type& type = legs_[leg].sent;
    const int maker = itinerary_.makers[leg];
    const at::Tensor tensor = state.values.use(legs_[leg].source);
    try {
      if (tensor.defined()) {
        TORCH_CHECK(tensor.numel() == type.numel() && tensor.nbytes() == static_cast<size_t>(type.bytes()),
                    "its source is ", to_text(type_of(tensor)));
        at::Tensor dense = in_order(tensor, type.order);
        if (!dense.is_alias_of(tensor) && is_direct(leg)) carried_[leg].copy = dense;
        return dense;
      }
    } catch (const std::exception& error) {
      state.faults.fail(Failure::of("sending " + to_text(type) + " to another machine", error), maker);
    }
    maker < 0 ? state.faults.taint_all() : state.faults.taint(maker);
    return {};
  }

  void send_through_host(int leg) {
    if (is_direct(leg)) return;
    const int sender = legs_[leg].device;
    at::Tensor tensor;
    if (sender != kHost && hardware_.device(sender).stream()) {
      Device& device = hardware_.device(sender);
      device.visit([&] {
        const at::Tensor source = take_source(leg);
        const Arrival copy = source.defined() ? download(device, source, *device.stream()) : Arrival{};
        copy.done.wait();
        tensor = copy.tensor;
      });
    } else {
      tensor = take_source(leg);
    }
    exchange_->send(leg, tensor.defined() ? tensor : zeros_for(leg));
  }

  /// What is only passed on must have come first.
  void await_maker(int leg) {
    const int maker = itinerary_.makers[leg];
    if (maker < 0 || !is_copy(state.node(maker))) return;
    if (itinerary_.received[maker] >= 0) await_through_host(itinerary_.received[maker], false);
    hardware_.device(legs_[leg].device).await(state.progress.events(maker).done);
  }

  void send_results(int node) {
    for (const int leg : itinerary_.sent[node]) {
      if (is_direct(leg)) continue;
      await_maker(leg);
      send_through_host(leg);
    }
  }

  /// The legs that come before the node `until` or with it.
  void carry_directly(int index, int64_t until) {
    const std::vector<int>& own = itinerary_.of_device[index];
    const Device& device = hardware_.device(index);
    for (size_t& seen = legs_seen_[index]; seen < own.size() && legs_[own[seen]].before <= until; ++seen) {
      const int leg = own[seen];
      if (!is_direct(leg)) continue;
      hardware_.process_group()->check();
      Carried& carried = carried_[leg];
      at::Tensor source;
      if (legs_[leg].source != kNoValue) {
        await_maker(leg);
        source = take_source(leg);
        if (!source.defined()) source = carried.copy = put(device, zeros_for(leg));
      }
      if (legs_[leg].node >= 0) {
        const Type& type = plan_.program.values[state.node(legs_[leg].node).outputs.front()];
        carried.result = allocated(device, type.shape, dense_strides(type.shape, type.order), to_aten(type.dtype));
        carried.room = device.record_event();
      }
      carried.done = direct_->carry(legs_[leg], source, carried.result);
    }
  }

  /// Returns false if that has failed.
  bool receive_through_host(int leg) {
    const Device& device = hardware_.device(legs_[leg].device);
    Carried& carried = carried_[leg];
    carried.result = exchange_->take(leg);
    if (!device.stream()) return true;
    await_through_host(leg, false);
    try {
      const Arrival arrival = upload(device, carried.result);
      carried = {arrival.room, arrival.done, arrival.tensor};
      return true;
    } catch (const std::exception& error) {
      carried = {};
      state.faults.fail_at(legs_[leg].node, error);
      return false;
    }
  }

  /// What the node has from this machine's devices goes into the same result.
  void finish_receiving(int leg) {
    const int index = legs_[leg].node;
    const Node& node = state.node(index);
    hardware_.process_group()->check();
    const bool has_come = is_direct(leg) || receive_through_host(leg);
    Carried& carried = carried_[leg];
    Progress::Events& events = state.progress.events(index);
    if (node.inputs.empty() || !has_come || (is_direct(leg) && direct_->gathers(legs_[leg]))) {
      for (const ValueId input : node.inputs) state.values.use(input);
      events = {carried.room, carried.done};
      return state.values.set(node.outputs.front(), std::move(carried.result));
    }
    if (!is_direct(leg)) hardware_.device(node.device).await(carried.done);
    PeerCommunicator::receive(index);
    if (is_direct(leg)) events.done = direct_->after(node.device, events.done);
    // Otherwise nothing would hold the memory that the other machines write to.
    if (state.values[node.outputs.front()].defined()) carried.result.reset();
  }

  void await_through_host(int leg, bool sends) {
    if (is_direct(leg)) return;
    std::atomic<int>& waits_for = state.progress.lane(legs_[leg].device).waits_for;
    waits_for = std::max(legs_[leg].messages.front().peer, 0);
    exchange_->await(leg, sends);
    waits_for = -1;
  }

  const Plan& plan_;
  const Itinerary& itinerary_;
  const std::vector<Routes::Leg>& legs_;
  Hardware& hardware_;
  const std::shared_ptr<const DirectLinks> direct_;
  const bool receives_ahead_;
  /// These two hold what has been sent until the run is concluded.
  std::optional<Exchange> exchange_;
  std::vector<Carried> carried_;
  /// For each device, how many of its legs it has looked at for carrying directly.
  std::vector<size_t> legs_seen_;
};

}  // namespace

std::unique_ptr<Communicator> make_c10d_communicator(RunState& run) { return std::make_unique<C10dCommunicator>(run); }

}  // namespace tutti
