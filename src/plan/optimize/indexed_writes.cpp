#include "plan/optimize/indexed_writes.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "ir/loop.h"
#include "rules/table.h"

namespace tutti {
namespace {

/// Copying a smaller table, or one that is mostly written anyway, takes no longer than a guard.
constexpr int64_t kLeastTableBytes = 1 << 16;
constexpr double kMostWritten = 0.25;

/// What a bad index is called, and whether one may count from the end.
enum class Indices : uint8_t { kSlices, kElements, kFromEitherEnd, kAdvanced };

struct WriteKind {
  std::string_view op;
  Indices indices;
  bool writes;
};

const WriteKind* kind_of(const Node& node) {
  using enum Indices;
  static constexpr auto kKinds = std::to_array<WriteKind>({
      {"aten::embedding", kSlices, false},
      {"aten::index_select", kSlices, false},
      {"aten::gather", kElements, false},
      {"aten::index.Tensor", kAdvanced, false},
      {"aten::index_add", kSlices, true},
      {"aten::index_reduce", kSlices, true},
      {"aten::index_copy", kElements, true},
      {"aten::index_fill.int_Scalar", kFromEitherEnd, true},
      {"aten::scatter.src", kElements, true},
      {"aten::scatter.value", kElements, true},
      {"aten::scatter_add", kElements, true},
      {"aten::scatter_reduce.two", kElements, true},
      {"aten::index_put", kAdvanced, true},
      {"aten::_index_put_impl", kAdvanced, true},
  });
  const auto* found = std::ranges::find(kKinds, node.op.name(), &WriteKind::op);
  return node.work == Work::kMemoryBound && found != kKinds.end() ? found : nullptr;
}

bool is_worth_it(const Graph& program, const Node& node) {
  const WriteKind* kind = kind_of(node);
  if (kind == nullptr || !kind->writes) return false;
  const Type& table = program.values[node.inputs.front()];
  return table.bytes() >= kLeastTableBytes && node.flops <= kMostWritten * static_cast<double>(table.numel());
}

/// Each operand that holds indices, and the dimension of the table that they point into. Empty if one is a mask, or
/// has no elements: the others may then be anything.
std::vector<std::pair<int, int64_t>> indices_of(const Graph& program, const Node& node) {
  const Type& table = program.values[node.inputs.front()];
  // A write in place cannot fall back to the host, so every accelerator must have its kernel.
  const bool is_common = is_loop_dtype(table.dtype) && (table.dtype != DType::kBool || node.find("reduce") == nullptr);
  if (table.rank() == 0 || table.numel() == 0 || !is_common) return {};
  std::vector<std::pair<int, int64_t>> found;
  if (const auto* list = std::get_if<Operands>(node.find("indices"))) {
    for (int64_t dim = 0; dim < std::ssize(*list); ++dim) {
      if ((*list)[dim].index >= 0) found.emplace_back((*list)[dim].index, dim);
    }
  } else if (const auto* one = std::get_if<Operand>(node.find("indices"))) {
    found.emplace_back(one->index, 0);
  } else {
    found.emplace_back(std::get<Operand>(*node.find("index")).index,
                       wrap_dim(std::get<int64_t>(*node.find("dim")), table.rank()));
  }
  const auto is_index = [&](const std::pair<int, int64_t>& each) {
    const Type& type = program.values[node.inputs[each.first]];
    return (type.dtype == DType::kLong || type.dtype == DType::kInt) && type.numel() > 0;
  };
  if (!std::ranges::all_of(found, is_index)) found.clear();
  return found;
}

void add_guards(Graph& program) {
  for (Node& node : std::exchange(program.nodes, {})) {
    const WriteKind* kind = kind_of(node);
    const auto indices = kind != nullptr ? indices_of(program, node) : std::vector<std::pair<int, int64_t>>();
    for (const auto& [operand, dim] : indices) {
      Type type = program.values[node.inputs[operand]];
      type.dense = true;
      Node guard{.op = OpKind::kGuard,
                 .args = {{"self", Operand{0}},
                          {"size", program.values[node.inputs.front()].shape[dim]},
                          {"ignore_index", std::monostate{}},
                          {"dim", kind->indices == Indices::kSlices ? ArgValue() : ArgValue(dim)},
                          {"from_either_end", kind->indices >= Indices::kFromEitherEnd},
                          {"stands_for", node.op.name()}},
                 .inputs = {node.inputs[operand]},
                 .outputs = {program.add_value(std::move(type))},
                 .origin = node.origin,
                 .device = node.device,
                 .work = Work::kMemoryBound};
      node.inputs[operand] = guard.outputs.front();
      program.nodes.push_back(std::move(guard));
    }
    if (!indices.empty()) node.set("guarded", true);
    program.nodes.push_back(std::move(node));
  }
}

/// For each node: -1 for a guard that follows from small values alone, and for what leads to it. 1 for a write that
/// leads only to views and other writes, and for those. 0 for the rest.
std::vector<int> turns_of(const Graph& program) {
  std::vector<int> turns(program.nodes.size());
  const std::vector<int> producer = producers(program);
  std::vector<bool> is_light(turns.size());
  for (size_t n = 0; n < turns.size(); ++n) {
    const Node& node = program.nodes[n];
    const auto is_small = [&](ValueId v) { return v == kNoValue || program.values[v].bytes() < 16 * kLeastTableBytes; };
    is_light[n] = !writes_in_place(node) && !is_compute_bound(node.work) &&
                  std::ranges::all_of(node.outputs, is_small) &&
                  std::ranges::all_of(node.inputs, [&](ValueId v) { return producer[v] < 0 || is_light[producer[v]]; });
  }
  std::vector<bool> is_read(turns.size());
  for (size_t n = turns.size(); n-- > 0;) {
    const Node& node = program.nodes[n];
    if (node.op == OpKind::kGuard && is_light[n]) turns[n] = -1;
    const bool can_wait = writes_in_place(node) || node.op == OpKind::kReshape || node.op == OpKind::kPermute;
    if (turns[n] == 0 && can_wait && !is_read[n]) turns[n] = 1;
    for (const ValueId input : node.inputs) {
      if (producer[input] < 0) continue;
      if (turns[n] < 1) is_read[producer[input]] = true;
      if (turns[n] < 0) turns[producer[input]] = -1;
    }
  }
  return turns;
}

}  // namespace

bool writes_in_place(const Node& node) {
  const WriteKind* kind = node.find("guarded") != nullptr ? kind_of(node) : nullptr;
  return kind != nullptr && kind->writes;
}

void prepare_indexed_writes(Graph& program) {
  if (std::ranges::none_of(program.nodes, [&](const Node& node) { return is_worth_it(program, node); })) return;
  add_guards(program);
  const std::vector<int> turns = turns_of(program);
  std::vector<Node> nodes = std::exchange(program.nodes, {});
  for (const int turn : {-1, 0, 1}) {
    for (size_t n = 0; n < nodes.size(); ++n) {
      if (turns[n] == turn) program.nodes.push_back(std::move(nodes[n]));
    }
  }
}

}  // namespace tutti
