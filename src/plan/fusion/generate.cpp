#include "plan/fusion/generate.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "plan/fusion/indexing.h"
#include "plan/fusion/tasks.h"
#include "rules/table.h"

namespace tutti {
namespace {

bool generates_for(const Cluster& cluster, const Node& node) {
  return node.device != kHost && node.work != Work::kFallback && cluster.devices[node.device].generates_kernels();
}

/// The name of the argument to guard, and how many values it may have. Null if the node needs no guard of its own.
std::pair<const char*, int64_t> indexing_of(const Graph& program, const Node& node) {
  const auto shape_of = [&](const char* name) -> const Shape& {
    return program.values[node.inputs[std::get<Operand>(*node.find(name)).index]].shape;
  };
  if (node.find("guarded") != nullptr) return {nullptr, 0};
  if (node.op == "aten::embedding") return {"indices", shape_of("weight")[0]};
  if (node.op == "aten::embedding_dense_backward") return {"indices", std::get<int64_t>(*node.find("num_weights"))};
  if ((node.op == "aten::nll_loss_forward" || node.op == "aten::nll_loss_backward") && shape_of("self").size() == 2)
    return {"target", shape_of("self")[1]};
  return {nullptr, 0};
}

bool is_repeatable(const Node& node) {
  const Rule* rule = find_rule(node.op.name());
  const auto takes_number = [](const Arg& arg) { return std::holds_alternative<Slot>(arg.value); };
  return is_transparent_view(node) || node.op == OpKind::kGuard ||
         (rule != nullptr && rule->formula != nullptr && node.inputs.size() == 1 && node.outputs.size() == 1 &&
          std::ranges::none_of(node.args, takes_number));
}

}  // namespace

void add_guards(Graph& program, const Cluster& cluster) {
  for (Node& node : std::exchange(program.nodes, {})) {
    const auto [name, size] =
        generates_for(cluster, node) ? indexing_of(program, node) : std::pair<const char*, int64_t>();
    if (size > 0) {
      ValueId& indices = node.inputs[std::get<Operand>(*node.find(name)).index];
      Type type = program.values[indices];
      type.dense = true;
      if (type.dtype != DType::kInt) type.dtype = DType::kLong;
      Node guard{.op = OpKind::kGuard,
                 .args = {{"self", Operand{0}},
                          {"size", size},
                          {"ignore_index", std::monostate{}},
                          {"stands_for", node.op.name()}},
                 .inputs = {indices},
                 .outputs = {program.add_value(std::move(type))},
                 .origin = node.origin,
                 .device = node.device,
                 .work = Work::kMemoryBound};
      if (const auto* ignored = std::get_if<int64_t>(node.find("ignore_index"))) {
        guard.set("ignore_index", *ignored);
        // The guard turns an ignored label outside the classes into their neighbour.
        node.set("ignore_index", std::clamp<int64_t>(*ignored, -1, size));
      }
      indices = guard.outputs.front();
      node.set("guarded", true);
      program.nodes.push_back(std::move(guard));
    }
    program.nodes.push_back(std::move(node));
  }
}

void merge_duplicates(Graph& program, const Cluster& cluster) {
  std::vector<ValueId> renamed(program.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> is_output(renamed.size());
  for (const ValueId output : program.outputs) is_output[output] = true;
  std::multimap<ValueId, const Node*> by_operand;
  for (Node& node : program.nodes) {
    for (ValueId& input : node.inputs) input = renamed[input];
    if (!generates_for(cluster, node) || !is_repeatable(node) || is_output[node.outputs.front()]) continue;
    const auto is_equal = [&](const auto& entry) {
      const Node& other = *entry.second;
      if (other.op != node.op || program.values[other.outputs.front()] != program.values[node.outputs.front()])
        return false;
      if (node.op == OpKind::kGuard)
        return std::equal(node.args.begin(), node.args.end() - 1, other.args.begin(), other.args.end() - 1);
      // What the backward pass computes again, it does so as not to keep it.
      return other.args == node.args && (node.work == Work::kNone || other.origin.backward == node.origin.backward);
    };
    const auto [first, end] = by_operand.equal_range(node.inputs.front());
    if (const auto equal = std::find_if(first, end, is_equal); equal != end) {
      renamed[node.outputs.front()] = equal->second->outputs.front();
    } else {
      by_operand.emplace(node.inputs.front(), &node);
    }
  }
  drop_dead_nodes(program);
}

void generate_kernels(Graph& program, const Cluster& cluster, MemoryPolicy memory) {
  if (std::ranges::none_of(cluster.devices, &Cluster::Device::generates_kernels)) return;
  add_guards(program, cluster);
  merge_duplicates(program, cluster);
  FusionTasks tasks(program, cluster);
  recompute_cheap_values(tasks);
  merge_loops(tasks, memory);
  gather_tables(tasks, cluster, memory);
  std::move(tasks).write_back();
}

std::vector<std::vector<int>> overwritable_operands(const Graph& program, const Node& node) {
  std::vector<int> loads(node.inputs.size());
  for (const Loop& loop : loops_in(node)) {
    for (const TypedTerm& term : loop.terms) {
      if (term.opcode == Opcode::kLoad) ++loads[term.index];
    }
  }
  std::vector<std::vector<int>> operands(node.outputs.size());
  for (const Loop& loop : loops_in(node)) {
    for (const Store& store : loop.stores) {
      const Type& result = program.values[node.outputs[store.index]];
      // One thread writes all the results of a column, after every other has read it. So an update that sums its
      // gradient's partial results still works in place.
      const bool by_column =
          loop.has_column_reductions() && dims_of(store.access) == (loop.all_dims() & ~loop.outer_dims());
      if (!by_column && dims_of(store.access) != loop.all_dims()) continue;
      if (result.numel() != (by_column ? loop.columns() : product(loop.sizes))) continue;
      for (const TypedTerm& term : loop.terms) {
        if (term.opcode != Opcode::kLoad || loads[term.index] != 1 || term.access != store.access) continue;
        const Type& operand = program.values[node.inputs[term.index]];
        if (std::tie(operand.dtype, operand.shape, operand.order) == std::tie(result.dtype, result.shape, result.order))
          operands[store.index].push_back(term.index);
      }
    }
  }
  return operands;
}

int64_t partial_bytes(const Node& node) {
  int64_t bytes = 0;
  for (const Loop& loop : loops_in(node)) {
    if (!loop.has_row_reductions()) continue;
    for (const TypedTerm& term : loop.terms) {
      if (loop.reduces_columns(term))
        bytes += std::min(loop.rows() / kFewestRowsInChunk, kMostRowChunks) * loop.columns() * item_size(term.dtype);
    }
  }
  return bytes;
}

}  // namespace tutti
