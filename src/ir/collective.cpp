#include "ir/collective.h"

#include <array>

namespace tutti {

const char* name_of(CollectiveKind kind) {
  return std::array{
      "send", "broadcast", "scatter", "all-gather", "all-to-all", "reduce-scatter", "all-reduce"}[static_cast<size_t>(
      kind)];
}

std::vector<Inflow> inflows_of(const Graph& program, const Node& node) {
  if (!is_copy(node) || node.op == OpKind::kOffload) return {};
  const Type& result = program.values[node.outputs.front()];
  if (node.op == OpKind::kTransfer) return {{static_cast<int>(std::get<int64_t>(*node.find("from"))), result.bytes()}};
  if (node.op == OpKind::kFetch) return {{kHost, result.bytes()}};
  std::vector<Inflow> inflows;
  for (const Pulls::Copy& copy : body_of<Pulls>(node).copies) {
    if (copy.from != node.device) inflows.push_back({copy.from, copy.total() * item_size(result.dtype)});
  }
  return inflows;
}

}  // namespace tutti
