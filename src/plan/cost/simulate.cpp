#include "plan/cost/simulate.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ir/collective.h"
#include "plan/cost/timeline.h"
#include "plan/cost/workspace.h"
#include "plan/offload/ring.h"

#include "rules/table.h"

namespace tutti {
namespace {

constexpr size_t kLargestShown = 4;

/// Follows every buffer from the node that allocates it to the last that needs it.
class MemoryWalk {
 public:
  MemoryWalk(const Problem& problem, const Plan& plan, Forecast& forecast)
      : plan_(plan),
        program_(plan.program),
        cluster_(problem.cluster),
        held_(problem.held),
        shared_(problem.cluster.shared_memory),
        forecast_(forecast),
        values_(program_.values.size()),
        used_(problem.cluster.size()),
        has_ring_(used_.size()) {
    for (const Node& node : program_.nodes) {
      for (const ValueId input : node.inputs) ++values_[input].uses;
    }
    for (const ValueId output : program_.outputs) ++values_[output].uses;
    const std::vector<int> replacements = problem.replacements();
    auto part = program_.inputs.begin();
    for (const auto [input, device] : plan.input_parts()) {
      // The old value of what is replaced is kept, in case the run fails.
      if (!problem.inputs[input].donated || replacements[input] >= 0) ++values_[*part].uses;
      // One that nothing reads is freed before the run begins.
      if (values_[*part].uses > 0) allocate(*part, shared_ ? std::max(device, 0) : device, -1);
      ++part;
    }
    reserve_for_state(problem);
    for (int device = 0; device < std::ssize(used_); ++device) forecast.devices[device].peak_bytes = used_[device];
  }

  /// Returns the bytes that the node reads and writes.
  double visit(int n) {
    const Node& node = program_.nodes[n];
    const std::vector<Step::Reuse>& reuses = plan_.steps[n].reuses;
    // Its tensors are held until the commit, which ends the run.
    const bool is_deferred = plan_.steps[n].deferred;
    int64_t moved = 0;
    if (is_streamed(plan_, n) && !std::exchange(has_ring_[node.device], 1))
      used_[node.device] += plan_.ring_bytes[node.device];
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId output = node.outputs[i];
      if (output == kNoValue) continue;
      if (!reuses.empty() && reuses[i].operand >= 0) {
        alias(output, node.inputs[reuses[i].operand]);
      } else if (node.work == Work::kNone && !copies(node)) {
        alias(output, node.inputs.front());
        values_[output].dense = stays_dense(node);
        continue;
      } else {
        allocate(output, node.device, n);
      }
      moved += program_.values[output].bytes();
    }
    forecast_.bytes_by_node.push_back(0);
    if (node.device != kHost) {
      const int64_t now = used_[node.device] + scratch_of(node);
      forecast_.bytes_by_node.back() = now + (held_.empty() ? 0 : held_[node.device]);
      if (Forecast::Device& device = forecast_.devices[node.device]; now > device.peak_bytes) {
        device.peak_bytes = now;
        device.peak_node = n;
      }
    }
    for (const ValueId input : node.inputs) {
      if (moved > 0)
        moved += std::min(program_.values[input].bytes(), shared_ ? INT64_MAX : size_of(values_[input].buffer));
      if (!is_deferred && --values_[input].uses == 0) drop(input, n);
    }
    for (const ValueId output : node.outputs) {
      if (!is_deferred && output != kNoValue && values_[output].uses == 0) drop(output, n);
    }
    return static_cast<double>(std::max<int64_t>(moved - untouched(n), 0));
  }

  /// PyTorch keeps each block of pinned memory for a later tensor of that size.
  int64_t host_bytes() const {
    int64_t bytes = 0;
    for (const auto& [size, blocks] : pinned_) bytes += size * blocks.most;
    return bytes + bytes / (Forecast::kBacklogFraction - 1);
  }

  std::vector<ValueId> buffers() const {
    std::vector<ValueId> all(values_.size());
    std::ranges::transform(values_, all.begin(), &Value::buffer);
    return all;
  }

  void name_the_largest() {
    for (ValueId buffer = 0; buffer < std::ssize(values_); ++buffer) {
      const Value& value = values_[buffer];
      if (value.buffer != buffer || value.device == kHost || program_.values[buffer].offloaded) continue;
      Forecast::Device& device = forecast_.devices[value.device];
      if (value.born > device.peak_node || value.freed < device.peak_node) continue;
      const auto smaller = [&](const Forecast::Tensor& other) { return other.type.bytes() < size_of(buffer); };
      const auto place = std::ranges::find_if(device.largest, smaller);
      if (place == device.largest.end() && device.largest.size() == kLargestShown) continue;
      device.largest.insert(place, {program_.values[buffer], value.born < 0 ? "" : op_of(program_.nodes[value.born])});
      if (device.largest.size() > kLargestShown) device.largest.pop_back();
    }
  }

 private:
  struct Value {
    int uses = 0;
    /// The value that its memory was allocated for, which the fields from `holders` on describe.
    ValueId buffer = kNoValue;
    bool dense = true;
    int holders = 0;
    int device = 0;
    int born = 0;
    int freed = INT32_MAX;
    /// It has been counted since the run began.
    bool is_reserved = false;
  };

  struct Blocks {
    int64_t in_use = 0;
    int64_t most = 0;
  };

  void reserve_for_state(const Problem& problem) {
    if (problem.new_state.empty() && problem.copied_to_state.empty()) return;
    const std::vector<int> producer = producers(program_);
    // A kernel that updates a small weight before the commit will write its next state beside the old.
    std::vector<bool> updates_early(program_.nodes.size());
    auto part = program_.outputs.begin();
    for (const auto [output, device] : plan_.output_parts()) {
      const int node = producer[*part++];
      if (node >= 0 && problem.replaces[output] >= 0) updates_early[node] = !plan_.steps[node].deferred;
    }

    part = program_.outputs.begin();
    for (const auto [output, device] : plan_.output_parts()) {
      ValueId value = *part++;
      const bool is_new = std::ranges::binary_search(problem.new_state, output);
      const bool is_copied =
          std::ranges::binary_search(problem.copied_to_state, output) && !plan_.config.memory.offloads;
      if (program_.values[value].offloaded || (!is_new && !is_copied)) continue;
      used_[device] += size_of(value);
      if (!is_new || (producer[value] >= 0 && updates_early[producer[value]])) continue;
      // Back to the value that its memory is allocated for.
      for (int operand = 0; producer[value] >= 0 && operand >= 0;) {
        const Node& node = program_.nodes[producer[value]];
        const std::vector<Step::Reuse>& reuses = plan_.steps[producer[value]].reuses;
        const auto result = std::ranges::find(node.outputs, value) - node.outputs.begin();
        operand = !reuses.empty() ? reuses[result].operand : node.work == Work::kNone && !copies(node) ? 0 : -1;
        if (operand >= 0) value = node.inputs[operand];
      }
      if (producer[value] < 0 || std::exchange(values_[value].is_reserved, true)) used_[device] -= size_of(value);
    }
  }

  void count(ValueId buffer, int64_t sign) {
    const int device = values_[buffer].device;
    if (program_.values[buffer].offloaded) {
      Blocks& blocks = pinned_[pinned_bytes(size_of(buffer))];
      blocks.in_use += sign * plan_.groups.size_of(device);
      blocks.most = std::max(blocks.most, blocks.in_use);
    } else if (device != kHost && !std::exchange(values_[buffer].is_reserved, false)) {
      used_[device] += sign * size_of(buffer);
    }
  }

  int64_t size_of(ValueId buffer) const { return program_.values[buffer].bytes(); }

  void allocate(ValueId value, int device, int node) {
    values_[value].buffer = value;
    values_[value].holders = 1;
    values_[value].device = device;
    values_[value].born = node;
    count(value, 1);
  }

  void alias(ValueId value, ValueId of) { ++values_[values_[value].buffer = values_[of].buffer].holders; }

  void drop(ValueId value, int node) {
    const ValueId buffer = values_[value].buffer;
    if (--values_[buffer].holders > 0) return;
    values_[buffer].freed = node;
    count(buffer, -1);
  }

  /// Of the bytes of the node's tensors, those in a table that it neither reads nor writes.
  int64_t untouched(int n) const {
    const Node& node = program_.nodes[n];
    if (node.work != Work::kMemoryBound || node.inputs.empty() || node.outputs.empty()) return 0;
    const Type& table = program_.values[node.inputs.front()];
    const int64_t rest = table.bytes() - static_cast<int64_t>(node.flops) * item_size(table.dtype);
    if (rest <= 0 || node.op == OpKind::kFused || node.op == OpKind::kGenerated || node.op == OpKind::kChain) return 0;
    if (const std::vector<Step::Reuse>& reuses = plan_.steps[n].reuses; !reuses.empty())
      return reuses.front().operand == 0 ? 2 * rest : 0;
    const Rule* rule = find_rule(node.op.name());
    return rule != nullptr && rule->is_lookup ? rest : 0;
  }

  bool copies(const Node& node) const {
    if (is_copy(node)) return !shared_;
    if (node.op == OpKind::kNarrow) return shard_dim_of(node).outer > 1;
    return node.op == OpKind::kSend && !values_[node.inputs.front()].dense;
  }

  bool stays_dense(const Node& node) const {
    const ValueId source = node.inputs.front();
    if (!values_[source].dense || node.op == OpKind::kSlice || node.op == OpKind::kExpand) return false;
    return node.op != OpKind::kNarrow || is_contiguous(program_.values[source], shard_dim_of(node));
  }

  int64_t scratch_of(const Node& node) const {
    if (node.work == Work::kNone) return 0;
    int64_t bytes = workspace_bytes(program_, node, cluster_);
    const Rule* rule = find_rule(node.op.name());
    if (rule == nullptr) return bytes;
    for (const ValueId input : node.inputs) {
      if (!rule->any_strides && !values_[input].dense && program_.values[input].dense) bytes += size_of(input);
    }
    return bytes;
  }

  const Plan& plan_;
  const Graph& program_;
  const Cluster& cluster_;
  const std::vector<int64_t>& held_;
  bool shared_;
  Forecast& forecast_;
  std::vector<Value> values_;
  std::vector<int64_t> used_;
  std::vector<char> has_ring_;
  /// By their size.
  std::map<int64_t, Blocks> pinned_;
};

/// If its memory policy receives ahead, a machine makes room for all that it will receive when the run starts, and may
/// hold all that it sends until the run ends.
void add_messages(const Cluster& cluster, const Plan& plan, Forecast& forecast) {
  std::vector<bool> is_input(plan.program.values.size());
  for (const ValueId input : plan.program.inputs) is_input[input] = true;
  for (size_t n = 0; n < plan.steps.size(); ++n) {
    const Node& node = plan.program.nodes[n];
    const int sender = plan.steps[n].sender;
    if (node.op != OpKind::kTransfer || !cluster.crosses(sender, node.device)) continue;
    const int64_t bytes = plan.program.values[node.outputs.front()].bytes();
    forecast.devices[node.device].peak_bytes += bytes;
    if (sender != kHost && !is_input[node.inputs.front()]) forecast.devices[sender].peak_bytes += bytes;
  }
}

Forecast::Offloaded offloaded_kinds(const Problem& problem, const Plan& plan) {
  Forecast::Offloaded found;
  for (size_t i = 0; i < problem.inputs.size(); ++i) {
    const Problem::Input& input = problem.inputs[i];
    if (!plan.input_shardings[i].offloaded) continue;
    const bool is_weight = input.parameter || !input.donated;
    (is_weight       ? found.weights
     : input.updated ? found.state
                     : found.activations) += problem.graph.values[problem.graph.inputs[i]].bytes();
  }
  for (const int output : problem.new_state) {
    if (plan.output_shardings[output].offloaded)
      found.state += problem.graph.values[problem.graph.outputs[output]].bytes();
  }
  for (const Node& node : plan.program.nodes) {
    if (node.op == OpKind::kOffload)
      found.activations += plan.program.values[node.outputs.front()].bytes() * plan.groups.size_of(node.device);
  }
  return found;
}

void count_host_copies(const Plan& plan, int n, Forecast::Device& device) {
  const Node& node = plan.program.nodes[n];
  if (is_host_copy(node)) {
    (node.op == OpKind::kFetch ? device.fetched_bytes : device.offloaded_bytes) +=
        plan.program.values[node.outputs.front()].bytes();
  } else if (is_streamed(plan, n)) {
    const StreamedTensors tensors(plan, n);
    device.fetched_bytes += tensors.uploaded_bytes;
    device.offloaded_bytes += tensors.downloaded_bytes;
  }
}

}  // namespace

std::string largest_text(const std::vector<Forecast::Tensor>& tensors) {
  std::string text;
  for (const Forecast::Tensor& tensor : tensors) {
    text += (text.empty() ? " The largest tensors are " : ", ") + to_text(tensor.type) + " (" +
            bytes_text(tensor.type.bytes()) + (tensor.op.empty() ? ")" : ", from " + tensor.op + ")");
  }
  return text.empty() ? text : text + ".";
}

Profile profile(const Problem& problem, const Plan& plan) {
  const Cluster& cluster = problem.cluster;
  Forecast forecast{.devices = std::vector<Forecast::Device>(cluster.size())};
  MemoryWalk memory(problem, plan, forecast);
  Timeline timeline(problem, plan);
  std::vector<double> seconds(plan.program.nodes.size());
  for (int n = 0; n < std::ssize(plan.program.nodes); ++n) {
    seconds[n] = timeline.add(n, memory.visit(n));
    const int device = plan.program.nodes[n].device;
    if (device == kHost) continue;
    forecast.devices[device].busy_seconds += seconds[n];
    count_host_copies(plan, n, forecast.devices[device]);
  }
  forecast.seconds = timeline.seconds();
  forecast.host_bytes = memory.host_bytes();
  if (plan.config.memory.offloads) forecast.offloaded = offloaded_kinds(problem, plan);
  memory.name_the_largest();
  for (int device = 0; device < cluster.size(); ++device)
    forecast.devices[device] = Forecast::Device(forecast.devices[plan.groups.leader_of(device)]);
  if (receives_ahead(plan, cluster)) add_messages(cluster, plan, forecast);
  return {std::move(forecast), memory.buffers(), std::move(seconds), timeline.ends()};
}

}  // namespace tutti
