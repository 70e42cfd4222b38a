#include "plan/search/candidate.h"

#include <algorithm>
#include <set>

#include "plan/cost/simulate.h"
#include "plan/fusion/generate.h"
#include "plan/lower/lower.h"
#include "plan/offload/offload.h"
#include "plan/optimize/chains.h"
#include "plan/optimize/channels.h"
#include "plan/optimize/chunks.h"
#include "plan/optimize/commit.h"
#include "plan/optimize/fuse.h"
#include "plan/optimize/indexed_writes.h"
#include "plan/optimize/memory.h"
#include "plan/optimize/order.h"
#include "plan/optimize/waits.h"
#include "plan/overlap/overlap.h"
#include "plan/partition/partition.h"
#include "plan/search/fit.h"
#include "plan/text.h"
#include "plan/verify.h"

namespace tutti {

namespace {

void finish_steps(const Problem& problem, Plan& plan) {
  verify(plan.program);
  const std::vector<std::vector<int>> after = plan_reuse(problem, plan);
  widen_rings(plan);
  add_waits(plan, after, problem.cluster);
}

/// What offloading frees is known only roughly until the plan has been simulated again.
Plan with_offloading(const Problem& problem, Plan profiled) {
  constexpr int kMostTries = 3;

  finish_steps(problem, profiled);
  const Profile before = profile(problem, profiled);

  int64_t margin = 0;
  for (int tries = 1;; ++tries) {
    Plan plan = offloaded(problem, profiled, before, margin);
    finish_steps(problem, plan);
    plan.forecast = simulate(problem, plan);
    plan.forecast.offloading_seconds = std::max(plan.forecast.seconds - before.forecast.seconds, 0.0);
    const int64_t missing = overflow(problem.cluster, plan, problem.held).first;
    if (missing <= 0 || tries == kMostTries || missing > problem.cluster.devices.front().memory / 4) return plan;
    margin += 2 * missing;
  }
}

}  // namespace

Candidate::Candidate(const Problem& problem, const Analysis& analysis, const ByAxis<Splits>& splits,
                     const Layers* layers, const ParallelConfig& config)
    : splits_(splits),
      earlier_(problem.earlier && problem.earlier->structure == structure_of(analysis.graph) ? problem.earlier.get()
                                                                                             : nullptr),
      device_map_(place_nodes(problem, analysis, splits, layers, config, table_,
                              earlier_ != nullptr ? std::span(earlier_->stages) : std::span<const int>())),
      shardings_(problem, analysis, device_map_, table_) {
  const std::vector<Effort> efforts = efforts_of(shardings_);
  schedule_ = schedule(analysis, device_map_, efforts);
  for (size_t n = 0; n < efforts.size(); ++n) {
    dependencies_.add(-device_map_.ops[n].micro_batches);
    for (const Effort::Need& need : efforts[n].needs) dependencies_.add(2 * need.producer + (need.aligned ? 1 : 0));
  }
  if (earlier_ != nullptr && earlier_->dependencies == dependencies_) schedule_.order = earlier_->order;
  seconds_ = with_background(shardings_, efforts, schedule_.seconds);
  memory_ = estimate_memory(shardings_, efforts, schedule_.order);
  if (config.memory.offloads) seconds_ = with_host_copies(shardings_, memory_, seconds_);
}

void Candidate::show(const StageObserver& observer) const {
  const Analysis& analysis = shardings_.analysis;
  observer("record", to_text(shardings_.problem.graph));
  verify(shardings_.problem.graph);
  observer("rewrite", to_text(analysis.graph));
  verify(analysis.graph);
  observer("split", to_text(analysis, splits_));
  verify(analysis, splits_);
  observer("place", to_text(analysis, device_map_));
  verify(analysis, device_map_);
  observer("shard", to_text(shardings_));
  verify(shardings_);
  observer("schedule", to_text(analysis, device_map_, schedule_));
  verify(shardings_, schedule_);
}

spmd::Program Candidate::program(const StageObserver& observer) const {
  if (observer) show(observer);
  spmd::Program program = partition(shardings_, schedule_.order);
  const auto done = [&](std::string_view pass) {
    if (!observer) return;
    observer(pass, to_text(program));
    verify(program);
  };
  done("partition");
  if (const Cluster& cluster = shardings_.problem.cluster; cluster.has_collectives() && cluster.size() > 1) {
    prefetch_gathers(program, shardings_);
    done("prefetch");
    overlap_collectives(program, shardings_, flops());
    done("overlap");
  }
  return program;
}

std::vector<Partition> Candidate::partitions() const {
  std::vector<Partition> found;
  std::set<const Shards*> seen;
  const auto add = [&](const Shards* shards, int axis) {
    if (seen.insert(shards).second) found.push_back({*shards, device_map_.proportions[axis]});
  };
  for (const int axis : kMeshAxes) {
    for (const OpPlacement& op : device_map_.ops) {
      if (op.axes[axis].split) add(op.axes[axis].shards, axis);
    }
    for (ValueId value = 0; value < std::ssize(shardings_.analysis.graph.values); ++value) {
      if (shardings_.of(value)[axis].is_sharded()) add(shardings_.of(value)[axis].shards, axis);
    }
  }
  return found;
}

std::vector<double> Candidate::flops() const {
  if (earlier_ != nullptr) return earlier_->flops;
  std::vector<double> own(device_map_.ops.size());
  for (int n = 0; n < std::ssize(own); ++n) own[n] = shardings_.analysis.flops(n);
  return own;
}

std::shared_ptr<const Decisions> Candidate::decisions() const {
  std::vector<int> stages(device_map_.ops.size());
  std::ranges::transform(device_map_.ops, stages.begin(), &OpPlacement::stage);
  return std::make_shared<const Decisions>(
      Decisions{structure_of(shardings_.analysis.graph), std::move(stages), flops(), dependencies_, schedule_.order});
}

Plan Candidate::finish(const StageObserver& observer) const {
  const Problem& problem = shardings_.problem;
  const Cluster& cluster = problem.cluster;
  const MemoryPolicy memory = config().memory;
  Plan plan = lower(program(observer), shardings_);
  plan.partitions = partitions();
  plan.decisions = decisions();
  plan.strategy = device_map_.strategy;
  plan.config = config();
  plan.config.micro_batches = device_map_.micro_batches;
  const auto done = [&](std::string_view pass) {
    if (!observer) return;
    observer(pass, to_text(plan.program));
    verify_program(plan);
  };
  done("lower");
  if (memory.chunks()) {
    run_in_chunks(plan, cluster);
    done("chunk");
  }
  if (!cluster.shared_memory && memory.overlaps_copies()) {
    send_early(plan.program);
    overlap_transfers(plan.program, cluster);
    done("move transfers");
  }
  prepare_indexed_writes(plan.program);
  done("guard writes");
  put_channels_last(plan.program, cluster);
  done("channels last");
  generate_kernels(plan.program, cluster, memory);
  fuse(plan.program, cluster);
  if (!cluster.shared_memory) batch_chains(plan.program, memory);
  done("fuse");
  send_early(plan.program);
  separate_outputs(problem, plan);
  if (!cluster.shared_memory) add_releases(problem, plan);
  done("order");
  defer_updates(problem, plan);
  done("commit");
  if (memory.offloads) {
    plan = with_offloading(problem, std::move(plan));
    done("offload");
  } else {
    finish_steps(problem, plan);
    plan.forecast = simulate(problem, plan);
  }
  if (observer) observer("memory", to_text(plan));
  plan.instructions = plan.program.nodes.size();
  return plan;
}

Plan for_each_device(Plan finished, const Problem& problem) {
  if (!finished.groups.has_shared()) {
    finished.groups = {};
    return finished;
  }
  Plan plan = instantiate(std::move(finished), problem);
  const std::vector<std::vector<int>> after = plan_reuse(problem, plan);
  widen_rings(plan);
  add_waits(plan, after, problem.cluster);
  return plan;
}

}  // namespace tutti
