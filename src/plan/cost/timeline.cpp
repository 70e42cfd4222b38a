#include "plan/cost/timeline.h"

#include <algorithm>
#include <utility>

#include "ir/collective.h"
#include "plan/optimize/chains.h"

namespace tutti {
namespace {

/// A chain makes a pass over its tensors for each of its ops.
double seconds_of(const Node& node, double bytes, const Graph& program, const Speeds& speeds) {
  if (node.op != OpKind::kChain)
    return speeds.seconds(node.work == Work::kNone && bytes > 0 ? Work::kMemoryBound : node.work, node.flops, bytes,
                          dtype_of_work(program, node));
  const Chain& chain = chain_in(node);
  double passes = 0;
  for (const Chain::Link& link : chain.links) passes += static_cast<double>(link.node.inputs.size() + 1);
  const auto item = static_cast<double>(item_size(program.values[node.outputs.front()].dtype));
  const auto links = static_cast<double>(chain.links.size());
  return links * speeds.seconds(Work::kMemoryBound, node.flops / links, node.flops / links * item * passes / links);
}

/// What the script's thread takes to record the graph and to copy its batches. Where all cores are at work, that holds
/// up one device after another.
double script_seconds(const Problem& problem) {
  constexpr double kKernelsToRecordAnOp = 3;
  const Speeds& speeds = problem.cluster.devices.front().speeds;
  double seconds = kKernelsToRecordAnOp * speeds.op_seconds * static_cast<double>(problem.graph.nodes.size());
  for (size_t i = 0; i < problem.inputs.size(); ++i) {
    const Problem::Input& input = problem.inputs[i];
    if (input.sharding.on_host() && input.donated && !input.parameter && !input.updated)
      seconds += 2 * static_cast<double>(problem.graph.values[problem.graph.inputs[i]].bytes()) / speeds.memory;
  }
  return seconds;
}

double wire_seconds(const Graph& program, const Node& transfer, const LinkSpeed& link) {
  return static_cast<double>(program.values[transfer.outputs.front()].bytes()) / link.bytes_per_second;
}

}  // namespace

bool is_likely_replayed(const Problem& problem, const ParallelConfig& config) {
  return problem.cluster.is_one_machine_of_accelerators() && !config.memory.offloads && problem.varying_sizes.empty() &&
         problem.has_backward();
}

double Timeline::Port::carry(double start, double seconds) {
  auto next = busy_.upper_bound(start);
  if (next != busy_.begin() && std::prev(next)->second >= start) start = (--next)->first;
  double end = start + seconds;
  // Each stretch that it runs into puts it off, and becomes part of it.
  for (; next != busy_.end() && next->first <= end; next = busy_.erase(next)) end += next->second - next->first;
  busy_.emplace(start, end);
  return end;
}

Timeline::Timeline(const Problem& problem, const Plan& plan)
    : cluster_(problem.cluster),
      plan_(plan),
      is_replayed_(is_likely_replayed(problem, plan.config)),
      receives_ahead_(receives_ahead(plan, cluster_)),
      is_loaded_(plan.program.values.size()),
      lanes_(cluster_.size()),
      outgoing_(cluster_.ranks()),
      incoming_(cluster_.ranks()),
      queued_(plan.steps.size()),
      finished_(plan.steps.size()) {
  if (std::ranges::any_of(problem.inputs, &Problem::Input::is_loaded)) {
    auto value = plan.program.inputs.begin();
    for (const Part& part : plan.input_parts()) is_loaded_[*value++] = problem.inputs[part.owner].is_loaded;
  }
  if (!cluster_.shared_memory || plan.config.stages == 0) return;
  for (Lane& lane : lanes_) lane.computed = script_seconds(problem) / cluster_.size();
}

double Timeline::add(int n, double bytes) {
  const Node& node = plan_.program.nodes[n];
  if (node.device == kHost) {
    is_loaded_[node.outputs.front()] = is_loaded_[node.inputs.front()];
    return 0;
  }
  const int sender = plan_.steps[n].sender;
  const bool copies = is_copy(node) && !cluster_.shared_memory;
  Lane& lane = lanes_[node.device];
  lane.has_only_uploads = lane.has_only_uploads && copies && node.op == OpKind::kTransfer && sender == kHost;
  double busy = copies ? 0 : seconds_of(node, bytes, plan_.program, cluster_.devices[node.device].speeds);
  const double ready = ready_at(n);
  if (copies || !plan_.steps[n].events.empty() || !plan_.steps[n].waits.empty()) lane.has_open_graph = false;
  if (node.op == OpKind::kCollective) {
    finished_[n] = add_collective(n, ready);
  } else if (is_host_copy(node)) {
    finished_[n] = add_host_copy(n, ready);
  } else if (is_streamed(plan_, n)) {
    busy = add_streamed(n, ready, busy);
    finished_[n] = lane.offloaded;
  } else if (copies) {
    finished_[n] = is_message(n) ? add_message(n, ready) : add_transfer(n, ready);
  } else {
    busy = add_kernel(n, ready, busy);
    finished_[n] = lane.computed;
  }
  if (plan_.steps[n].records_event) lane.has_open_graph = false;
  queued_[n] = lane.queued;
  end_ = std::max({end_, finished_[n], lane.incoming});
  return busy;
}

/// When what it waits for on other streams is over.
double Timeline::ready_at(int n) {
  const Node& node = plan_.program.nodes[n];
  double ready = 0;
  for (const int other : plan_.steps[n].events) {
    const bool is_held = receives_ahead_ && node.op == OpKind::kRelease &&
                         cluster_.crosses(node.device, plan_.program.nodes[other].device);
    if (!is_held) ready = std::max(ready, finished_[other]);
  }
  for (const auto [device, count] : plan_.steps[n].waits) {
    const int other = plan_.device_nodes[device][count - 1];
    if (cluster_.shared_memory) ready = std::max(ready, finished_[other] + cluster_.link(device, node.device).latency);
    double& queued = lanes_[node.device].queued;
    if (!cluster_.crosses(device, node.device)) queued = std::max(queued, queued_[other]);
  }
  return ready;
}

/// An upload crosses if it does so for any device of the group.
bool Timeline::is_message(int n) const {
  const Node& node = plan_.program.nodes[n];
  const int sender = plan_.steps[n].sender;
  if (sender != kHost) return cluster_.crosses(sender, node.device);
  return !is_loaded_[node.inputs.front()] && cluster_.crosses(kHost, plan_.groups.last_of(node.device));
}

/// When so many bytes have come to each device of the receiver's group.
double Timeline::cross(int sender, int receiver, double start, double bytes) {
  const int last = plan_.groups.last_of(receiver);
  const LinkSpeed& link = cluster_.link(sender, sender == kHost ? last : receiver);
  const double wire = bytes / link.bytes_per_second;
  if (link.is_direct) {
    double& receiving = lanes_[receiver].networked;
    return link.latency + (receiving = std::max(start, receiving) + wire);
  }
  const int group = plan_.groups.size_of(receiver);
  const int sharers = std::min(group, cluster_.devices_beside(last));
  const int sent =
      sender != kHost ? sharers : group - (cluster_.crosses(kHost, receiver) ? 0 : cluster_.devices_beside(0));
  return link.latency +
         std::max(outgoing_[cluster_.rank_of(sender)].carry(start, wire * std::max(sent, 1)),
                  incoming_[cluster_.rank_of(sender == kHost ? last : receiver)].carry(start, wire * sharers));
}

double Timeline::add_message(int n, double ready) {
  const Node& node = plan_.program.nodes[n];
  const int sender = plan_.steps[n].sender;
  const LinkSpeed& link = cluster_.link(sender, node.device);
  const double start = receives_ahead_ ? ready : std::max(ready, lanes_[node.device].computed);
  const auto size = static_cast<double>(plan_.program.values[node.outputs.front()].bytes());
  for (const int end : {std::max(sender, 0), node.device}) {
    lanes_[plan_.groups.leader_of(end)].computed +=
        link.core_seconds + (cluster_.devices[end].accelerator ? 0 : size * link.core_seconds_per_byte);
  }
  return cross(sender, node.device, start, size);
}

/// When a copy has left its sender, whose group feeds all of the receiver's.
double Timeline::leave(int sender, int receiver, double start, double seconds) {
  if (sender == kHost) return 0;
  const DeviceGroups& groups = plan_.groups;
  const int leader = groups.leader_of(sender);
  return lanes_[leader].out.carry(start, seconds * groups.size_of(receiver) / groups.size_of(leader));
}

double Timeline::add_transfer(int n, double ready) {
  const Node& node = plan_.program.nodes[n];
  const int sender = plan_.steps[n].sender;
  const Cluster::Device& device = cluster_.devices[node.device];
  // A batch that its machine has loaded comes as any upload does on the first.
  const LinkSpeed& link = cluster_.link(sender, cluster_.crosses(sender, node.device) ? 0 : node.device);
  const double wire = wire_seconds(plan_.program, node, link);
  Lane& lane = lanes_[node.device];
  lane.incoming += wire;
  if (device.accelerator && lane.has_only_uploads && cluster_.ranks() == 1 && plan_.config.memory.overlaps_copies())
    return 0;
  // Its buffer is free only once the earlier kernels are over.
  const double start = std::max({ready, lane.computed, lane.queued, sender == kHost ? 0 : lane.copied[0]});
  (device.accelerator ? lane.queued : lane.computed) += device.speeds.op_seconds;
  const double end = std::max(lane.in.carry(start, wire), leave(sender, node.device, start, wire));
  if (sender != kHost) lane.copied[0] = end;
  return end + link.latency;
}

double Timeline::add_host_copy(int n, double ready) {
  const Node& node = plan_.program.nodes[n];
  const LinkSpeed& link = cluster_.link(kHost, node.device);
  Lane& lane = lanes_[node.device];
  lane.queued += cluster_.devices[node.device].speeds.op_seconds;
  const bool fetches = node.op == OpKind::kFetch;
  double& stream = fetches ? lane.fetched : lane.offloaded;
  const double start = std::max({ready, lane.computed, lane.queued, stream});
  stream = (fetches ? lane.in : lane.out).carry(start, wire_seconds(plan_.program, node, link));
  return stream + link.latency;
}

/// Returns its kernel's time on the device.
double Timeline::add_streamed(int n, double ready, double seconds) {
  const int device = plan_.program.nodes[n].device;
  const LinkSpeed& link = cluster_.link(kHost, device);
  const StreamedTensors tensors(plan_, n);
  Lane& lane = lanes_[device];
  const int after = lane.ring.take(tensors.ring_bytes, plan_.ring_bytes[device]).after;
  const double has_room = lane.left_ring.empty() ? lane.computed : after < 0 ? 0 : lane.left_ring[after];
  lane.fetched = std::max({ready, lane.fetched, has_room}) + link.seconds(static_cast<double>(tensors.uploaded_bytes));
  seconds = add_kernel(n, lane.fetched, seconds);
  lane.offloaded =
      std::max(lane.offloaded, lane.computed) + link.seconds(static_cast<double>(tensors.downloaded_bytes));
  lane.left_ring.push_back(lane.offloaded);
  return seconds;
}

double Timeline::add_collective(int n, double ready) {
  const Node& node = plan_.program.nodes[n];
  const auto& pulls = body_of<Pulls>(node);
  const Speeds& speeds = cluster_.devices[node.device].speeds;
  const auto item = static_cast<double>(item_size(plan_.program.values[node.outputs.front()].dtype));
  Lane& lane = lanes_[node.device];
  const double begin = std::max({ready, lane.computed, lane.queued});
  // Its copies follow one another, each with a short gap.
  double gaps = 0;
  double wire = 0;
  double latency = 0;
  double copies = 0;
  double crossing = 0;
  int elsewhere = kHost;
  std::map<int, double> by_leader;
  for (const Pulls::Copy& copy : pulls.copies) {
    const double bytes = item * static_cast<double>(copy.total());
    if (cluster_.crosses(copy.from, node.device)) {
      crossing += bytes;
      elsewhere = copy.from;
      continue;
    }
    copies += static_cast<double>(copy.repeats);
    if (copy.from == node.device) {
      gaps += 2 * bytes / speeds.memory;
      continue;
    }
    const LinkSpeed& link = cluster_.link(copy.from, node.device);
    wire += bytes / link.bytes_per_second;
    by_leader[plan_.groups.leader_of(copy.from)] += bytes / link.bytes_per_second;
    latency = std::max(latency, link.latency);
  }
  gaps += kShareOnDevice * speeds.op_seconds * copies;
  lane.queued += kShareOnDevice * speeds.op_seconds * copies + speeds.op_seconds;
  const double crossed = elsewhere == kHost ? 0 : cross(elsewhere, node.device, begin, crossing);
  // By way of the hosts, its worker waits for the network.
  if (elsewhere != kHost && !cluster_.link(elsewhere, node.device).is_direct) lane.queued = crossed;
  if (elsewhere != kHost && by_leader.empty()) return crossed;
  double& stream = lane.copied[pulls.in_background ? 1 : 0];
  const double start = std::max(begin, stream);
  lane.incoming += wire;
  stream = lane.in.carry(start, wire);
  for (const auto& [leader, seconds] : by_leader) stream = std::max(stream, leave(leader, node.device, start, seconds));
  if (pulls.in_background) {
    lane.background.push_back(n);
  } else {
    stream = share_with_background(lane, start, wire, stream);
  }
  stream += gaps;
  return std::max(stream + latency, crossed);
}

/// A port has put a copy behind those of the background, until `end`. But their two streams run side by side, each at
/// half the link's rate. Returns when the copy ends so, and puts the background off by as much as it has lost.
double Timeline::share_with_background(Lane& lane, double start, double wire, double end) {
  const double remaining = lane.copied[1] - start;
  if (remaining <= wire) return end;
  std::erase_if(lane.background, [&](int n) { return finished_[n] <= start; });
  for (const int n : lane.background) finished_[n] += wire;
  lane.copied[1] += wire;
  return std::min(end, std::max(start + 2 * wire, end - remaining));
}

/// Returns its time on the device.
double Timeline::add_kernel(int n, double ready, double seconds) {
  const Node& node = plan_.program.nodes[n];
  const Cluster::Device& device = cluster_.devices[node.device];
  Lane& lane = lanes_[node.device];
  if (device.accelerator) {
    const double kernels = node.op == OpKind::kChain ? static_cast<double>(chain_in(node).links.size()) : 1;
    const double launching = std::min(seconds, kernels * device.speeds.op_seconds);
    if (!is_replayed_)
      lane.queued += launching;
    else if (seconds > launching && !std::exchange(lane.has_open_graph, true))
      lane.queued += device.speeds.op_seconds;
    // A view is nothing but the worker's time.
    seconds = seconds > launching ? seconds - (1 - kShareOnDevice) * launching : 0;
  }
  lane.computed = std::max({ready, lane.computed, lane.queued}) + seconds;
  return seconds;
}

}  // namespace tutti
