// A run's transfers between machines, and their votes before an input is overwritten.
//
// A value that was not computed crosses as zeros, so that nobody waits for it, and its transfer counts as tainted.
// Rank 0 drops what depends on that, once it has every machine's reply.
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "distributed/execution/exchange.h"
#include "distributed/execution/run_requests.h"
#include "distributed/transport/workers.h"
#include "runtime/comm/peer_communicator.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using Way = Routes::Way;

class C10dCommunicator final : public PeerCommunicator {
 public:
  explicit C10dCommunicator(RunState& run)
      : PeerCommunicator(run),
        plan_(run.plan()),
        routes_(*run.program->routes),
        hardware_(*run.hardware),
        exchange_(std::in_place, plan_, routes_, hardware_),
        requests_(run),
        messages_seen_(hardware_.size()) {}

  void start_run() override {
    PeerCommunicator::start_run();
    across_machines(state, [&] {
      if (!state.launch.assignment) requests_.send(*exchange_);
      // In the order in which they are needed.
      for (const int message : routes_.messages) {
        const bool is_made =
            state.program->input_of[state.node(message).inputs.front()] >= 0 || sender_of(message) == kHost;
        if (routes_.ways[message] == Way::kOut && is_made) send_message(message);
      }
    });
  }

  void finish_run() override {
    across_machines(state, [&] {
      if (!state.launch.assignment) requests_.merge_replies();
      exchange_->finish();
    });
    exchange_.reset();
  }

  void begin(int device) override {
    across_machines(state, [&] {
      for (const int message : routes_.messages) {
        if (state.node(message).device != device || !plan_.config.memory.receives_ahead()) continue;
        if (exchange_->direct_way(message) == nullptr) exchange_->expect(message);
      }
      vote_if_due(device, 0);
    });
    PeerCommunicator::begin(device);
  }

  void end(int device) override {
    across_machines(state, [&] {
      send_directly(device, static_cast<int>(plan_.steps.size()));
      for (const int message : routes_.messages) {
        if (sender_of(message) == device) hardware_.device(device).await(state.progress.events(message).done);
      }
    });
  }

  void before_waits(int node) override {
    across_machines(state, [&] { send_directly(state.node(node).device, node); });
  }

  /// These take the place of the step's waits for other machines' devices.
  void before_step(int index) override {
    across_machines(state, [&] {
      const Node& node = state.node(index);
      for (const int other : plan_.steps[index].events) {
        const Way way = routes_.ways[other];
        // A plan that receives ahead has room for what has been sent to stay until the end.
        const bool may_stay = way == Way::kOut && node.op == OpKind::kRelease && plan_.config.memory.receives_ahead();
        if (way != Way::kNone && !may_stay) await_message(other, node.device);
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
        send_directly(device, static_cast<int>(plan_.steps.size()));
      vote_if_due(device, position + 1);
    });
  }

  void receive(int node) override {
    if (routes_.ways[node] != Way::kIn) return PeerCommunicator::receive(node);
    across_machines(state, [&] { receive_message(node); });
  }

 private:
  int sender_of(int message) const { return plan_.steps[message].sender; }
  const Type& type_of_message(int message) const { return plan_.program.values[state.node(message).outputs.front()]; }
  at::Tensor zeros_for(int message) const { return empty_of(type_of_message(message), c10::GetCPUAllocator()).zero_(); }

  void vote_if_due(int device, int count) {
    exchange_->vote_if_due(device, count, [&] {
      state.settle_checks();
      return state.faults.has_failed();
    });
  }

  /// Dense in its type's order, or undefined. Call it where the sender's memory is the current one.
  at::Tensor take_source(int message) {
    const Type& type = type_of_message(message);
    const at::Tensor tensor = state.values.use(state.node(message).inputs.front());
    try {
      if (tensor.defined()) {
        TORCH_CHECK(tensor.numel() == type.numel() && tensor.nbytes() == static_cast<size_t>(type.bytes()),
                    "its source is ", to_text(type_of(tensor)));
        return in_order(tensor, type.order);
      }
    } catch (const std::exception& error) {
      state.faults.fail_at(message, error);
    }
    state.faults.taint(message);
    return {};
  }

  void send_message(int message) {
    if (exchange_->direct_way(message) != nullptr) return;
    const int sender = sender_of(message);
    at::Tensor tensor;
    if (sender != kHost && hardware_.device(sender).stream()) {
      Device& device = hardware_.device(sender);
      device.visit([&] {
        const at::Tensor source = take_source(message);
        const Arrival copy = source.defined() ? download(device, source, *device.stream()) : Arrival{};
        copy.done.wait();
        tensor = copy.tensor;
      });
    } else {
      tensor = take_source(message);
    }
    exchange_->send(message, tensor.defined() ? tensor : zeros_for(message));
  }

  /// Those that come before the node `until`, which keeps both ends of every direct link in the plan's order.
  void send_directly(int device, int until) {
    const std::vector<int>& messages = routes_.messages;
    for (size_t& seen = messages_seen_[device]; seen < messages.size() && messages[seen] < until; ++seen) {
      const int message = messages[seen];
      const DirectLinks* links = sender_of(message) == device ? exchange_->direct_way(message) : nullptr;
      if (links == nullptr) continue;
      hardware_.process_group()->check();
      for (const int source : plan_.steps[message].events) {
        if (state.node(source).op == OpKind::kTransfer)
          hardware_.device(device).await(state.progress.events(source).done);
      }
      at::Tensor tensor = take_source(message);
      if (!tensor.defined()) tensor = put(hardware_.device(device), zeros_for(message));
      state.progress.events(message).done = links->send(device, state.node(message).device, tensor);
    }
  }

  void send_results(int index) {
    const Node& node = state.node(index);
    for (const ValueId output : node.outputs) {
      if (output == kNoValue || routes_.sends[output].empty()) continue;
      // What is only passed on must have come first.
      if (routes_.ways[index] == Way::kIn) await_message(index, node.device);
      if (node.op == OpKind::kTransfer) hardware_.device(node.device).await(state.progress.events(index).done);
      for (const int message : routes_.sends[output]) send_message(message);
    }
  }

  void receive_message(int index) {
    const Node& node = state.node(index);
    const int sender = sender_of(index);
    if (sender != kHost) state.tallies[node.device].bytes_from[sender] += type_of_message(index).bytes();
    const DirectLinks* links = exchange_->direct_way(index);
    hardware_.process_group()->check();
    Arrival arrival = links != nullptr ? links->receive(sender, node.device, type_of_message(index))
                                       : Arrival{exchange_->take(index)};
    if (links == nullptr && hardware_.device(node.device).stream()) {
      await_message(index, node.device);
      try {
        arrival = upload(hardware_.device(node.device), arrival.tensor);
      } catch (const std::exception& error) {
        return state.faults.fail_at(index, error);
      }
    }
    state.progress.events(index) = {arrival.room, arrival.done};
    state.values.set(node.outputs.front(), std::move(arrival.tensor));
  }

  void await_message(int message, int device) {
    const int receiver = state.node(message).device;
    std::atomic<int>& waits_for = state.progress.lane(device).waits_for;
    waits_for = hardware_.is_local(receiver) ? std::max(sender_of(message), 0) : receiver;
    exchange_->await(message);
    waits_for = -1;
  }

  const Plan& plan_;
  const Routes& routes_;
  Hardware& hardware_;
  /// It holds what has been sent until the run is concluded.
  std::optional<Exchange> exchange_;
  RunRequests requests_;
  /// For each device, how many of the routes' messages it has looked at for sending directly.
  std::vector<size_t> messages_seen_;
};

}  // namespace

std::unique_ptr<Communicator> make_c10d_communicator(RunState& run) { return std::make_unique<C10dCommunicator>(run); }

}  // namespace tutti
