// sim's ordering check, on real plans from which something has been removed.
#include <gmock/gmock.h>

#include "ir/collective.h"
#include "runtime/descent.h"
#include "sim/testing.h"

namespace tutti {
namespace {

using testing::HasSubstr;

class Ordering : public testing::Test {
 protected:
  void TearDown() override { tutti_sim_reset(); }

  /// Why a step fails after `damage` to each node of its plan, or nothing. A worker that happens to have seen a copy
  /// end makes a missing wait harmless for once, so it takes several.
  std::string outcome(c10::function_ref<void(Node&, Step&)> damage) {
    constexpr int kSteps = 30;
    constexpr double kTimeout = 60;
    Pool pool(config_of(DeviceKind::kSim, 2, Strategy::kData));
    Descent descent(0);
    for (int step = 0; step < kSteps; ++step) {
      const std::shared_ptr<PlanRequest> request = descent.request(pool);
      Problem& problem = request->problem;
      problem.cluster = pool.hardware().cluster();
      problem.strategy = Strategy::kData;
      Plan plan = Planner().plan(problem);
      for (size_t n = 0; n < plan.steps.size(); ++n) damage(plan.program.nodes[n], plan.steps[n]);
      descent.submit(pool, std::make_shared<const Program>(std::move(plan), problem.cluster, request));
      pool.executor().wait_until_at_most(0, kTimeout);
      if (const FailureRef failure = descent.hear()) return failure->cause;
    }
    EXPECT_TRUE(read_stretch(descent.weights(), 0, descent.weights().type().numel(), kTimeout)
                    .elements.allclose(descent.expected(kSteps)));
    return "";
  }
};

TEST_F(Ordering, AWholePlanPasses) {
  EXPECT_EQ(outcome([](Node&, Step&) {}), "");
  EXPECT_EQ(tutti_sim_violations(), 0);
}

TEST_F(Ordering, CatchesACopyThatDoesNotWaitForItsSource) {
  const auto damage = [](Node& node, Step& step) {
    if (node.op != OpKind::kCollective) return;
    // It waits for its own device's source in place of each peer's.
    const std::vector<Pulls::Copy>& copies = body_of<Pulls>(node).copies;
    const int own = step.events.at(std::ranges::find(copies, node.device, &Pulls::Copy::from) - copies.begin());
    std::ranges::fill(step.events, own);
  };
  EXPECT_THAT(outcome(damage), HasSubstr("unordered read by aten::copy_"));
  EXPECT_GT(tutti_sim_violations(), 0);
}

TEST_F(Ordering, CatchesAKernelThatDoesNotWaitForItsOperand) {
  const auto damage = [](Node& node, Step& step) {
    if (!is_copy(node) && node.op != OpKind::kRelease) step.events.clear();
  };
  EXPECT_THAT(outcome(damage), HasSubstr("does not wait for the write by aten::copy_"));
  EXPECT_GT(tutti_sim_violations(), 0);
}

TEST_F(Ordering, CatchesASourceThatIsFreedUnderItsCopy) {
  const auto damage = [](Node& node, Step& step) {
    if (node.op != OpKind::kRelease) return;
    node.inputs.clear();
    step.events.clear();
  };
  EXPECT_THAT(outcome(damage), HasSubstr("unordered free"));
  EXPECT_GT(tutti_sim_violations(), 0);
}

}  // namespace
}  // namespace tutti
