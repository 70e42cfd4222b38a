#include "plan/planner.h"

#include <sstream>
#include <utility>

#include "plan/fuse.h"
#include "plan/lower.h"
#include "plan/memory.h"
#include "plan/order.h"
#include "rules/table.h"

namespace tutti {
namespace {

Step step_for(const Graph& program, const Node& node) {
  Step step;
  if (node.op == ops::kTransfer) step.sender = static_cast<int>(std::get<int64_t>(*node.find("from")));
  if (node.op == ops::kTake || node.op == ops::kJoin || node.op == ops::kTransfer) return step;
  if (node.op == ops::kFused) {
    const auto terms = std::ssize(std::get<Fusion>(*node.find("body")).formula.terms);
    step.flops = static_cast<double>(terms * program.values[node.outputs.front()].numel());
  } else if (const auto signature = signature_in(program, node)) {
    step.flops = signature->flops;
  } else {
    step.unsplit = true;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) step.flops += static_cast<double>(program.values[output].numel());
    }
  }
  return step;
}

}  // namespace

Plan plan_with(const Problem& problem, const Analysis& analysis, const Axes& axes) {
  Plan plan = lower(problem, analysis, axes);
  fuse(plan.program);
  order_nodes(plan.program);
  separate_outputs(problem, plan);
  verify(plan.program);
  for (const Node& node : plan.program.nodes) plan.steps.push_back(step_for(plan.program, node));
  add_waits(plan, plan_reuse(problem, plan), problem.devices);
  return plan;
}

const std::vector<Candidate>& Planner::candidates_for(const Problem& problem, const Analysis& analysis) {
  Key key = structure_of(problem.graph);
  key.add(problem.devices);
  for (const Problem::Input& input : problem.inputs) {
    key.add(input.layout.kind == Layout::Kind::kPieces ? input.layout.cut.dim : -1);
    key.add(input.parameter ? 1 : 0);
  }
  if (const auto* known = candidates_.find(key)) return *known;
  ++searches_;
  return candidates_.insert(key, rank_candidates(problem, analysis));
}

Plan Planner::plan(Problem problem) {
  if (problem.devices == 1 || problem.strategy == Strategy::kSingle) {
    return plan_with(problem, Analysis(problem.graph), Axes(problem.graph.nodes.size()));
  }
  problem.graph = rewritten(std::move(problem.graph));
  const Analysis analysis(problem.graph);
  const Splits splits = choose_splits(problem, analysis, candidates_for(problem, analysis));
  Plan plan = plan_with(problem, analysis, splits.axes);
  if (splits.splits_batch) plan.strategy = Strategy::kData;
  return plan;
}

std::string to_text(const Plan& plan) {
  std::ostringstream out;
  out << "strategy " << name_of(plan.strategy) << '\n';
  for (size_t device = 0; device < plan.streams.size(); ++device) {
    double flops = 0;
    for (const int node : plan.streams[device]) flops += plan.steps[node].flops;
    out << "device " << device << ": " << plan.streams[device].size() << " steps, " << flops << " flops\n";
  }
  return out.str() + to_text(plan.program);
}

}  // namespace tutti
