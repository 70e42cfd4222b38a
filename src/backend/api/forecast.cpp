#include "backend/api/forecast.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <tuple>

#include "cluster/assumed.h"
#include "plan/cost/simulate.h"
#include "plan/search/planner.h"
#include "tutti/tutti.h"

namespace tutti {
namespace {

constinit std::atomic<std::vector<Problem>*> wanted = nullptr;

Cluster cluster_of(const ImaginedPool& pool) {
  AssumedFigures figures{.speeds = {.matmul = pool.flops,
                                    .convolution = pool.flops,
                                    .attention = pool.flops / 2,
                                    .pass = pool.flops / 2,
                                    .cache = pool.memory_rate,
                                    .memory = pool.memory_rate,
                                    .op_seconds = pool.launch_seconds},
                         .peer = {pool.link_rate},
                         .host = {pool.upload_rate}};
  if (!pool.hardware.empty()) figures = figures_of(assumed_named(pool.hardware));
  Cluster cluster = cluster_of(figures, pool.devices, pool.memory_bytes);
  Speeds& last = cluster.devices.back().speeds;
  for (double* rate : {&last.matmul, &last.convolution, &last.attention, &last.pass, &last.cache, &last.memory,
                       &last.float16, &last.bfloat16, &last.float64})
    *rate *= pool.last_speed;
  return cluster;
}

/// Of one graph.
Prediction predict(Problem& problem, const ImaginedPool& pool) {
  const Config config = resolve({.strategy = pool.strategy});
  problem.cluster = cluster_of(pool);
  problem.strategy = config.strategy;
  problem.mesh = config.mesh;
  const auto start = std::chrono::steady_clock::now();
  try {
    const Plan plan = Planner().plan(problem);
    Prediction prediction{plan.forecast.seconds, to_text(plan.config, pool.devices)};
    prediction.plan_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    for (const Forecast::Device& device : plan.forecast.devices) {
      prediction.busy_seconds += device.busy_seconds / pool.devices;
      prediction.peak_bytes = std::max(prediction.peak_bytes, device.peak_bytes);
    }
    const std::vector<double> seconds = profile(problem, plan).seconds;
    const std::vector<Node>& nodes = plan.program.nodes;
    const auto is_heavy = [](const Node& node) { return is_compute_bound(node.work); };
    const auto backward =
        std::ranges::find_if(nodes, [&](const Node& node) { return node.origin.backward && is_heavy(node); });
    const auto update = backward == nodes.end()
                            ? backward
                            : std::max(backward, std::find_if(nodes.rbegin(), nodes.rend(), is_heavy).base());
    for (auto node = nodes.begin(); node != nodes.end(); ++node) {
      const double share = seconds[node - nodes.begin()] / pool.devices;
      if (node < backward)
        prediction.forward_seconds += share;
      else if (node < update || node->origin.backward)
        prediction.backward_seconds += share;
    }
    return prediction;
  } catch (const OutOfMemoryError&) {
    return {INFINITY, "nothing fits"};
  }
}

}  // namespace

std::vector<Problem>* problems_wanted() { return wanted; }

std::vector<Prediction> forecast(c10::function_ref<void()> step, std::span<const ImaginedPool> pools) {
  std::vector<Problem> problems;
  synchronize();
  {
    wanted = &problems;
    const auto stop = c10::make_scope_exit([] { wanted = nullptr; });
    step();
    synchronize();
  }
  std::vector<Prediction> predictions(pools.size());
  std::vector<double> longest(pools.size());
  for (Problem& problem : problems) {
    for (Problem::Input& input : problem.inputs) {
      input.settles = !input.sharding.on_host();
      input.sharding = Sharding::whole(kHost);
    }
    for (size_t i = 0; i < pools.size(); ++i) {
      const Prediction one = predict(problem, pools[i]);
      Prediction& all = predictions[i];
      if (one.seconds > longest[i]) std::tie(longest[i], all.plan) = std::tie(one.seconds, one.plan);
      all.seconds += one.seconds;
      all.busy_seconds += one.busy_seconds;
      all.peak_bytes = std::max(all.peak_bytes, one.peak_bytes);
      all.plan_seconds += one.plan_seconds;
      all.forward_seconds += one.forward_seconds;
      all.backward_seconds += one.backward_seconds;
      const LinkSpeed& link = problem.cluster.link(0, pools[i].devices - 1);
      std::tie(all.link_rate, all.link_latency) = std::tie(link.bytes_per_second, link.latency);
    }
  }
  return predictions;
}

}  // namespace tutti
