#include "plan/fusion/tasks.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "plan/fusion/bucket_loops.h"
#include "plan/fusion/indexing.h"
#include "rules/table.h"

namespace tutti {
namespace {

void add_once(std::vector<ValueId>& values, ValueId value) {
  if (value != kNoValue && std::ranges::find(values, value) == values.end()) values.push_back(value);
}

std::vector<int> listed(DimMask dims, const Loop& loop) {
  std::vector<int> list;
  for (int dim = 0; dim < std::ssize(loop.sizes); ++dim) {
    if ((dims >> dim & 1) != 0 && loop.sizes[dim] > 1) list.push_back(dim);
  }
  return list;
}

std::optional<Loop> loop_for(const Graph& program, const Node& node) {
  std::optional<Loop> loop = loop_of_bucket(program, node);
  return loop ? loop : loop_of(program, node);
}

/// A new value that holds a term which varies along `dims`.
Store new_home(Graph& program, const Loop& loop, int term, DimMask dims) {
  Type type{loop.terms[term].dtype};
  const std::vector<int> kept = listed(dims, loop);
  for (const int dim : kept) type.shape.push_back(loop.sizes[dim]);
  const Ints strides = dense_strides(type.shape, {});
  Access access{.strides = Ints(loop.sizes.size())};
  for (size_t i = 0; i < kept.size(); ++i) access.strides[kept[i]] = strides[i];
  return {term, program.add_value(std::move(type)), std::move(access)};
}

}  // namespace

FusionTasks::FusionTasks(Graph& program, const Cluster& cluster)
    : program_(program), base_(program.values.size()), view_(program.values.size(), -1) {
  std::iota(base_.begin(), base_.end(), 0);
  const int count = static_cast<int>(program.nodes.size());
  std::vector<int> loop_behind(program.values.size(), -1);
  for (int n = 0; n < count; ++n) {
    Node& node = program.nodes[n];
    const bool generates = node.device != kHost && cluster.devices[node.device].generates_kernels();
    if (generates && is_transparent_view(node)) {
      base_[node.outputs.front()] = base_[node.inputs.front()];
      view_[node.outputs.front()] = n;
    } else if (auto loop = generates ? loop_for(program, node) : std::nullopt) {
      // Messages name a kernel after its last op, and a cast or copy at its end would tell the reader nothing.
      if (const int source = node.op == OpKind::kConvert ? loop_behind[base_[node.inputs.front()]] : -1; source >= 0)
        node.set("stands_for", op_of(program.nodes[source]));
      for (const ValueId output : node.outputs) {
        if (output != kNoValue) loop_behind[output] = n;
      }
      add_loops(n, std::move(*loop));
    } else {
      all.push_back({n});
    }
  }
  drop_unread_stores();
  put_guards_first();
}

/// Its check is then over sooner, and it keeps no two loops apart.
void FusionTasks::put_guards_first() {
  std::vector<size_t> ready_at(program_.values.size());
  std::vector<std::pair<size_t, FusionTask>> placed;
  for (FusionTask& task : std::exchange(all, {})) {
    if (task.node < 0) continue;
    const size_t place = node_of(task).op == OpKind::kGuard ? ready_at[reads(task).front()] : placed.size() + 1;
    for (const ValueId value : writes(task)) ready_at[value] = place;
    placed.emplace_back(place, std::move(task));
  }
  std::ranges::stable_sort(placed, {}, [](const auto& entry) { return entry.first; });
  for (auto& [place, task] : placed) all.push_back(std::move(task));
}

void FusionTasks::add_loops(int node, Loop whole) {
  const Node origin = program_.nodes[node];
  for (TypedTerm& term : whole.terms) {
    if (term.opcode == Opcode::kLoad) term.index = origin.inputs[term.index];
    // Each device of a group gets its own offset when the plan is instantiated.
    const auto* variation = std::get_if<int64_t>(origin.find(kVaries));
    if (term.opcode == Opcode::kIndex && variation != nullptr) term.index = static_cast<int>(*variation) + 1;
  }
  const std::vector<Store> stores = std::exchange(whole.stores, {});
  const std::vector<DimMask> variation = variation_of(whole);
  // Once a term has a home, later loops load it from there.
  const auto settle = [&](const Store& home) {
    whole.terms[home.term] = {
        .opcode = Opcode::kLoad, .dtype = whole.terms[home.term].dtype, .index = home.index, .access = home.access};
  };
  const size_t first = all.size();
  for (int term = 0; term < std::ssize(whole.terms); ++term) {
    if (whole.terms[term].is_reduction()) {
      whole.stores = {new_home(program_, whole, term, variation[term])};
      add_loop(node, whole, variation[term] | dims_of(whole.terms[term].access));
      settle(whole.stores.front());
    }
    for (int result = 0; result < std::ssize(origin.outputs); ++result) {
      whole.stores.clear();
      std::ranges::copy_if(stores, std::back_inserter(whole.stores), [&](const Store& s) { return s.index == result; });
      if (whole.stores.empty() || std::ranges::max(whole.stores, {}, &Store::term).term != term) continue;
      for (Store& store : whole.stores) store.index = origin.outputs[result];
      const DimMask dims = dims_of(whole.stores.front().access);
      add_loop(node, whole, dims);
      if (whole.stores.size() == 1 && dims == variation[term] && arity(whole.terms[term].opcode) > 0)
        settle(whole.stores.front());
    }
  }
  // The first may be inlined and dropped, while the op's main result is most often its last.
  if (all.size() > first) all.back().flops = origin.flops;
  for (const ValueId output : origin.outputs) {
    if (output == kNoValue || program_.values[output].numel() > 0) continue;
    all.push_back({static_cast<int>(program_.nodes.size())});
    program_.nodes.push_back({.op = OpKind::kFull,
                              .args = {{"value", int64_t{0}}},
                              .outputs = {output},
                              .origin = origin.origin,
                              .device = origin.device,
                              .work = Work::kMemoryBound});
  }
}

void FusionTasks::add_loop(int node, Loop loop, DimMask dims) {
  loop = rebuilt(loop);
  reorder_dims(loop, listed(dims, loop));
  for (const Store& store : loop.stores) fit_to_shape(loop, store.access, program_.values[store.index].shape);
  for (TypedTerm& term : loop.terms) {
    if (term.opcode != Opcode::kLoad) continue;
    fit_to_shape(loop, term.access, program_.values[term.index].shape);
    while (base_of(term.index) != term.index && look_through(loop, term, program_, program_.nodes[view_[term.index]])) {
    }
  }
  all.push_back({node, {std::move(loop)}});
}

std::vector<ValueId> FusionTasks::reads(const FusionTask& task) const {
  std::vector<ValueId> values;
  if (task.loops.empty()) {
    for (const ValueId input : node_of(task).inputs) values.push_back(base_of(input));
  }
  for (const Loop& loop : task.loops) {
    for (const TypedTerm& term : loop.terms) {
      if (term.opcode == Opcode::kLoad) add_once(values, base_of(term.index));
    }
  }
  return values;
}

std::vector<ValueId> FusionTasks::writes(const FusionTask& task) const {
  std::vector<ValueId> values;
  if (task.loops.empty()) {
    for (const ValueId output : node_of(task).outputs) add_once(values, output);
  }
  for (const Loop& loop : task.loops) {
    for (const Store& store : loop.stores) add_once(values, store.index);
  }
  return values;
}

int64_t FusionTasks::bytes_of(const std::vector<ValueId>& values) const {
  int64_t bytes = 0;
  for (const ValueId value : values) bytes += program_.values[value].bytes();
  return bytes;
}

std::vector<bool> FusionTasks::needed_in_memory() const {
  std::vector<bool> needed(program_.values.size());
  for (const ValueId output : program_.outputs) needed[base_of(output)] = true;
  for (const FusionTask& task : all) {
    if (task.node < 0 || !task.loops.empty()) continue;
    for (const ValueId value : reads(task)) needed[value] = true;
  }
  return needed;
}

void FusionTasks::drop_unread_stores() {
  std::vector<bool> read(program_.values.size());
  for (const ValueId output : program_.outputs) read[base_of(output)] = true;
  // What a dropped loop did is now done by those that read it, and counts for the next loop of its device.
  std::unordered_map<int, FusionTask*> next;
  for (size_t place = all.size(); place-- > 0;) {
    FusionTask& task = all[place];
    if (task.node < 0) continue;
    if (task.loops.empty()) {
      // A formula may need no more than the shape of an operand, which is then neither made nor sent.
      if (may_fail_on_data(node_of(task)) ||
          std::ranges::any_of(writes(task), [&](ValueId v) -> bool { return read[v]; })) {
        for (const ValueId value : reads(task)) read[value] = true;
      } else {
        task = {};
      }
      continue;
    }
    Loop& loop = task.loops.front();
    FusionTask*& heir = next[node_of(task).device];
    if (std::erase_if(loop.stores, [&](const Store& store) { return !read[store.index]; }) > 0) loop = rebuilt(loop);
    if (loop.stores.empty()) {
      if (heir != nullptr) heir->flops += task.flops;
      task = {};
      continue;
    }
    heir = &task;
    for (const ValueId value : reads(task)) read[value] = true;
  }
}

Node FusionTasks::generated_node(FusionTask& task) const {
  const Node& last = node_of(task);
  Node node{.op = OpKind::kGenerated,
            .origin = last.origin,
            .device = last.device,
            .work = Work::kMemoryBound,
            .flops = task.flops};
  std::unordered_map<ValueId, int> positions;
  const auto position_in = [&](std::vector<ValueId>& list, ValueId value) {
    const auto [entry, is_new] = positions.try_emplace(value, static_cast<int>(list.size()));
    if (is_new) list.push_back(value);
    return entry->second;
  };
  for (Loop& loop : task.loops) {
    for (TypedTerm& term : loop.terms) {
      if (term.opcode == Opcode::kLoad) term.index = position_in(node.inputs, term.index);
    }
    for (Store& store : loop.stores) store.index = position_in(node.outputs, store.index);
  }
  node.set("stands_for", op_of(last));
  node.set("body", std::make_shared<const LoopTable>(LoopTable{std::move(task.loops)}));
  return node;
}

void FusionTasks::write_back() && {
  std::vector<Node> nodes;
  const auto make_views = [&](ValueId value) {
    const auto end = std::ssize(nodes);
    while (value < std::ssize(view_) && view_[value] >= 0) {
      Node& view = program_.nodes[std::exchange(view_[value], -1)];
      value = view.inputs.front();
      nodes.insert(nodes.begin() + end, std::move(view));
    }
  };
  for (FusionTask& task : all) {
    if (task.node < 0) continue;
    Node node = task.loops.empty() ? std::move(program_.nodes[task.node]) : generated_node(task);
    std::ranges::for_each(node.inputs, make_views);
    nodes.push_back(std::move(node));
  }
  std::ranges::for_each(program_.outputs, make_views);
  program_.nodes = std::move(nodes);
}

}  // namespace tutti
