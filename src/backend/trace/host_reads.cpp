#include "backend/trace/host_reads.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <numeric>

#include "rules/table.h"
#include "runtime/kernel.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

constexpr size_t kMostHostOps = 8;
constexpr int64_t kMostHostElements = 4096;

bool suits_host(const ValueRef& value, const Pool& pool) {
  if (!value || value->pin != kUnpinned || value->type->numel() > kMostHostElements) return false;
  const DistributedBuffer* buffer = value->buffer.get();
  return (value->type->dtype == DType::kBool || value->type->dtype == DType::kLong) &&
         (buffer == nullptr ||
          (buffer->ready() && buffer->recipe() == nullptr && buffer->planned(pool.id()).on_host() &&
           !buffer->failure() && !buffer->staleness() && buffer->sharding_on(pool.hardware()).on_host()));
}

bool suits_host(const PendingOp& op, const Pool& pool) {
  const auto suits = [&](const ValueRef& value) { return suits_host(value, pool); };
  const Rule* rule = find_rule(op.call->node.op.name());
  return rule != nullptr && !rule->fallible && op.section->kind != SectionKind::kStep &&
         std::ranges::all_of(op.inputs, suits) && std::ranges::all_of(op.outputs, suits);
}

}  // namespace

void run_op(const PendingOp& op, HostTensors& made) {
  Graph graph;
  Node node = op.call->node;
  std::vector<at::Tensor> inputs;
  for (const ValueRef& input : op.inputs) {
    graph.add_value(*input->type);
    inputs.push_back(input->buffer ? input->buffer->whole(wait_forever) : made.at(input.get()));
  }
  node.inputs.resize(inputs.size());
  std::iota(node.inputs.begin(), node.inputs.end(), 0);
  for (const ValueRef& output : op.outputs) node.outputs.push_back(graph.add_value(*output->type));
  std::vector<at::Tensor> outputs(op.outputs.size());
  static const auto* const one_cpu = new Cluster(Cluster::of_cpus(1));
  Checks none;
  kernel_for(graph, node, *one_cpu)({nullptr, inputs, outputs, {op.numbers.data(), op.numbers.size()}, none, 0});
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Type& type = *op.outputs[i]->type;
    made[op.outputs[i].get()] = copy_in_order(outputs[i], type.order, to_aten(type.dtype));
  }
}

bool run_on_host(std::span<const PendingOp> ops, Pool& pool) {
  if (ops.size() > kMostHostOps || !std::ranges::all_of(ops, [&](const PendingOp& op) { return suits_host(op, pool); }))
    return false;
  HostTensors made;
  try {
    // The profiler has seen these ops already, when they were recorded.
    const at::DisableRecordFunctionGuard unprofiled;
    pool.on_host([&] {
      for (const PendingOp& op : ops) run_op(op, made);
    });
  } catch (const std::exception&) {
    // A launch deals with it as with any other failure.
    return false;
  }
  for (auto& [value, tensor] : made) {
    value->buffer = std::make_shared<DistributedBuffer>(*value->type, Sharding::whole(kHost), 0);
    value->buffer->set({.tensors = {std::move(tensor)}});
    value->predecessor.reset();
    value->preview.reset();
  }
  return true;
}

}  // namespace tutti
