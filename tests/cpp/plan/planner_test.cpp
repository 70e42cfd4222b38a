#include "plan/search/planner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "rules/rewriter.h"

namespace tutti {
namespace {

using Value = Rewriter::Value;

constexpr std::array kDevices{0, 1, 2, 3};
constexpr std::array kEqual{1.0, 1.0, 1.0, 1.0};

/// One step of a linear layer with momentum: velocity = 0.9 velocity + x^T (x w), then w -= 0.1 velocity.
struct Training {
  int64_t rows = 256;
  int devices = 2;
  Strategy strategy = Strategy::kData;
  bool donated = true;
  /// An op that may fail comes after the update.
  bool fails_late = false;

  Problem problem() const {
    constexpr int64_t kWidth = 128;
    Problem problem;
    Graph& graph = problem.graph;
    const auto input = [&](const Type& type, const Problem::Input& facts) {
      problem.inputs.push_back(facts);
      return Value{graph.inputs.emplace_back(graph.add_value(type))};
    };
    const Type square{DType::kFloat, {kWidth, kWidth}};
    const Sharding sharded =
        Sharding::along({.size = kWidth}, divide(0, kWidth, std::span(kDevices).first(devices), kEqual));
    const Value x = input({DType::kFloat, {rows, kWidth}}, {});
    const Value w = input(square, {sharded, donated, true});
    const Value velocity = input(square, {sharded, donated, false});
    const Value ids = input({DType::kLong, {1}}, {});

    const Node none;
    Rewriter r(graph, none, {});
    const Value y = r.call("aten::mm", {{"self", x}, {"mat2", w}});
    const Value transposed = r.call(OpKind::kPermute, {{"self", x}, {"dims", Ints{1, 0}}});
    const Value gradient = r.call("aten::mm", {{"self", transposed}, {"mat2", y}});
    const Value faster = r.call("aten::add.Tensor", {{"self", gradient}, {"other", velocity}, {"alpha", 0.9}});
    const Value moved = r.call("aten::add.Tensor", {{"self", w}, {"other", faster}, {"alpha", -0.1}});
    graph.outputs = {moved.id, faster.id};
    problem.replaces = {1, 2};
    if (fails_late) {
      graph.outputs.push_back(r.call("aten::embedding", {{"weight", x}, {"indices", ids}}).id);
      problem.replaces.push_back(-1);
    }
    problem.cluster = Cluster::of_cpus(devices);
    problem.strategy = strategy;
    return problem;
  }

  Plan plan() const { return Planner().plan(problem()); }
};

std::vector<int> nodes_of(const Plan& plan, const Op& op) {
  std::vector<int> found;
  for (int n = 0; n < std::ssize(plan.program.nodes); ++n) {
    if (plan.program.nodes[n].op == op) found.push_back(n);
  }
  return found;
}

bool overwrites_an_input(const Plan& plan) {
  return std::ranges::any_of(plan.steps, [&](const Step& step) {
    return std::ranges::any_of(
        step.reuses, [&](const Step::Reuse& reuse) { return std::ranges::count(plan.program.inputs, reuse.root) > 0; });
  });
}

TEST(Planner, SplitsTheBatchIntoUnevenShards) {
  const Plan plan = Training{.rows = 11, .devices = 3}.plan();
  EXPECT_EQ(plan.strategy, Strategy::kData);
  const std::vector<int> products = nodes_of(plan, "aten::mm");
  ASSERT_EQ(products.size(), 6);
  for (int device = 0; device < 3; ++device) {
    const Node& forward = plan.program.nodes[products[device]];
    EXPECT_EQ(forward.device, device);
    EXPECT_EQ(plan.program.values[forward.outputs[0]].shape, (Shape{device < 2 ? 4 : 3, 128}));
  }
}

TEST(Planner, CombinesGradientsAndUpdatesInOnePassOverEachShard) {
  const Plan plan = Training{.devices = 4}.plan();
  const std::vector<int> passes = nodes_of(plan, OpKind::kFused);
  ASSERT_EQ(passes.size(), 4);
  EXPECT_TRUE(nodes_of(plan, "aten::add.Tensor").empty());
  for (int device = 0; device < 4; ++device) {
    const Node& pass = plan.program.nodes[passes[device]];
    EXPECT_EQ(pass.device, device);
    EXPECT_EQ(pass.inputs.size(), 4 + 2);
    ASSERT_EQ(pass.outputs.size(), 2);
    // The velocity and the weight each go where their old shard was.
    const std::vector<Step::Reuse>& reuses = plan.steps[passes[device]].reuses;
    EXPECT_EQ(reuses[0].root, plan.program.inputs[1 + 4 + device]);
    EXPECT_EQ(reuses[1].root, plan.program.inputs[1 + device]);
  }
  EXPECT_EQ(plan.output_shardings[0], plan.input_shardings[1]);
  EXPECT_EQ(plan.gathered, (std::vector{false, true, false, false}));
}

TEST(Planner, KeepsOldValuesThatSomeoneMayStillNeed) {
  EXPECT_TRUE(overwrites_an_input(Training{}.plan()));
  EXPECT_FALSE(overwrites_an_input(Training{.donated = false}.plan()));
  EXPECT_FALSE(overwrites_an_input(Training{.fails_late = true}.plan()));
}

TEST(Planner, EveryDeviceWaitsOnlyForEarlierNodesAndForAllItsInputs) {
  const Plan plan = Training{.devices = 3}.plan();
  const std::vector<int> producer = producers(plan.program);
  for (int device = 0; device < 3; ++device) {
    std::vector<int> last_known(3, -1);
    for (const int n : plan.device_nodes[device]) {
      last_known[device] = n;
      for (const Step::Wait& wait : plan.steps[n].waits) {
        last_known[wait.device] = plan.device_nodes[wait.device][wait.count - 1];
        EXPECT_LT(last_known[wait.device], n);
        EXPECT_TRUE(plan.steps[last_known[wait.device]].awaited);
      }
      for (const ValueId input : plan.program.nodes[n].inputs) {
        if (producer[input] < 0) continue;
        EXPECT_LE(producer[input], last_known[plan.program.nodes[producer[input]].device]);
      }
    }
  }
}

TEST(Planner, AutoSplitsOnlyWhatIsWorthIt) {
  EXPECT_EQ((Training{.rows = 4, .strategy = Strategy::kAuto}.plan().strategy), Strategy::kSingle);
  EXPECT_NE((Training{.rows = 512, .strategy = Strategy::kAuto}.plan().strategy), Strategy::kSingle);
}

TEST(Planner, ANewBatchSizeNeedsNoNewSearch) {
  Planner planner;
  for (const int64_t rows : {256, 17, 2})
    EXPECT_EQ(planner.plan(Training{.rows = rows}.problem()).strategy, Strategy::kData);
  EXPECT_EQ(planner.searches(), 1);
}

}  // namespace
}  // namespace tutti
