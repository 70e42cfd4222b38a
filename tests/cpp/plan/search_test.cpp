// What the search chooses on imagined machines, and what its plans do.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cluster/assumed.h"
#include "ir/collective.h"
#include "plan/search/planner.h"
#include "planning/synthetic_step.h"
#include "tutti/error.h"

namespace tutti {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Plan plan_of(const SyntheticStep::Sizes& sizes, const Cluster& cluster, Strategy strategy = Strategy::kAuto) {
  return Planner().plan(SyntheticStep(sizes).on(cluster, strategy));
}

Cluster with_links(Cluster cluster, double bytes_per_second) {
  for (int from = 0; from < cluster.size(); ++from) {
    for (int to = 0; to < cluster.size(); ++to) cluster.link(from, to).bytes_per_second = bytes_per_second;
  }
  return cluster;
}

int64_t peak_of(const Plan& plan) {
  return std::ranges::max(plan.forecast.devices, {}, &Forecast::Device::peak_bytes).peak_bytes;
}

double flops_on(const Plan& plan, int device) {
  double flops = 0;
  for (const int node : plan.device_nodes[device]) flops += plan.program.nodes[node].flops;
  return flops;
}

TEST(Search, KeepsASmallModelOnOneDevice) {
  EXPECT_EQ(plan_of({.rows = 32, .width = 64}, imagined_gpus(4)).strategy, Strategy::kSingle);
}

TEST(Search, SplitsALargeBatchOverFastLinksAndPipelinesItOverSlowOnes) {
  const SyntheticStep::Sizes sizes{.blocks = 8, .rows = 16384};
  EXPECT_EQ(plan_of(sizes, with_links(imagined_gpus(4), 3e11)).strategy, Strategy::kData);
  EXPECT_EQ(plan_of(sizes, with_links(imagined_gpus(4), 2e9)).strategy, Strategy::kPipeline);
}

TEST(Search, SplitsTheWeightsOfAWideLayerWithASmallBatch) {
  const Plan plan = plan_of({.blocks = 1, .rows = 16, .width = 8192}, imagined_gpus(4));
  EXPECT_EQ(plan.strategy, Strategy::kTensor);
  for (const Node& node : plan.program.nodes) {
    for (const Inflow& inflow : inflows_of(plan.program, node)) EXPECT_LE(inflow.bytes, 4 * 16 * 8192);
  }
}

TEST(Search, UploadsABatchOnceThoughItIsViewedTwice) {
  Problem problem{.graph = {},
                  .inputs = {{Sharding::whole(kHost), true}},
                  .replaces = {-1, -1},
                  .cluster = imagined_gpus(2),
                  .strategy = Strategy::kData};
  Graph& graph = problem.graph;
  graph.inputs = {graph.add_value({DType::kFloat, {16, 100, 64}})};
  const Node origin;
  Rewriter pen(graph, origin, {});
  for (const char* op : {"aten::tanh", "aten::exp"})
    graph.outputs.push_back(pen.unary(op, pen.reshape({graph.inputs.front()}, {1600, 64})).id);

  const Plan plan = Planner().plan(problem);
  int64_t uploaded = 0;
  for (const Node& node : plan.program.nodes) {
    if (node.op == OpKind::kTransfer) uploaded += plan.program.values[node.outputs.front()].bytes();
  }
  EXPECT_EQ(plan.strategy, Strategy::kData);
  EXPECT_EQ(uploaded, graph.values[graph.inputs.front()].bytes());
}

TEST(Search, ReplicatesAPipelineThatHasFewerLayersThanThePoolHasDevices) {
  const Plan plan = plan_of({.blocks = 1, .rows = 8192}, imagined_gpus(6), Strategy::kPipeline);
  EXPECT_THAT(to_text(plan.config, 6), HasSubstr("3 stages x 2 replicas"));
}

TEST(Search, GivesAFasterDeviceMoreOfTheWork) {
  for (const Strategy strategy : {Strategy::kData, Strategy::kPipeline, Strategy::kTensor}) {
    Cluster cluster = imagined_gpus(2);
    cluster.devices[1].speeds.matmul *= 3;
    const Plan plan = plan_of({.blocks = 8, .rows = 8192}, cluster, strategy);
    EXPECT_NEAR(flops_on(plan, 1) / flops_on(plan, 0), 3, 0.5) << name_of(strategy);
  }
}

Plan plan_in(DType dtype, const Cluster& cluster) {
  Problem problem = SyntheticStep({.blocks = 4, .rows = 16384}).on(cluster, Strategy::kData);
  for (Type& type : problem.graph.values) type.dtype = dtype;
  return Planner().plan(problem);
}

TEST(Search, SharesFollowTheRatesOfTheStepsDtype) {
  Cluster cluster = imagined_gpus(2);
  cluster.devices[0].speeds = figures_of(Assumed::kA100).speeds;
  cluster.devices[1].speeds = figures_of(Assumed::kRtx4090).speeds;
  for (const auto& [dtype, ratio] : {std::pair(DType::kFloat, 82.6 / 19.5), std::pair(DType::kBFloat16, 165.0 / 312)}) {
    const Plan plan = plan_in(dtype, cluster);
    EXPECT_NEAR(flops_on(plan, 1) / flops_on(plan, 0) / ratio, 1, 0.1);
  }
}

TEST(Search, ForecastsEachDtypeAtItsOwnRate) {
  Cluster cluster = imagined_gpus(1);
  cluster.devices[0].speeds = figures_of(Assumed::kT4).speeds;
  EXPECT_GT(plan_in(DType::kBFloat16, cluster).forecast.seconds, 3 * plan_in(DType::kHalf, cluster).forecast.seconds);
}

TEST(Search, GivesALargerDeviceMoreOfTheStateWhenEvenSharesDoNotFit) {
  const SyntheticStep::Sizes sizes{.blocks = 16, .rows = 64};
  // With generated kernels one device needs little but the state, which would leave two no room for what passes
  // between.
  Cluster unfused = imagined_gpus(1);
  unfused.devices[0].kernels = Kernels::kStock;
  const int64_t whole = peak_of(plan_of(sizes, unfused));
  Cluster cluster = imagined_gpus(2, whole);
  cluster.devices[0].memory = whole / 4;
  cluster.devices[1].memory = whole * 3 / 4;
  const Plan plan = plan_of(sizes, cluster);
  EXPECT_LE(plan.forecast.devices[0].peak_bytes, whole / 4);
  EXPECT_GT(plan.forecast.devices[1].peak_bytes, 2 * plan.forecast.devices[0].peak_bytes);
}

TEST(Search, RecomputesWhereABatchOfOneRowIsTooLarge) {
  // Each cap is just below what the last plan took.
  std::set<std::string> configs;
  int64_t cap = int64_t{40} << 30;
  try {
    for (int i = 0; i < 40; ++i) {
      const Plan plan = plan_of({.blocks = 8, .rows = 8, .width = 2}, imagined_gpus(1, cap));
      ASSERT_LE(peak_of(plan), cap);
      cap = peak_of(plan) - 1;
      configs.insert(to_text(plan.config, 1));
    }
    FAIL() << "the plans never ran out";
  } catch (const OutOfMemoryError& error) {
    EXPECT_THAT(error.what(), AllOf(HasSubstr("on gpu:0"), HasSubstr("is missing"), HasSubstr("largest tensors")));
  }
  EXPECT_THAT(configs,
              AllOf(testing::Contains(HasSubstr("micro-batches")), testing::Contains(HasSubstr("recomputing"))));
}

TEST(Search, LeavesRoomForWhatIsHeldOutsideTheGraph) {
  Problem problem = SyntheticStep({.rows = 8192}).on(imagined_gpus(1));
  const int64_t roomy = peak_of(Planner().plan(problem));
  problem.held = {problem.cluster.devices[0].memory - roomy * 2 / 3};
  EXPECT_LE(peak_of(Planner().plan(problem)), roomy * 2 / 3);
}

TEST(Pipeline, AlternatesForwardAndBackwardAndKeepsItsDevicesBusy) {
  const Plan plan = plan_of({.blocks = 8, .rows = 32768}, imagined_gpus(4), Strategy::kPipeline);
  ASSERT_GT(plan.config.micro_batches, 8);
  for (int device = 0; device < 4; ++device) {
    EXPECT_GT(plan.forecast.devices[device].busy_seconds, 0.85 * plan.forecast.seconds);
    int turns = 0;
    bool backward = false;
    for (const int index : plan.device_nodes[device]) {
      const Node& node = plan.program.nodes[index];
      if (is_compute_bound(node.work) && std::exchange(backward, node.origin.backward) != node.origin.backward) ++turns;
    }
    EXPECT_GT(turns, 4);
  }
}

TEST(Pipeline, SendsNoWeightAndNoWeightsGradient) {
  const Plan plan = plan_of({.blocks = 4, .rows = 96}, imagined_gpus(4), Strategy::kPipeline);
  for (size_t n = 0; n < plan.steps.size(); ++n) {
    if (plan.steps[n].sender == kHost) continue;
    EXPECT_LE(plan.program.values[plan.program.nodes[n].outputs.front()].numel(),
              96 * 4096 / plan.config.micro_batches);
  }
}

TEST(DataParallel, ReducesGradientsToTheirOwnersWhileBackwardRuns) {
  const Plan plan = plan_of({.blocks = 4, .rows = 4096}, imagined_gpus(2), Strategy::kData);
  const std::vector<int>& stream = plan.device_nodes[0];
  const auto node_of = [&](int index) -> const Node& { return plan.program.nodes[index]; };
  const auto is_product = [&](int index) { return is_compute_bound(node_of(index).work); };
  const auto brings_gradient = [&](int index) {
    return node_of(index).op == OpKind::kCollective && reduces(body_of<Pulls>(node_of(index)).kind);
  };
  const auto last_product = std::find_if(stream.rbegin(), stream.rend(), is_product).base();
  EXPECT_GT(std::count_if(stream.begin(), last_product, brings_gradient),
            2 * std::count_if(last_product, stream.end(), brings_gradient));
}

int64_t bytes_between_machines(int devices_each, Strategy strategy) {
  Cluster cluster = imagined_gpus(2 * devices_each);
  for (int device = 0; device < cluster.size(); ++device) cluster.devices[device].rank = device / devices_each;
  const Plan plan = plan_of({.blocks = 2, .rows = 64}, cluster, strategy);
  int64_t bytes = 0;
  for (const Node& node : plan.program.nodes) {
    for (const Inflow& inflow : inflows_of(plan.program, node))
      bytes += cluster.crosses(inflow.from, node.device) ? inflow.bytes : 0;
  }
  return bytes;
}

TEST(Machines, MoreDevicesInEachSendNoMoreBetweenThem) {
  for (const Strategy strategy : {Strategy::kData, Strategy::kTensor}) {
    EXPECT_LE(bytes_between_machines(4, strategy), bytes_between_machines(1, strategy) * 11 / 10) << name_of(strategy);
  }
}

TEST(Machines, AutoIsPredictedNoSlowerThanAForcedStrategy) {
  constexpr int kDevicesInEach = 8;
  Cluster cluster = imagined_gpus(3 * kDevicesInEach);
  for (int device = 0; device < cluster.size(); ++device) cluster.devices[device].rank = device / kDevicesInEach;
  for (int from = kHost; from < cluster.size(); ++from) {
    for (int to = 0; to < cluster.size(); ++to) {
      if (cluster.crosses(from, to)) cluster.link(from, to) = {1.2e10, 3e-5};
      if (!cluster.crosses(from, to) && from != kHost) cluster.link(from, to).bytes_per_second = 3e11;
    }
  }
  const SyntheticStep::Sizes sizes{.blocks = 2, .rows = 65536};
  const double chosen = plan_of(sizes, cluster).forecast.seconds;
  for (const Strategy forced : {Strategy::kData, Strategy::kPipeline, Strategy::kTensor})
    EXPECT_LE(chosen, 1.05 * plan_of(sizes, cluster, forced).forecast.seconds) << name_of(forced);
}

TEST(Search, AutoIsPredictedNoSlowerThanAForcedStrategyOnOneMachine) {
  for (const auto& [devices, rate] : {std::pair(2, 3e11), {8, 1.6e10}, {16, 1.6e10}}) {
    const Cluster cluster = with_links(imagined_gpus(devices), rate);
    for (const SyntheticStep::Sizes sizes : {SyntheticStep::Sizes{2, 8192, 1024}, {1, 64, 8192}}) {
      const double chosen = plan_of(sizes, cluster).forecast.seconds;
      for (const Strategy forced : {Strategy::kSingle, Strategy::kData, Strategy::kPipeline, Strategy::kTensor})
        EXPECT_LE(chosen, 1.05 * plan_of(sizes, cluster, forced).forecast.seconds) << devices << name_of(forced);
    }
  }
}

TEST(Simulator, AnExchangeAmongAllTakesAsLongAsOneLinkNeedsForItsShare) {
  constexpr double kRate = 1e8;
  const Plan plan = plan_of({.blocks = 1, .rows = 64}, with_links(imagined_gpus(8), kRate), Strategy::kData);
  // Each device gathers seven eighths of the two matrices, and gets as much of the others' gradients.
  const double seconds = 2 * (7.0 / 8) * 2 * 4096 * 1024 * sizeof(float) / kRate;
  EXPECT_NEAR(plan.forecast.seconds / seconds, 1, 0.05);
}

TEST(Pins, AreKeptAndTheRestIsPlannedAroundThem) {
  Problem problem = SyntheticStep({.blocks = 4, .rows = 16384}).on(imagined_gpus(3));
  for (int input = 1; input <= 6; ++input) problem.inputs[input].pin = 2;
  const Plan plan = Planner().plan(problem);
  for (int input = 1; input <= 6; ++input) EXPECT_EQ(plan.input_shardings[input], Sharding::whole(2));
  for (int device = 0; device < 3; ++device) EXPECT_GT(flops_on(plan, device), flops_on(plan, 2) / 3);
}

}  // namespace
}  // namespace tutti
