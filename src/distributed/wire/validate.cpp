#include "distributed/wire/validate.h"

#include <algorithm>
#include <stdexcept>

#include "ir/collective.h"
#include "plan/optimize/commit.h"
#include "tutti/error.h"

namespace tutti::wire {
namespace {

constexpr int kMostDimensions = 64;
/// Far above any device's memory, and far enough below 2^63 that sizes can be added.
constexpr int64_t kMostElements = int64_t{1} << 48;
/// `at::ScalarType` has fewer.
constexpr int kDTypes = 64;

void require(bool holds, const char* fault) {
  if (!holds) refuse(fault);
}

class PlanCheck {
 public:
  PlanCheck(const MachinePlan& own, const Cluster& cluster, int rank)
      : own_(own),
        plan_(own.plan),
        graph_(plan_.program),
        cluster_(cluster),
        rank_(rank),
        home_(graph_.values.size(), kHost) {}

  int run() {
    require(std::ssize(graph_.nodes) <= kMostNodes, "a plan has too many nodes");
    require(plan_.steps.size() == graph_.nodes.size(), "a plan does not have one step for each node");
    for (const Type& type : graph_.values) validate(type);
    try {
      verify(graph_);
    } catch (const std::logic_error&) {
      refuse("a value is unknown, is made twice, or is read before it is made");
    }
    producer_ = producers(graph_);
    const std::vector<int> input_homes = homes_of(plan_.input_shardings, graph_.inputs);
    for (size_t i = 0; i < input_homes.size(); ++i) home_[graph_.inputs[i]] = input_homes[i];
    check_streams();

    int numbers = 0;
    for (int n = 0; n < std::ssize(graph_.nodes); ++n) {
      const Node& node = graph_.nodes[n];
      numbers = std::max(numbers, validate_node(graph_, node, rank_ != 0));
      check_step(n);
    }
    const std::vector<int> output_homes = homes_of(plan_.output_shardings, graph_.outputs);
    for (size_t i = 0; i < output_homes.size(); ++i)
      require(home_[graph_.outputs[i]] == output_homes[i], "an output is not made where its sharding says");
    require(own_.input_parts.size() == graph_.inputs.size() && own_.output_parts.size() == graph_.outputs.size(),
            "the shardings do not match the program's inputs and outputs");
    validate_routes(own_, cluster_, rank_, home_);
    return numbers;
  }

 private:
  bool is_in_pool(int device) const { return device >= kHost && device < cluster_.size(); }
  bool is_place(int device) const {
    return device == kHost || (is_in_pool(device) && cluster_.rank_of(device) == rank_);
  }

  std::vector<int> homes_of(const std::vector<Sharding>& shardings, const std::vector<ValueId>& parts) const {
    std::vector<int> homes;
    for (const Sharding& sharding : shardings) {
      require(sharding.axes[kInner] == Placement(), "a sharding is no list of devices");
      require(homes.size() + sharding.parts() <= parts.size(),
              "the shardings do not match the program's inputs and outputs");
      for (const int device : sharding.devices()) homes.push_back(device);
    }
    require(homes.size() == parts.size(), "the shardings do not match the program's inputs and outputs");
    require(std::ranges::all_of(homes, [&](int home) { return is_place(home); }), "a sharding names no device");
    return homes;
  }

  /// With each device's nodes in the program's order, and waits only for earlier nodes, no run can deadlock.
  void check_streams() {
    std::vector<std::vector<int>> streams(cluster_.size());
    std::vector<int> host_nodes;
    for (int n = 0; n < std::ssize(graph_.nodes); ++n) {
      const int device = graph_.nodes[n].device;
      require(is_place(device), "a node names no device");
      std::vector<int>& stream = device == kHost ? host_nodes : streams[device];
      stream.push_back(n);
      count_after_.push_back(static_cast<int>(stream.size()));
    }
    require(streams == plan_.device_nodes && host_nodes == plan_.host_nodes, "the streams do not match the nodes");
    require(plan_.unawaited.size() == streams.size(), "the streams do not match the devices");
    for (int device = 0; device < cluster_.size(); ++device) {
      for (const int n : plan_.unawaited[device])
        require(is_index(n, graph_.nodes.size()) && graph_.nodes[n].device == device, "a stream ends on no node");
    }
    known_.resize(streams.size());
    for (size_t device = 0; device < streams.size(); ++device)
      known_[device].resize(streams[device].empty() ? 0 : streams.size());
    arrived_.resize(graph_.nodes.size());
  }

  void check_waits(int n) {
    const int device = graph_.nodes[n].device;
    const Step& step = plan_.steps[n];
    require(device != kHost || (step.waits.empty() && step.events.empty()), "the host waits for a device");
    for (const auto [other, count] : step.waits) {
      require(
          is_index(other, plan_.device_nodes.size()) && is_index(int64_t{count} - 1, plan_.device_nodes[other].size()),
          "a step waits for one that is not there");
      const int awaited = plan_.device_nodes[other][count - 1];
      require(awaited < n && plan_.steps[awaited].awaited, "a step would wait for ever");
      known_[device][other] = std::max(known_[device][other], count);
    }
    for (const int event : step.events) {
      require(is_index(event, n) && graph_.nodes[event].device != kHost, "a step would wait for ever");
      require(is_done_for(device, event), "a step does not wait for its event");
      if (graph_.nodes[event].device == device) arrived_[event] = true;
    }
  }

  bool is_done_for(int device, int n) const {
    const int other = n < 0 ? kHost : graph_.nodes[n].device;
    return other == kHost || other == device || known_[device][other] >= count_after_[n];
  }

  void check_step(int n) {
    const Node& node = graph_.nodes[n];
    const Step& step = plan_.steps[n];
    check_waits(n);
    const bool transfers = node.op == OpKind::kTransfer;
    require(transfers ? is_in_pool(step.sender) && step.sender != node.device : step.sender == kHost,
            "a transfer names no link");
    require(!is_copy(node) || node.device != kHost, "a transfer names no link");
    const bool pulls = node.op == OpKind::kCollective;
    require(!pulls || cluster_.has_collectives(), "a collective is not among accelerators");
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int from = pulls ? body_of<Pulls>(node).copies[i].from : transfers ? step.sender : node.device;
      require(home_[node.inputs[i]] == from, "a node reads a value on another device");
      const int source = producer_[node.inputs[i]];
      require(is_done_for(node.device, source), "a step does not wait for its operand");
      require(is_copy(node) || source < 0 || !is_copy(graph_.nodes[source]) || arrived_[source],
              "a step does not wait for a transfer");
      require(!is_copy(node) || from == kHost ||
                  (i < step.events.size() && step.events[i] == source && graph_.nodes[source].op == OpKind::kSend),
              "a copy reads what was not sent");
    }
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) home_[output] = node.device;
    }
    require(!step.deferred ||
                (can_defer(node) && graph_.nodes[plan_.device_nodes[node.device].back()].op == OpKind::kCommit),
            "a step defers what is never committed");
    require(step.reuses.empty() || step.reuses.size() == node.outputs.size(), "a step reuses for no output");
    for (size_t i = 0; i < step.reuses.size(); ++i) {
      const auto [operand, root] = step.reuses[i];
      if (operand < 0) continue;
      require(is_index(operand, node.inputs.size()) && is_index(root, graph_.values.size()) &&
                  node.outputs[i] != kNoValue && !is_copy(node),
              "a step reuses what is not there");
      const Type& old = graph_.values[node.inputs[operand]];
      require(old.shape == graph_.values[node.outputs[i]].shape, "a step reuses memory of another shape");
      if (node.op != OpKind::kChain) continue;
      const Chain& chain = *std::get<std::shared_ptr<const Chain>>(*node.find("body"));
      require(chain.overwritten[i % chain.outputs.size()] >= 0, "a chain reuses what it cannot overwrite");
    }
  }

  const MachinePlan& own_;
  const Plan& plan_;
  const Graph& graph_;
  const Cluster& cluster_;
  int rank_;
  /// For each value, its device and the node that makes it.
  std::vector<int> home_;
  std::vector<int> producer_;
  /// For each node, how many steps its device has done after it, and whether that device has waited for it.
  std::vector<int> count_after_;
  std::vector<bool> arrived_;
  /// How many of each device's steps a device has waited for.
  std::vector<std::vector<int>> known_;
};

}  // namespace

void refuse(const std::string& fault) { throw Error("this is not fit to pass between machines: " + fault + "."); }

void validate(const Type& type) {
  require(is_index(static_cast<int>(type.dtype), kDTypes), "a tensor has no dtype");
  require(type.rank() <= kMostDimensions, "a tensor has too many dimensions");
  int64_t elements = 1;
  for (const int64_t size : type.shape) {
    require(size >= 0 && size <= kMostElements / elements, "a tensor's size is out of range");
    elements *= std::max<int64_t>(size, 1);
  }
  require(type.order.empty() || type.order.size() == type.shape.size(), "a tensor's order does not match its shape");
  uint64_t seen = 0;
  for (const int64_t dim : type.order) {
    require(is_index(dim, type.shape.size()) && (seen >> dim & 1) == 0, "a tensor's order is no permutation");
    seen |= uint64_t{1} << dim;
  }
}

void validate(const Cluster& cluster) {
  const size_t size = cluster.devices.size();
  require(size > 0, "a pool has no devices");
  if (size > kMostDevices) refuse("a pool has more than " + std::to_string(kMostDevices) + " devices");
  require(cluster.links.size() == (size + 1) * size, "a pool's links do not match its devices");
  int rank = 0;
  for (const Cluster::Device& device : cluster.devices) {
    const bool is_first = &device == cluster.devices.data();
    require(device.rank == rank || (device.rank == rank + 1 && !is_first), "a pool's ranks are out of order");
    require(device.kernels <= Kernels::kUnchecked, "a device has no known kernels");
    require(device.memory >= 0, "a device's memory is negative");
    rank = device.rank;
  }
  require(rank == 0 || !cluster.shared_memory, "machines share their memory");
}

int validate(const MachinePlan& own, const Cluster& cluster, int rank) { return PlanCheck(own, cluster, rank).run(); }

void validate(const RunRequest& request, const Plan& plan, int known, int needed) {
  for (const RunRequest::NewNumber& number : request.numbers) {
    require(is_index(number.slot, known + 1), "a run lacks some of its numbers");
    known = std::max(known, number.slot + 1);
  }
  require(known >= needed, "a run lacks some of its numbers");
  const size_t inputs = plan.input_shardings.size();
  require(request.inputs.size() == inputs && request.given.size() == inputs && request.spared.size() == inputs,
          "a run's inputs do not match its plan");
  const auto may_be_loaded = [](const Sharding& sharding) { return sharding.parts() == 0 || sharding.on_host(); };
  for (const RunRequest::Load& load : request.loads)
    require(is_index(load.input, inputs) && may_be_loaded(plan.input_shardings[load.input]), "a run loads no batch");
  require(request.first_output > kNoHandle && request.first_output < INT64_MAX / 2, "a run's outputs have no handles");
}

void validate(const RunReply& reply, const Plan& whole, size_t nodes, size_t devices) {
  const auto is_node = [&](int n) { return is_index(n, nodes); };
  const auto names_nodes = [&](const RunReply::Device& device) { return std::ranges::all_of(device.unsplit, is_node); };
  require(reply.clobbered.size() == whole.input_shardings.size() &&
              reply.kept.size() == whole.output_shardings.size() && std::ranges::all_of(reply.tainted, is_node) &&
              (!reply.failure || reply.failure->node == -1 || is_node(reply.failure->node)) &&
              reply.devices.size() == devices && std::ranges::all_of(reply.devices, names_nodes),
          "a run's outcome does not match its plan");
}

}  // namespace tutti::wire
