#include "plan/cost/estimate.h"

#include <algorithm>
#include <set>
#include <utility>

#include "plan/cost/timeline.h"
#include "rules/table.h"

namespace tutti {
namespace {

/// The fraction of a transfer's time that an accelerator is taken not to hide behind its other work.
constexpr double kExposed = 0.5;
/// Likewise, of collectives in the background: the first gather and the last reduction have nothing beside them.
constexpr double kExposedBackground = 0.1;
/// Most of an update's values never reach a CPU's memory.
constexpr double kFusedUpdateTraffic = 0.3;

class Estimator {
 public:
  explicit Estimator(const Shardings& shardings)
      : shardings_(shardings),
        analysis_(shardings.analysis),
        graph_(analysis_.graph),
        cluster_(shardings.problem.cluster),
        config_(shardings.device_map.config),
        has_collectives_(cluster_.has_collectives()),
        is_replayed_(is_likely_replayed(shardings.problem, config_)),
        is_constant_(graph_.values.size(), true) {}

  /// Takes the nodes in order.
  Effort effort_of(int index) {
    const Node& node = graph_.nodes[index];
    const OpPlacement& op = shardings_.device_map.ops[index];
    const Cluster::Device& device = cluster_.devices[op.first_device()];
    Effort effort;
    double bytes = 0;
    double once = 0;
    bool is_constant = analysis_.is_repeatable[index];
    const int table = analysis_.signatures[index] ? analysis_.signatures[index]->table.value_or(-1) : -1;
    const bool writes_table = table >= 0 && !find_rule(node.op.name())->is_lookup;
    const double touched =
        table < 0 || (writes_table && !is_last_use(index, node.inputs[table]))
            ? 1
            : std::min(1.0, analysis_.flops(index) /
                                std::max(1.0, static_cast<double>(graph_.values[node.inputs[table]].numel())));
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      bytes += read(index, i, effort, once) * (i == table ? touched : 1);
      is_constant = is_constant && is_constant_[analysis_.base[node.inputs[i]]];
    }
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      is_constant_[output] = is_constant;
      bytes += write(index, output, effort, once) * (writes_table ? touched : 1);
    }
    const bool fuses = index >= analysis_.first_of_tail && analysis_.work(index) == Work::kMemoryBound;
    if (fuses && !device.accelerator) bytes *= kFusedUpdateTraffic;
    effort.seconds = device.speeds.seconds(analysis_.work(index), analysis_.flops(index) * fraction_of(index), bytes,
                                           dtype_of_work(graph_, node)) +
                     once / op.micro_batches;
    // A view then takes no time at all, and a kernel only its device's.
    if (is_replayed_) {
      effort.seconds -= analysis_.work(index) == Work::kNone ? device.speeds.seconds(Work::kNone, 0, 0)
                                                             : (1 - kShareOnDevice) * device.speeds.op_seconds;
    }
    return effort;
  }

 private:
  double bytes_of(ValueId value) const { return static_cast<double>(graph_.values[value].bytes()); }

  /// Whether the node can most likely write over the value.
  bool is_last_use(int index, ValueId value) const {
    const ValueId base = analysis_.base[value];
    const auto input = std::ranges::lower_bound(graph_.inputs, base);
    if (input != graph_.inputs.end() && *input == base &&
        !shardings_.problem.inputs[input - graph_.inputs.begin()].donated)
      return false;
    return analysis_.users[value].back() == index && analysis_.users[base].back() <= index;
  }

  /// Of the node, what one device does in one micro-batch.
  double fraction_of(int index) const {
    double fraction = 1;
    for (const int axis : kMeshAxes) {
      const auto& [split, shards, role] = shardings_.device_map.ops[index].axes[axis];
      if (split && !shardings_.keeps_partial_sums(index, axis))
        fraction *= static_cast<double>(shards->front().length()) / static_cast<double>(split->size);
    }
    return fraction;
  }

  /// Both return the bytes that one task touches, and add the time that all spend on copies to `once`.
  double read(int index, int operand, Effort& effort, double& once) {
    const OpPlacement& op = shardings_.device_map.ops[index];
    const ValueId value = graph_.nodes[index].inputs[operand];
    const ValueId base = analysis_.base[value];
    const ShardingView& have = shardings_.of(value);
    const ShardingView need = shardings_.needed(index, operand);
    const bool repeats = config_.memory.reshards_after_forward();
    const bool is_first = have != need && (moved_.emplace(base, need).second || repeats);
    double moving = (is_first ? moving_seconds(value, have, need) : 0) + gathering_for_view(value);
    const int producer = analysis_.producer[base];
    if (repeats && is_constant_[base] && !need[kOuter].is_sharded()) moving *= op.micro_batches;
    if (is_constant_[base] && has_background()) effort.background_seconds += std::exchange(moving, 0);
    if (producer >= 0) {
      const OpPlacement& from = shardings_.device_map.ops[producer];
      const bool aligned = from.micro_batches == op.micro_batches && shardings_.as_made(base)[kOuter].is_sharded() &&
                           have[kOuter].is_sharded() && need[kOuter].is_sharded() &&
                           have[kOuter].shard_dim == need[kOuter].shard_dim;
      const double latency = from.stage != op.stage ? std::exchange(moving, 0) / (aligned ? op.micro_batches : 1) : 0;
      effort.needs.push_back({producer, aligned, latency, base});
    }
    const double bytes = std::min(bytes_of(value), bytes_of(base)) * need[kOuter].fraction() * need[kInner].fraction();
    once += exposed(moving) + halo_seconds(op, need, bytes);
    return bytes;
  }

  double write(int index, ValueId output, Effort& effort, double& once) const {
    const OpPlacement& op = shardings_.device_map.ops[index];
    const ShardingView& made = shardings_.as_made(output);
    const double bytes = bytes_of(output) * made[kOuter].fraction() * made[kInner].fraction();
    if (made == shardings_.of(output)) return bytes;
    double moving = moving_seconds(output, made, shardings_.of(output));
    if (made[kOuter].is_partial()) {
      once +=
          (op.micro_batches - 1) * cluster_.devices[op.first_device()].speeds.seconds(Work::kReduction, 0, 3 * bytes);
      if (config_.memory.reduces_at_once()) moving *= op.micro_batches;
      const bool is_gradient = op.axes[kOuter].role == Role::kBatch && graph_.nodes[index].origin.backward;
      if (is_gradient && has_background()) effort.background_seconds += std::exchange(moving, 0);
    }
    once += exposed(moving);
    return bytes;
  }

  /// About one position comes from each neighbour, and the operand is copied once.
  double halo_seconds(const OpPlacement& op, const ShardingView& need, double bytes) const {
    double seconds = 0;
    for (const int axis : kMeshAxes) {
      if (op.other_side[axis] == nullptr || !op.axes[axis].split || !need[axis].is_sharded()) continue;
      const int device = op.first_device();
      const double halo =
          cluster_.shared_memory ? 0 : 2 * bytes / static_cast<double>(need[axis].shards->front().length());
      seconds += cluster_.devices[device].speeds.seconds(Work::kMemoryBound, 0, 2 * bytes) +
                 cluster_.link((device + 1) % cluster_.size(), device).seconds(halo);
    }
    return seconds;
  }

  /// A view that cannot pass its operand's shards on has them gathered first.
  double gathering_for_view(ValueId value) {
    const ValueId base = analysis_.base[value];
    ShardingView gathered = shardings_.of(base);
    for (const int axis : kMeshAxes) {
      if (!shardings_.of(value)[axis].is_sharded()) gathered[axis] = shardings_.of(value)[axis];
    }
    const bool is_first = gathered != shardings_.of(base) && moved_.emplace(base, gathered).second;
    return is_first ? moving_seconds(base, shardings_.of(base), gathered) : 0;
  }

  bool has_background() const { return has_collectives_ && config_.memory.overlaps_copies(); }

  double exposed(double seconds) const {
    return cluster_.devices.front().accelerator && config_.memory.overlaps_copies() ? kExposed * seconds : seconds;
  }

  /// For the busiest device and all micro-batches.
  double moving_seconds(ValueId value, const ShardingView& have, const ShardingView& need) const {
    const double bytes = has_partial_sums(have)
                             ? static_cast<double>(partial_type(graph_.values[value], Reduce::kSum).bytes())
                             : std::min(bytes_of(value), bytes_of(analysis_.base[value]));
    const auto ways = [&](const PlacementView& one) {
      return one.is_sharded() ? static_cast<double>(shardings_.table.devices_of(one.shards)->size()) : 1;
    };
    double seconds = 0;
    for (const int axis : kMeshAxes) {
      if (have[axis] == need[axis] || (axis == kInner && have[kOuter].on_host())) continue;
      // The axis that shrinks the value goes first.
      const double local = bytes / std::max(ways(have[1 - axis]), ways(need[1 - axis]));
      seconds += along(value, local, have[axis], need[axis], need[1 - axis].shards->front().device);
    }
    return seconds;
  }

  double along(ValueId value, double bytes, const PlacementView& have, const PlacementView& need, int offset) const {
    const Shards& sources = *shardings_.table.devices_of(have.shards);
    const Shards& targets = *shardings_.table.devices_of(need.shards);
    if ((have.is_replicated() || sources.size() == 1) && std::ranges::includes(sources, targets)) return 0;
    if (need.is_partial() || (have.on_host() && cluster_.shared_memory)) return 0;
    const auto from = static_cast<double>(sources.size());
    const auto to = static_cast<double>(targets.size());
    const double each = need.is_sharded() ? bytes / to : bytes;
    const Speeds& speeds = cluster_.devices[targets.front().device].speeds;
    double local = 0;
    if (have.is_partial()) {
      local = speeds.seconds(Work::kReduction, 0, each * from);
    } else if (have.is_sharded() && (!need.is_sharded() || have.shard_dim != need.shard_dim)) {
      const bool side_by_side = cluster_.shared_memory && analysis_.producer[analysis_.base[value]] < 0;
      local = side_by_side ? 0 : speeds.seconds(Work::kMemoryBound, 0, 2 * each);
    }
    const auto device = [&](const Shard& shard) {
      return shard.device == kHost ? kHost : std::min(shard.device + offset, cluster_.size() - 1);
    };
    const bool crosses_back = cluster_.crosses(device(sources.back()), device(targets.front()));
    const auto is_beside = [&](const Shard& shard) {
      return !cluster_.crosses(device(shard), device(targets.front()));
    };
    const bool is_shared = sources == targets && !(have.is_sharded() && need.is_sharded());
    const int sharers = is_shared ? static_cast<int>(std::ranges::count_if(targets, is_beside)) : 1;
    const LinkSpeed link = crosses_back ? cluster_.shared_link(device(sources.back()), device(targets.front()), sharers)
                                        : cluster_.link(device(sources.front()), device(targets.back()));
    if (cluster_.shared_memory) return local + link.latency;
    const double received = have.is_partial() ? each * from : each;
    const double sent = have.on_host() ? 0 : received * to / from;
    const bool has_own_part = std::ranges::binary_search(sources, targets.front());
    const double most = std::max(from, to);
    return local + link.seconds(std::max(received, sent) * (has_own_part ? (most - 1) / most : 1));
  }

  const Shardings& shardings_;
  const Analysis& analysis_;
  const Graph& graph_;
  const Cluster& cluster_;
  const ParallelConfig& config_;
  bool has_collectives_;
  bool is_replayed_;
  /// It follows from the inputs by memory-bound ops, so it can be gathered ahead.
  std::vector<bool> is_constant_;
  std::set<std::pair<ValueId, ShardingView>> moved_;
};

}  // namespace

std::vector<Effort> efforts_of(const Shardings& shardings) {
  Estimator estimator(shardings);
  std::vector<Effort> efforts(shardings.analysis.graph.nodes.size());
  for (int node = 0; node < std::ssize(efforts); ++node) {
    if (!shardings.analysis.is_view[node]) efforts[node] = estimator.effort_of(node);
  }
  return efforts;
}

double with_background(const Shardings& shardings, std::span<const Effort> efforts, double seconds) {
  std::vector<double> by_stage(shardings.device_map.stages.size());
  for (size_t n = 0; n < efforts.size(); ++n)
    by_stage[shardings.device_map.ops[n].stage] += efforts[n].background_seconds;
  const double background = std::ranges::max(by_stage);
  return std::max(seconds, background) + kExposedBackground * std::min(seconds, background);
}

}  // namespace tutti
