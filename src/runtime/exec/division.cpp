#include "runtime/exec/division.h"

#include <algorithm>

#include "distributed/transport/workers.h"
#include "distributed/wire/codec.h"
#include "distributed/wire/divider.h"
#include "distributed/wire/validate.h"
#include "ir/collective.h"
#include "tutti/error.h"

namespace tutti {

Division::Division(const Plan& plan, const Cluster& cluster, const std::shared_ptr<const PlanRequest>& request)
    : bytes_sent(cluster.size()) {
  std::vector<bool> is_loaded;
  is_loaded.reserve(request->problem.inputs.size());
  for (const Problem::Input& input : request->problem.inputs) is_loaded.push_back(input.is_loaded);
  Divider divider(plan, cluster, is_loaded);
  for (const int rank : divider.ranks()) {
    MachinePlan part = divider.take(rank);
    wire::validate(part, cluster, rank);
    machines.push_back({rank, divider.nodes_of(rank), rank > 0 ? wire::encode(part) : ""});
    if (rank == 0) own = std::make_shared<const Program>(std::move(part), cluster, request);
  }
  for (const Sharding& sharding : plan.input_shardings) {
    const std::vector<int> devices = sharding.devices();
    const auto last = std::ranges::max_element(devices);
    remote_parts.push_back(cluster.rank_of(*last) > 0 ? static_cast<int>(last - devices.begin()) : -1);
  }
  for (const Sharding& sharding : plan.output_shardings) output_ranks.push_back(cluster.ranks_of(sharding.devices()));
  for (const Node& node : plan.program.nodes) {
    for (const auto [from, bytes] : inflows_of(plan.program, node)) {
      if (from != kHost) bytes_sent[from] += bytes;
    }
  }
}

std::vector<StepRecord::Span> Division::all_spans(std::span<const StepRecord::Span> own_spans, size_t nodes,
                                                  double requested_at, Workers& workers) const {
  std::vector<StepRecord::Span> spans(nodes);
  for (size_t n = 0; n < own_spans.size(); ++n) spans[machines.front().nodes[n]] = own_spans[n];
  try {
    for (const Machine& machine : machines) {
      const std::vector<float> times =
          machine.name.defined() ? workers.times_of(machine.rank, machine.name) : std::vector<float>();
      for (size_t n = 0; times.size() == 2 * machine.nodes.size() && n < machine.nodes.size(); ++n)
        spans[machine.nodes[n]] = {requested_at + times[2 * n], requested_at + times[2 * n + 1]};
    }
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): machines that have gone have taken their times along
  }
  return spans;
}

}  // namespace tutti
