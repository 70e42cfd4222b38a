#include "runtime/resizable_program.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "distributed/wire/codec.h"
#include "plan/cost/simulate.h"

namespace tutti {
namespace {

/// One runs, one waits, one is the last step that `explain` shows, and one is being launched.
constexpr size_t kMostCopies = 4;

/// A program's numbers, and all the rest of it as bytes.
std::pair<PlanModel::Sample, std::string> take_apart(const Program& program) {
  Plan plan = program.plan;
  Problem problem = program.request->problem;
  const SizeSites sites(plan, problem);
  PlanModel::Sample sample(plan, sites);
  for (int64_t* size : sites.sizes) *size = 0;
  for (double* constant : sites.constants) *constant = 0;
  for (Node& node : plan.program.nodes) node.flops = 0;
  const auto clear_layers = [](Graph& graph) {
    for (Node& node : graph.nodes) node.origin.layer = 0;
  };
  clear_layers(plan.program);
  clear_layers(problem.graph);
  return {std::move(sample), wire::encode(plan) + wire::encode(problem.graph) + wire::encode(problem.replaces)};
}

}  // namespace

ResizableProgram::ResizableProgram(std::shared_ptr<const Program> first, Ints recorded)
    : first_(std::move(first)), recorded_(std::move(recorded)) {}

bool ResizableProgram::learn(const Program& other, std::span<const int64_t> recorded) {
  if (!other.plan.takes_new_sizes || !first_->plan.takes_new_sizes || other.plan.config != first_->plan.config ||
      other.plan.program.nodes.size() != first_->plan.program.nodes.size() ||
      other.plan.partitions.size() != first_->plan.partitions.size()) {
    return false;
  }
  if (!model_) {
    auto [sample, skeleton] = take_apart(*first_);
    model_.emplace().add(recorded_, sample);
    skeleton_ = std::move(skeleton);
  }
  const auto [sample, skeleton] = take_apart(other);
  PlanModel model = *model_;
  if (skeleton != skeleton_ || !model.add(recorded, sample)) return false;
  model_ = std::move(model);
  copies_.clear();
  return true;
}

ResizableProgram::Copy ResizableProgram::new_copy() const {
  Plan plan = first_->plan;
  // They were predicted for other sizes.
  plan.alternatives.clear();
  auto request = std::make_shared<PlanRequest>(*first_->request);
  PlanModel::Binding binding = model_.value().binding_for(plan, SizeSites(plan, request->problem));
  std::vector<int> stale;
  for (int n = 0; n < std::ssize(plan.program.nodes); ++n) {
    if (binding.has_new_arguments[n] || (binding.has_new_types[n] && keeps_sizes(plan.program.nodes[n])))
      stale.push_back(n);
  }
  auto program = std::make_shared<Program>(std::move(plan), request->problem.cluster, request);
  return {std::move(program), std::move(request), std::move(binding), std::move(stale)};
}

ResizableProgram::Copy& ResizableProgram::free_copy() {
  // Its own program holds the request too, and so does rank 0's part of that. No other thread can come by a new
  // reference.
  const auto free = std::ranges::find_if(copies_, [](const Copy& copy) {
    return copy.program.use_count() == 1 && copy.request.use_count() == (copy.program->division ? 3 : 2);
  });
  std::atomic_thread_fence(std::memory_order_acquire);
  if (free != copies_.end()) return *free;
  if (copies_.size() == kMostCopies) copies_.erase(copies_.begin());
  return copies_.emplace_back(new_copy());
}

std::shared_ptr<const Program> ResizableProgram::resized(const Key& key, const Ints& recorded,
                                                         std::span<const int64_t> held) {
  if (recorded == recorded_) return first_;
  if (const auto same = std::ranges::find(copies_, recorded, &Copy::recorded); same != copies_.end())
    return same->program;
  const std::optional<SizeModel::Prediction> prediction = model_ ? model_->predict(recorded) : std::nullopt;
  if (!prediction) return nullptr;

  Copy& copy = free_copy();
  copy.recorded.clear();
  model_->apply(*prediction, copy.binding);
  Problem& problem = copy.request->problem;
  copy.request->key = key;
  problem.held.assign(held.begin(), held.end());
  copy.program->plan.forecast = simulate(problem, copy.program->plan);
  copy.program->follow_sizes(copy.stale, problem.cluster);
  copy.recorded = recorded;
  return copy.program;
}

}  // namespace tutti
