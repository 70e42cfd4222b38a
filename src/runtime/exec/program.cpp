#include "runtime/exec/program.h"

#include <algorithm>
#include <atomic>

#include "rules/table.h"
#include "runtime/comm/itinerary.h"
#include "runtime/comm/local_links.h"
#include "runtime/exec/division.h"

namespace tutti {
namespace {

constexpr double kInlineSeconds = 1.5e-4;

/// Another library's op may also be in Python, which must not run under the context's lock.
bool has_known_time(const Node& node) { return node.work != Work::kFallback && node.op.is_builtin(); }

/// All but what a backward pass has been left by a forward pass that is over. That is large, and what is made from it
/// seldom holds when anything fails, unless the launch has another forward pass that checks its data.
std::vector<bool> inputs_for_reruns(const Graph& graph) {
  std::vector<bool> is_saved(graph.values.size());
  const auto checks_data = [](const Node& node) {
    const Rule* rule = node.origin.backward ? nullptr : find_rule(node.op.name());
    return rule != nullptr && rule->fallible;
  };
  for (const bool backward : {true, false}) {
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) {
        if (node.origin.backward == backward) is_saved[input] = backward;
      }
    }
  }
  const bool needs_all = std::ranges::any_of(graph.nodes, checks_data);
  std::vector<bool> needed;
  needed.reserve(graph.inputs.size());
  for (const ValueId input : graph.inputs) needed.push_back(needs_all || !is_saved[input]);
  return needed;
}

std::vector<Program::Place> places_of(const std::vector<Part>& parts) {
  std::vector<Program::Place> places;
  places.reserve(parts.size());
  for (const auto [owner, device] : parts)
    places.push_back({owner, !places.empty() && places.back().owner == owner ? places.back().part + 1 : 0, device});
  return places;
}

}  // namespace

void Launch::tell_all(const NoticeRef& notice) const {
  for (const Part& part : sections) part.section->author->tell(notice);
}

void Launch::note_applied() const {
  if (std::ranges::none_of(request->problem.inputs, &Problem::Input::updated)) return;
  for (const Part& part : sections) {
    if (part.section->kind == SectionKind::kStep && !part.section->is_dropped) part.section->is_applied = true;
  }
}

/// An activation may be a leaf too, as under checkpointing. But no step updates one, and the script seldom keeps it.
std::vector<StepRecord::Parameter> Launch::weights() const {
  const std::vector<Problem::Input>& planned = request->problem.inputs;
  const bool updates = std::ranges::any_of(planned, &Problem::Input::updated);
  std::vector<StepRecord::Parameter> found;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const Input& input = inputs[i];
    const bool is_leaf = input.parameter != nullptr;
    if (!is_leaf && (input.storage == nullptr || input.donated)) continue;
    found.push_back({.input = i,
                     .type = input.buffer->type(),
                     .storage = is_leaf ? input.parameter : input.storage,
                     .is_trained = is_leaf && (updates ? planned[i].updated : !input.donated)});
  }
  return found;
}

bool runs_overlap(const Cluster& cluster) {
  return cluster.ranks() == 1 && std::ranges::any_of(cluster.devices, &Cluster::Device::accelerator);
}

Program::Program(Plan planned, const Cluster& cluster, std::shared_ptr<const PlanRequest> asked)
    : plan(std::move(planned)), request(std::move(asked)) {
  if (cluster.ranks() == 1) make_runnable(cluster);
  read_sizes(cluster);
}

Program::Program(MachinePlan own, const Cluster& cluster, std::shared_ptr<const PlanRequest> asked)
    : plan(std::move(own.plan)),
      request(std::move(asked)),
      local_links(std::make_shared<const LocalLinks>(plan, cluster)),
      itinerary(std::make_shared<const Itinerary>(std::move(own.routes), plan)) {
  make_runnable(cluster);
  for (size_t i = 0; i < input_places.size(); ++i) input_places[i].part = own.input_parts[i];
  for (size_t i = 0; i < output_places.size(); ++i) output_places[i].part = own.output_parts[i];
  for (const Routes::Leg& leg : itinerary->routes.legs) {
    if (leg.source != kNoValue) ++uses[leg.source];
  }
}

void Program::make_runnable(const Cluster& cluster) {
  const Graph& graph = plan.program;
  if (request) reruns_read = inputs_for_reruns(request->problem.graph);
  input_places = places_of(plan.input_parts());
  output_places = places_of(plan.output_parts());
  input_of = plan.input_owners();
  uses.resize(graph.values.size());
  kernels.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    kernels.push_back(kernel_for(graph, node, cluster));
    for (const ValueId input : node.inputs) ++uses[input];
  }
  const std::vector<int> producer = producers(graph);
  for (const ValueId output : graph.outputs) {
    ++uses[output];
    makers.push_back(producer[output]);
  }
  for (const std::vector<int>& stream : plan.device_nodes) working_devices += stream.empty() ? 0 : 1;
}

void Program::follow_sizes(std::span<const int> stale, const Cluster& cluster) {
  for (const int n : stale) {
    if (!division && kernels[n]) kernels[n] = kernel_for(plan.program, plan.program.nodes[n], cluster);
  }
  read_sizes(cluster);
}

void Program::read_sizes(const Cluster& cluster) {
  static std::atomic<uint64_t> last_serial = 0;
  serial = ++last_serial;
  output_shardings.clear();
  for (const Sharding& sharding : plan.output_shardings)
    output_shardings.push_back(std::make_shared<const Sharding>(sharding));
  if (cluster.ranks() > 1) {
    division = std::make_shared<Division>(plan, cluster, request);
    return;
  }
  local_links = std::make_shared<const LocalLinks>(plan, cluster);
  double seconds = 0;
  for (const Forecast::Device& device : plan.forecast.devices) seconds += device.busy_seconds;
  runs_inline = cluster.shared_memory && plan.strategy == Strategy::kSingle && seconds < kInlineSeconds &&
                std::ranges::all_of(plan.program.nodes, has_known_time);
}

}  // namespace tutti
