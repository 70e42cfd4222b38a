#include "runtime/descent.h"

#include <ATen/ops/arange.h>

#include <array>

#include "rules/rewriter.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

constexpr int64_t kRows = 12;
constexpr int64_t kWidth = 32;

at::Tensor pattern(int64_t rows, int seed) {
  return at::arange(rows * kWidth, at::kDouble).add(seed).square().sin().div(4).view({rows, kWidth});
}

}  // namespace

Config config_of(DeviceKind kind, int count, Strategy strategy) {
  Config config;
  config.assumed = Assumed::kCpu;
  config.strategy = strategy;
  for (int index = 0; index < count; ++index) config.devices.push_back({kind, kind == DeviceKind::kCpu ? 0 : index});
  return config;
}

Descent::Descent(int seed)
    : table_(pattern(kRows, seed)),
      first_weights_(pattern(kWidth, seed + 1)),
      weights_(DistributedBuffer::on_host(first_weights_.clone())),
      velocity_(DistributedBuffer::on_host(first_weights_.new_zeros({kWidth, kWidth}))) {}

std::shared_ptr<PlanRequest> Descent::request(const Pool& pool) const {
  using Value = Rewriter::Value;
  auto request = std::make_shared<PlanRequest>();
  Problem& problem = request->problem;
  Graph& graph = problem.graph;
  const auto input = [&](const Type& type, const Problem::Input& facts) {
    problem.inputs.push_back(facts);
    return Value{graph.inputs.emplace_back(graph.add_value(type))};
  };
  const Value table = input(type_of(table_), {Sharding::whole(kHost), true});
  const Value ids = input({DType::kLong, {kRows}}, {Sharding::whole(kHost), true});
  const Value w = input(weights_->type(), {weights_->planned(pool.id()), true, true});
  const Value velocity = input(velocity_->type(), {velocity_->planned(pool.id()), true});

  const Node none;
  Rewriter r(graph, none, {});
  const Value x = r.call("aten::embedding", {{"weight", table}, {"indices", ids}});
  const Value y = r.call("aten::mm", {{"self", x}, {"mat2", w}});
  const Value transposed = r.call(OpKind::kPermute, {{"self", x}, {"dims", Ints{1, 0}}});
  const Value gradient = r.call("aten::mm", {{"self", transposed}, {"mat2", y}});
  const Value faster = r.call("aten::add.Tensor", {{"self", gradient}, {"other", velocity}, {"alpha", 0.9}});
  const Value moved = r.call("aten::add.Tensor", {{"self", w}, {"other", faster}, {"alpha", -0.01}});
  graph.outputs = {moved.id, faster.id};
  problem.replaces = {2, 3};
  problem.inputs[2].updated = problem.inputs[3].updated = true;
  for (int op = 0; op < std::ssize(graph.nodes); ++op) graph.nodes[op].origin.op = op;
  Lineage& lineage = request->lineage = Lineage::plain(graph);
  lineage.kinds.push_back(SectionKind::kStep);
  lineage.sections.end()[-2] = lineage.sections.back() = 1;
  lineage.predecessors[moved.id] = w.id;
  lineage.predecessors[faster.id] = velocity.id;
  return request;
}

Key Descent::key(const Pool& pool) const {
  Key key;
  key.add_sharding(weights_->planned(pool.id()));
  key.add_sharding(velocity_->planned(pool.id()));
  return key;
}

void Descent::submit(Pool& pool, const std::shared_ptr<const Program>& program, bool bad_index) {
  const std::vector<Sharding>& shardings = program->plan.output_shardings;
  Launch launch;
  launch.inputs = {{DistributedBuffer::on_host(table_.clone()), true},
                   {DistributedBuffer::on_host(at::arange(kRows, at::kLong).add(bad_index ? 1 : 0)), true},
                   {weights_, true},
                   {velocity_, true}};
  weights_ = std::make_shared<DistributedBuffer>(weights_->type(), shardings[0], pool.id());
  velocity_ = std::make_shared<DistributedBuffer>(velocity_->type(), shardings[1], pool.id());
  entry_ = pool.memory_tracker().enter(weights_, shardings[0]);
  launch.outputs = {{weights_, true}, {velocity_, true}};
  launch.request = program->request;
  for (const SectionKind kind : launch.request->lineage.kinds)
    launch.sections.push_back({std::make_shared<Section>(author_, kind)});
  launch.trains = true;
  pool.executor().submit(program, std::move(launch));
}

at::Tensor Descent::expected(int steps) const {
  at::Tensor w = first_weights_;
  at::Tensor velocity = w.new_zeros(w.sizes());
  for (int step = 0; step < steps; ++step) {
    velocity = table_.t().mm(table_.mm(w)).add(velocity, 0.9);
    w = w.add(velocity, -0.01);
  }
  return w;
}

}  // namespace tutti
