// Real commands, and what a worker does with any bytes that claim to be one. The tests and the fuzzer share them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "distributed/wire/codec.h"
#include "distributed/wire/divider.h"
#include "distributed/wire/validate.h"
#include "plan/search/planner.h"
#include "planning/synthetic_step.h"
#include "tutti/error.h"

namespace tutti::wire {

/// One device on rank 0 and two on rank 1, of which the last is an accelerator.
inline Cluster sample_pool(Kernels kernels = Kernels::kAuto) {
  Cluster cluster = Cluster::of_cpus(3);
  cluster.shared_memory = false;
  cluster.devices[1].rank = cluster.devices[2].rank = 1;
  cluster.devices[2].accelerator = true;
  cluster.devices[2].kernels = kernels;
  return cluster;
}

/// Two accelerators on each of two ranks.
inline Cluster sample_gpus() {
  Cluster cluster = Cluster::uniform(4, {.name = "gpu", .accelerator = true}, {});
  cluster.devices[2].rank = cluster.devices[3].rank = 1;
  return cluster;
}

inline Plan whole_plan(Strategy strategy, const Cluster& cluster = sample_pool()) {
  return Planner().plan(SyntheticStep({.blocks = 1, .rows = 6, .width = 6}).on(cluster, strategy));
}

/// Rank 1's.
inline MachinePlan sample_plan(Strategy strategy, const Cluster& cluster = sample_pool()) {
  const Plan whole = whole_plan(strategy, cluster);
  return Divider(whole, cluster).take(1);
}

/// A few nodes, which a fuzzer gets through many times as fast.
inline MachinePlan short_plan(Strategy strategy, int pin) {
  Problem problem{.graph = {}, .inputs = {}, .replaces = {1}, .cluster = sample_pool(), .strategy = strategy};
  Graph& graph = problem.graph;
  for (const bool is_weight : {false, true}) {
    graph.inputs.push_back(graph.add_value({DType::kFloat, {3, 3}}));
    problem.inputs.push_back({.sharding = Sharding::whole(kHost), .donated = true, .parameter = is_weight, .pin = pin});
  }
  const Node origin;
  Rewriter rewriter(graph, origin, {});
  const Rewriter::Value weight{graph.inputs[1]};
  const auto product = rewriter.call("aten::mm", {{"self", Rewriter::Value{graph.inputs[0]}}, {"mat2", weight}});
  graph.outputs = {rewriter.binary("aten::add.Tensor", weight, rewriter.unary("aten::relu", product)).id};
  const Plan whole = Planner().plan(problem);
  return Divider(whole, problem.cluster).take(1);
}

/// The handle of a plan that is for `sample_gpus`.
inline constexpr Handle kOnGpus = 7;

inline std::vector<std::string> sample_commands() {
  const Type type{DType::kHalf, {2, 3}, {1, 0}};
  std::vector<Command> commands{{Describe{"2xcpu"}, {1, 2}, true},
                                {Connect{{{0, 0}, {2, 1}}, 7, 1024}},
                                {Measure{1, true}},
                                {Open{sample_pool()}},
                                {RunRequest{3,
                                            {{0, true}, {1, UINT64_MAX}, {2, std::complex(1.0, 2.0)}},
                                            {7},
                                            {true},
                                            {false},
                                            {{0, {{4, 2}, 8, 1}}},
                                            9,
                                            true,
                                            {6}}},
                                {Put{4, 0, 1, type, 1 << 30}},
                                {Fetch{4, 0, type, 1 << 30}},
                                {AskTimes{5}},
                                {Announce{{{4, 2}, 8}}},
                                {Stop{3}}};
  for (const Strategy strategy : {Strategy::kSingle, Strategy::kData, Strategy::kPipeline, Strategy::kTensor})
    commands.push_back({Define{5, encode(sample_plan(strategy))}});
  commands.push_back({Define{5, encode(sample_plan(Strategy::kData, sample_pool(Kernels::kStock)))}});
  commands.push_back({Define{kOnGpus, encode(sample_plan(Strategy::kData, sample_gpus()))}});
  for (const int pin : {kUnpinned, 1, 2})
    commands.push_back({Define{6, encode(short_plan(pin == kUnpinned ? Strategy::kData : Strategy::kSingle, pin))}});
  std::vector<std::string> encoded;
  encoded.reserve(commands.size());
  for (const Command& command : commands) encoded.push_back(encode(command));
  return encoded;
}

enum class Fate : uint8_t { kMalformed, kRefused, kAccepted };

/// Nothing but `Error` may come of bad bytes. What is accepted must bear being walked, and encode to an equal message.
inline Fate fate_of(std::string_view bytes) {
  static const Cluster pool = sample_pool();
  static const Cluster gpus = sample_gpus();
  Fate fate = Fate::kMalformed;
  Command command;
  MachinePlan own;
  try {
    command = decode<Command>(bytes);
    const auto* define = std::get_if<Define>(&command.body);
    if (define != nullptr) own = decode<MachinePlan>(define->plan);
    fate = Fate::kRefused;
    if (define != nullptr) validate(own, define->handle == kOnGpus ? gpus : pool, 1);
    if (const auto* open = std::get_if<Open>(&command.body)) validate(open->cluster);
    if (const auto* put = std::get_if<Put>(&command.body)) validate(put->type);
  } catch (const Error&) {
    return fate;
  }
  for (const Node& node : own.plan.program.nodes) op_of(node);
  for (const Type& type : own.plan.program.values) dense_strides(type.shape, type.order);
  const std::string again = encode(command);
  if (encode(decode<Command>(again)) != again) throw std::logic_error("a message changes as it crosses");
  return Fate::kAccepted;
}

}  // namespace tutti::wire
