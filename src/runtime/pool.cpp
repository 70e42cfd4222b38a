#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <utility>

#include "runtime/tensors.h"

namespace tutti {
namespace {

/// The plan cache is bounded by its nodes, of which each takes about a kilobyte, and by the number of its plans.
constexpr size_t kCachedNodesPerDevice = size_t{1} << 16;
constexpr size_t kMostCachedPlans = 512;
/// However large they are, since one step may take several.
constexpr size_t kFewestCachedPlans = 16;

uint64_t next_pool_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

Pool::Pool(const std::vector<DeviceSpec>& specs)
    : id_(next_pool_id()),
      executor_(open_devices(specs)),
      programs_(kCachedNodesPerDevice * executor_.devices().size()) {}

std::shared_ptr<const Program> Pool::program_for(const Key& key, const Config& config,
                                                 c10::function_ref<Problem()> describe) {
  if (const auto* cached = programs_.find(key)) return *cached;
  const auto start = std::chrono::steady_clock::now();
  Problem problem = describe();
  problem.devices = static_cast<int>(executor_.devices().size());
  problem.strategy = config.strategy;
  const size_t recorded = problem.graph.nodes.size();
  const int64_t searches_before = planner_.searches();
  auto program = std::make_shared<const Program>(planner_.plan(std::move(problem)));
  const int64_t searched = planner_.searches() - searches_before;
  executor_.change_stats([&](Stats& stats) {
    ++stats.plans_built;
    stats.strategies_searched += searched;
    stats.plan_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  if (config.debug >= 1) {
    std::cerr << "tutti: new plan for " << recorded << " nodes, because "
              << (searched > 0 ? "no graph so far had this structure" : "no graph so far had these shapes and layouts")
              << '\n'
              << to_text(program->plan);
  }
  const size_t capacity = kCachedNodesPerDevice * executor_.devices().size();
  return programs_.insert(
      key, program,
      std::clamp(program->plan.program.nodes.size(), capacity / kMostCachedPlans, capacity / kFewestCachedPlans));
}

void Pool::on_first_device(c10::function_ref<void()> work) {
  const PlainDispatch plain;
  executor_.devices().front()->visit(work);
}

std::shared_ptr<Resident> Pool::adopt(const at::Tensor& tensor) const {
  auto resident = std::make_shared<Resident>(type_of(tensor), Layout{}, id_);
  resident->set(Layout{}, {tensor});
  return resident;
}

}  // namespace tutti
