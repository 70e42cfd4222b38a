#include "plan/propagate/casts.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace tutti {

Graph with_casts_merged(Graph graph) {
  std::vector<ValueId> renamed(graph.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> is_output(renamed.size());
  for (const ValueId output : graph.outputs) is_output[output] = true;
  std::map<ValueId, const Node*> last_cast;
  bool any = false;
  for (Node& node : graph.nodes) {
    for (ValueId& input : node.inputs) input = renamed[input];
    if (node.origin.backward) last_cast.clear();
    if (node.op != OpKind::kConvert || node.origin.backward || is_output[node.outputs.front()]) continue;
    const Node*& last = last_cast[node.inputs.front()];
    const bool is_equal = last != nullptr && last->origin.pin == node.origin.pin &&
                          graph.values[last->outputs.front()] == graph.values[node.outputs.front()];
    if (is_equal) renamed[node.outputs.front()] = last->outputs.front();
    if (!is_equal) last = &node;
    any = any || is_equal;
  }
  if (any) drop_dead_nodes(graph);
  return graph;
}

}  // namespace tutti
