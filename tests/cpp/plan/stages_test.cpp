// The stages before the SPMD program, each by its text form, and what their verifiers refuse.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>

#include "distributed/wire/divider.h"
#include "distributed/wire/validate.h"
#include "plan/propagate/recompute.h"
#include "plan/search/planner.h"
#include "plan/stage_text.h"
#include "plan/steps.h"
#include "plan/text.h"
#include "plan/verify.h"
#include "planning/synthetic_step.h"

namespace tutti {
namespace {

using testing::HasSubstr;

TEST(SplitPass, FollowsTheBatchIntoTheWeightsGradientAndShardsTheUpdate) {
  EXPECT_EQ(stage_text("split", LinearStep().on(imagined_gpus(2)), kDataParallel), R"(
%2 = aten::mm: factor 0 as the batch
%4 = aten::mm: factor 1 as the batch
%5 = aten::add.Tensor: factor 0
)");
}

TEST(SplitPass, LeavesASmallUpdateWholeUnlessAStrategyIsForced) {
  EXPECT_THAT(stage_text("split", LinearStep().on(imagined_gpus(2), Strategy::kAuto), kDataParallel),
              HasSubstr("%5 = aten::add.Tensor: whole\n"));
}

TEST(SplitPass, PairsAColumnParallelLayerWithARowParallelOne) {
  EXPECT_THAT(stage_text("split", LinearStep{.layers = 2}.on(imagined_gpus(2), Strategy::kTensor), kTensorParallel),
              testing::StartsWith(R"(
%3 = aten::mm: factor 2 as the weights
%4 = aten::mm: factor 1 as the weights
)"));
}

TEST(PlacePass, SharesEachMicroBatchAmongTheReplicas) {
  EXPECT_EQ(
      stage_text("place", LinearStep{.rows = 10}.on(imagined_gpus(2)), {ParallelConfig::Parallelism::kBatch, 1, 2}), R"(
stage 0 on 0 1
%2 = aten::mm: stage 0 on 0[0:3] 1[3:5] | 0[5:8] 1[8:10]
%4 = aten::mm: stage 0 on 0[0:3] 1[3:5] | 0[5:8] 1[8:10]
%5 = aten::add.Tensor: stage 0 on 0[0:2] 1[2:4]
)");
}

TEST(PlacePass, LeavesEveryMicroBatchASampleForEachOfManyDevices) {
  constexpr int kDevices = 260;
  const Problem problem = LinearStep{.rows = int64_t{4} * kDevices}.on(imagined_gpus(kDevices));
  CandidateFactory factory(problem);
  const std::unique_ptr<Candidate> candidate = factory.make({ParallelConfig::Parallelism::kBatch, 1, 4});
  EXPECT_EQ(candidate->device_map().ops.front().axes[kOuter].shards->size(), 4 * kDevices);
}

TEST(PlacePass, GivesAFasterDeviceALargerShard) {
  Cluster cluster = imagined_gpus(2);
  cluster.devices[1].speeds.matmul *= 3;
  EXPECT_THAT(stage_text("place", LinearStep().on(cluster), kDataParallel), HasSubstr("mm: stage 0 on 0[0:2] 1[2:8]"));
}

TEST(PlacePass, KeepsALayersBackwardPassAndUpdateOnItsStage) {
  EXPECT_EQ(
      stage_text("place", LinearStep{.layers = 2}.on(imagined_gpus(2)), {ParallelConfig::Parallelism::kBatch, 2, 2}),
      R"(
stage 0 on 0
stage 1 on 1
%3 = aten::mm: stage 0 on 0[0:4] | 0[4:8]
%4 = aten::mm: stage 1 on 1[0:4] | 1[4:8]
%6 = aten::mm: stage 1 on 1[0:4] | 1[4:8]
%8 = aten::mm: stage 1 on 1[0:4] | 1[4:8]
%10 = aten::mm: stage 0 on 0[0:4] | 0[4:8]
%11 = aten::add.Tensor: stage 0 on 0
%12 = aten::add.Tensor: stage 1 on 1
)");
}

TEST(PlacePass, UpdatesShardedStateWhereItIs) {
  const Sharding uneven = Sharding::along({.size = 4}, {{2, 0, 1}, {3, 1, 4}});
  EXPECT_THAT(stage_text("place", LinearStep{.weights = uneven}.on(imagined_gpus(4)), kDataParallel),
              HasSubstr("%5 = aten::add.Tensor: stage 0 on 2[0:1] 3[1:4]\n"));
}

TEST(ShardPass, PutsANewWeightWhereItsUpdateLeavesItAndItsGradientThereToo) {
  EXPECT_EQ(stage_text("shard", LinearStep().on(imagined_gpus(2)), kDataParallel), R"(
%0: f32[8, 4] replicate on host
%1: f32[4, 4] shard(0) on 0[0:2] 1[2:4]
%2: f32[8, 4] shard(0) on 0[0:4] 1[4:8]
%3: f32[4, 8] replicate on host
%4: f32[4, 4] shard(0) on 0[0:2] 1[2:4]
%5: f32[4, 4] shard(0) on 0[0:2] 1[2:4]
)");
}

TEST(SchedulePass, AccumulatesGradientsOneMicroBatchAfterAnother) {
  EXPECT_EQ(stage_text("schedule", LinearStep().on(imagined_gpus(2)), {ParallelConfig::Parallelism::kBatch, 1, 2}),
            "\nstage 0: %2/0 %4/0 %2/1 %4/1 %5\n");
}

TEST(SchedulePass, PutsOffAPipelinesWeightGradients) {
  EXPECT_EQ(stage_text("schedule", LinearStep{.layers = 2}.on(imagined_gpus(2)), kTwoStages), R"(
stage 0: %3/0 %3/1 %3/2 %3/3 %10/0 %10/1 %10/2 %10/3 %11
stage 1: %4/0 %6/0 %4/1 %6/1 %4/2 %6/2 %4/3 %6/3 %8/0 %8/1 %8/2 %8/3 %12
)");
}

TEST(SchedulePass, IsOneForwardOneBackwardWhereMemoryIsShort) {
  ParallelConfig config = kTwoStages;
  config.memory = {MemoryPolicy::Level::kMinimal};
  EXPECT_EQ(stage_text("schedule", LinearStep{.layers = 2}.on(imagined_gpus(2)), config), R"(
stage 0: %3/0 %3/1 %10/0 %3/2 %10/1 %3/3 %10/2 %10/3 %11
stage 1: %4/0 %6/0 %8/0 %4/1 %6/1 %8/1 %4/2 %6/2 %8/2 %4/3 %6/3 %8/3 %12
)");
}

TEST(RecomputePass, MakesAnActivationAgainJustBeforeTheBackwardPassReadsIt) {
  const Graph graph = LinearStep{.layers = 4}.on(imagined_gpus(1)).graph;
  const Graph again = with_recomputation(Analysis(graph), 1);
  EXPECT_EQ(again.nodes.size(), graph.nodes.size() + 1);
  EXPECT_THAT(to_text(again), HasSubstr(R"(
@0 %27: f32[8, 4] = aten::mm(self=%0, mat2=%1)
@0 %28: f32[4, 8] = aten::permute(self=%27, dims=[1, 0])
@0 %20: f32[4, 4] = aten::mm(self=%28, mat2=%14)
)"));
}

TEST(Stages, OfEveryKindOfConfigPassTheirVerifiers) {
  using enum ParallelConfig::Parallelism;
  using enum MemoryPolicy::Level;
  const SyntheticStep step({.blocks = 1, .rows = 37, .width = 24});
  const Cluster two_machines = [] {
    Cluster cluster = imagined_gpus(4);
    cluster.devices[2].rank = cluster.devices[3].rank = 1;
    return cluster;
  }();
  for (const Cluster& cluster : {imagined_gpus(3), imagined_gpus(4), Cluster::of_cpus(4), two_machines}) {
    const Problem problem = step.on(cluster, Strategy::kData);
    CandidateFactory factory(problem);
    for (ParallelConfig config : {ParallelConfig{},
                                  {kBatch, 1},
                                  {kBatch, 1, 4},
                                  {kBatch, 2, 4},
                                  {kWeights, 1},
                                  {kWeights, 2},
                                  {kEither, 1},
                                  {kBatch, 1, 1, 2},
                                  {kBatch, 2, 2, 2}}) {
      if (cluster.size() % config.inner_width != 0) continue;
      for (const MemoryPolicy::Level level : {kKeep, kReshard, kMinimal}) {
        config.memory = {level};
        config.recomputed = level == kMinimal ? ParallelConfig::kEighths : 0;
        SCOPED_TRACE(to_text(config, cluster.size()));
        EXPECT_NO_THROW({
          const Plan shared = factory.make(config)->finish([](std::string_view, const std::string&) {});
          const Plan plan = for_each_device(shared, problem);
          verify_program(plan);
          for (int rank = 0; cluster.ranks() > 1 && rank < cluster.ranks(); ++rank)
            wire::validate(Divider(plan, cluster).take(rank), cluster, rank);
        });
      }
    }
  }
}

TEST(Stages, AreShownOnceForThePlanThatIsChosen) {
  std::vector<std::string> names;
  std::string last;
  const Plan plan = Planner().plan(SyntheticStep({.blocks = 2, .rows = 4096}).on(imagined_gpus(2)),
                                   [&](std::string_view name, const std::string& text) {
                                     names.emplace_back(name);
                                     last = text;
                                   });
  EXPECT_THAT(names, testing::ElementsAre("record", "rewrite", "split", "place", "shard", "schedule", "partition",
                                          "prefetch", "overlap", "lower", "move transfers", "guard writes",
                                          "channels last", "fuse", "order", "commit", "memory"));
  // Under two headings: the host, and both devices.
  EXPECT_EQ(static_cast<size_t>(std::ranges::count(last, '\n')), 2 + plan.instructions);
}

class Verifiers : public testing::Test {
 protected:
  const Problem problem = LinearStep().on(imagined_gpus(2));
  CandidateFactory factory{problem};
  const std::unique_ptr<Candidate> candidate = factory.make({ParallelConfig::Parallelism::kBatch, 1, 2});
  const Analysis& analysis = candidate->shardings().analysis;
};

TEST_F(Verifiers, RefuseAFactorThatTheOpLacks) {
  ByAxis<Splits> splits = candidate->splits();
  splits[kOuter].splits.front() = Split{.factor = 3};
  EXPECT_THAT([&] { verify(analysis, splits); }, is_refused_as("aten::mm: it has no such factor"));
  splits[kOuter].splits.front() = Split{.size = 7};
  EXPECT_THAT([&] { verify(analysis, splits); }, is_refused_as("its factor has another size"));
}

TEST_F(Verifiers, RefuseShardsThatOverlapOrStray) {
  DeviceMap device_map = candidate->device_map();
  Shards shards = *device_map.ops.front().axes[kOuter].shards;
  device_map.ops.front().axes[kOuter].shards = &shards;
  ++shards.front().end;
  EXPECT_THAT([&] { verify(analysis, device_map); }, is_refused_as("its shards do not cover it once"));
  shards.front().device = 2;
  EXPECT_THAT([&] { verify(analysis, device_map); }, is_refused_as("it is outside its stage"));
}

TEST_F(Verifiers, RefuseAShardingThatDoesNotSuitItsValue) {
  Problem other = problem;
  other.inputs[1].sharding = Sharding::along({.size = 6}, {{0, 0, 3}, {1, 3, 6}});
  ShardTable table;
  const Shardings shardings(other, analysis, candidate->device_map(), table);
  EXPECT_THAT([&] { verify(shardings); }, is_refused_as("%1: it is sharded along a dimension that it lacks"));
}

TEST_F(Verifiers, RefuseAScheduleThatIsOutOfOrderOrIncomplete) {
  const auto verifying = [&](const auto& change) {
    return [&, change] {
      Schedule schedule = candidate->tasks();
      change(schedule.order);
      verify(candidate->shardings(), schedule);
    };
  };
  EXPECT_THAT(verifying([](auto& order) { std::swap(order[0], order[1]); }), is_refused_as("before its operand"));
  EXPECT_THAT(verifying([](auto& order) { order.pop_back(); }), is_refused_as("it never runs"));
  EXPECT_THAT(verifying([](auto& order) { order.back() = order.front(); }), is_refused_as("it runs too often"));
}

TEST_F(Verifiers, RefuseAProgramThatReadsAcrossDevices) {
  Plan plan = for_each_device(candidate->finish(), problem);
  plan.output_shardings.front().axes[kOuter].shards.front().device = 1;
  EXPECT_THAT([&] { verify_program(plan); }, is_refused_as("it is not where its sharding says"));
  std::ranges::find(plan.program.nodes, "aten::mm", &Node::op)->device ^= 1;
  EXPECT_THAT([&] { verify_program(plan); }, is_refused_as("aten::mm: it reads from another device"));
}

}  // namespace
}  // namespace tutti
