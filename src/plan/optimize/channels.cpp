#include "plan/optimize/channels.h"

#include <algorithm>

#include "rules/table.h"

namespace tutti {
namespace {

/// cuDNN then copies each weight into that order, which only large images repay.
constexpr int64_t kLeastOnGpu = int64_t{1} << 22;

/// The node's results have their dimensions where its operands do, and it takes those in any order.
bool passes_order_on(const Node& node) {
  if (node.find("in_order") != nullptr) return false;
  if (node.op == OpKind::kNarrow || node.op == OpKind::kConcat || node.op == OpKind::kTransfer ||
      node.op == OpKind::kSend)
    return true;
  const Rule* rule = find_rule(node.op.name());
  return rule != nullptr && !rule->view && node.work != Work::kFallback && (rule->any_strides || rule->channels_last);
}

}  // namespace

void put_channels_last(Graph& program, const Cluster& cluster) {
  const bool generates = std::ranges::all_of(cluster.devices, &Cluster::Device::generates_kernels);
  const auto gains = [&](const Node& node) {
    return node.work == Work::kConvolution &&
           (!generates ||
            (node.outputs.front() != kNoValue && program.values[node.outputs.front()].numel() >= kLeastOnGpu));
  };
  if ((!generates && !std::ranges::all_of(cluster.devices, &Cluster::Device::has_own_cpu_kernels)) ||
      std::ranges::none_of(program.nodes, gains)) {
    return;
  }
  std::vector<bool> fixed(program.values.size());
  for (const Node& node : program.nodes) {
    if ((node.work == Work::kNone && node.op != OpKind::kSend) || passes_order_on(node)) continue;
    for (const ValueId input : node.inputs) fixed[input] = true;
  }
  std::vector<bool> changed(program.values.size());
  for (const Node& node : program.nodes) {
    const bool convolves = node.work == Work::kConvolution;
    const auto is_changed = [&](ValueId input) { return changed[input]; };
    if (!convolves && (std::ranges::none_of(node.inputs, is_changed) || !passes_order_on(node))) continue;
    // A convolution's second result is the gradient of its weight.
    for (const ValueId output : std::span(node.outputs).first(convolves ? 1 : node.outputs.size())) {
      if (output == kNoValue || fixed[output]) continue;
      Type& type = program.values[output];
      if (type.rank() != 4 || (convolves && (generates ? widened(type.dtype) : type.dtype) != DType::kFloat)) continue;
      type.order = order_of(type.shape, dense_strides(type.shape, Ints{0, 2, 3, 1}));
      changed[output] = true;
    }
  }
}

}  // namespace tutti
