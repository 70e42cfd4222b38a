// Times the planner on steps of growing size, for imagined pools. It needs no devices and no PyTorch.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "plan/search/planner.h"
#include "planning/synthetic_step.h"

namespace {

using namespace tutti;

constexpr int kOpsInABlock = 66;

void time_planning(int ops, int devices, Strategy strategy) {
  const SyntheticStep step({.blocks = (ops + kOpsInABlock - 1) / kOpsInABlock, .rows = int64_t{512} * devices});
  const Problem problem = step.on(imagined_gpus(devices), strategy);
  const auto start = std::chrono::steady_clock::now();
  const Plan plan = Planner().plan(problem);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const size_t recorded = problem.graph.nodes.size();
  std::printf("| %6zu | %7d | %-8s | %7.2f | %8.0f | %12zu | %s |\n", recorded, devices,
              std::string(name_of(strategy)).c_str(), seconds, 1e6 * seconds / static_cast<double>(recorded),
              plan.instructions, to_text(plan.config, devices).c_str());
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
  const int most = argc > 1 ? std::atoi(argv[1]) : 20000;  // NOLINT(bugprone-unchecked-string-to-number-conversion)
  if (most < 2000) {
    std::fprintf(stderr, "usage: planning_benchmark [MOST_OPS], which is at least 2000\n");
    return 2;
  }
  std::printf(
      "|    ops | devices | strategy | seconds | us an op | instructions | plan |\n|---|---|---|---|---|---|---|\n");
  for (const int devices : {8, 64}) {
    for (const int ops : {2000, 5000, 10000, 20000}) {
      if (ops <= most) time_planning(ops, devices, Strategy::kAuto);
    }
    for (const Strategy forced : {Strategy::kData, Strategy::kPipeline, Strategy::kTensor}) {
      time_planning(devices == 8 ? 2000 : most, devices, forced);
    }
  }
}
