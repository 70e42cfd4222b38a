#include "backend/trace/launch.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <ranges>
#include <set>
#include <unordered_set>
#include <utility>

#include "backend/api/forecast.h"
#include "backend/trace/step_logger.h"

namespace tutti {
namespace {

bool flushes_denormals() {
  const volatile float least = std::numeric_limits<float>::min();
  return least / 2 == 0;
}

/// The ops of one launch, with their values numbered.
class Batch {
 public:
  Batch(std::vector<PendingOp> ops, Pool& pool, const Config& config)
      : ops_(std::move(ops)),
        pool_(pool),
        held_(pool.memory_tracker().bytes()),
        held_on_host_(pool.memory_tracker().offloaded_bytes()) {
    key_.add(static_cast<int64_t>(config.strategy));
    for (const int length :
         config.mesh ? std::array{config.mesh->pipeline, config.mesh->data, config.mesh->tensor, config.mesh->sequence}
                     : std::array{0, 0, 0, 0})
      key_.add(length);
    key_.add(std::ssize(ops_));
    settings_ = key_;
    key_.reserve(16 * ops_.size());
    values_.reserve(2 * ops_.size());
    facts_.reserve(2 * ops_.size());
    edges_.reserve(4 * ops_.size());
    for (PendingOp& op : ops_) add_op(op);
    key_.add_list(section_starts_);
    key_.add_list(succession_);
    key_.add_list(pins_);
    // Now each value is held once here, so any other holder is outside the launch.
    for (size_t id = 0; id < values_.size(); ++id) facts_[id].held = values_[id].use_count() > 1;
    keep_unread_checks();
    for (const ValueRef& value : values_) {
      if (value->buffer) {
        add_input(*value, !facts_[value->id].held);
      } else if (facts_[value->id].held) {
        add_output(*value);
      }
    }
  }

  ~Batch() {
    for (const ValueRef& value : values_) value->id = kNoValue;
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  const Key& key() const { return key_; }
  bool is_tracked() const { return is_tracked_; }

  /// It has all that the key has.
  Outline outline() const {
    Outline outline{.structure = settings_};
    Key& structure = outline.structure;
    structure.reserve(2 * ops_.size() + edges_.size() + 8 * values_.size());
    for (const PendingOp& op : ops_) {
      structure.add(2 * op.call->structure + (op.is_tracked ? 1 : 0));
      outline.sizes.insert(outline.sizes.end(), op.call->sizes.begin(), op.call->sizes.end());
      outline.work += op.call->work;
    }
    for (const ValueId edge : edges_) structure.add(edge);
    for (const Ints* list : {&section_starts_, &succession_, &pins_}) structure.add_list(*list);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Value& value = *values_[inputs_[i]];
      structure.add(traits_of(value, launch_.inputs[i].donated));
      tutti::outline(*value.type, structure, outline.sizes);
      tutti::outline(value.buffer->planned(pool_.id()), structure, outline.sizes);
      outline.work += work_of(*value.type);
    }
    for (const ValueId output : outputs_) structure.add(output);
    return outline;
  }

  /// What the values that are no part of it take on each device.
  const std::vector<int64_t>& held() const { return held_; }
  int64_t held_on_host() const { return held_on_host_; }

  /// Counts those values as offloaded, and has that done if the launch gets a plan. Says whether there are any.
  bool offload_the_rest() {
    if (!pool_.hardware().cluster().can_offload()) return false;
    std::unordered_set<const DistributedBuffer*> own;
    for (const Launch::Input& input : launch_.inputs) own.insert(input.buffer.get());
    for (auto& [buffer, counted] : pool_.memory_tracker().items()) {
      Sharding sharding = *counted;
      if (sharding.on_host() || sharding.offloaded || own.contains(buffer.get())) continue;
      sharding.count_bytes(buffer->type(), -1, held_);
      sharding.offloaded = true;
      held_on_host_ += sharding.offloaded_bytes(buffer->type());
      launch_.moves.push_back({std::move(buffer), std::move(sharding)});
    }
    return !launch_.moves.empty();
  }

  std::shared_ptr<PlanRequest> request() const {
    auto request = std::make_shared<PlanRequest>();
    Problem& problem = request->problem;
    Graph& graph = problem.graph;
    for (const ValueRef& value : values_) graph.add_value(*value->type);
    auto edge = edges_.begin();
    int first_slot = 0;
    for (const PendingOp& op : ops_) {
      Node node{op.call->node.op, op.call->node.args};
      for (Arg& arg : node.args) {
        if (auto* slot = std::get_if<Slot>(&arg.value)) slot->index += first_slot;
      }
      first_slot += static_cast<int>(op.numbers.size());
      for (size_t i = 0; i < op.inputs.size(); ++i) node.inputs.push_back(*edge++);
      for (size_t i = 0; i < op.outputs.size(); ++i) node.outputs.push_back(*edge++);
      node.origin = {static_cast<int>(graph.nodes.size()), op.sequence, op.in_backward};
      for (const ValueId output : node.outputs) {
        if (output != kNoValue) node.origin.pin = std::max(node.origin.pin, pin_of(*values_[output]));
      }
      graph.nodes.push_back(std::move(node));
    }
    graph.inputs = inputs_;
    graph.outputs = outputs_;
    request->lineage = lineage();
    const std::vector<bool> updated = updated_inputs(graph, request->lineage);
    for (const ValueId output : outputs_) {
      const ValueId first = request->lineage.first_version(output);
      const auto input = static_cast<int>(std::ranges::lower_bound(inputs_, first) - inputs_.begin());
      // What is only overwritten, as by a checkpoint, is kept if there is room, and the plan needs none for it.
      const bool replaces = values_[first]->buffer && graph.values[first] == graph.values[output] &&
                            (facts_[first].is_read || updated[input]);
      problem.replaces.push_back(replaces ? input : -1);
    }
    problem.inputs.resize(inputs_.size());
    const std::vector<int> replacements = problem.replacements();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Value& value = *values_[inputs_[i]];
      // A plan keeps only an old value that has the type of the new one.
      const bool donated = launch_.inputs[i].donated && (!updated[i] || replacements[i] >= 0);
      problem.inputs[i] = {is_unplaced(value) ? Sharding::whole(kHost) : value.buffer->planned(pool_.id()),
                           donated,
                           value.parameter != nullptr,
                           settles(value),
                           pin_of(value),
                           updated[i],
                           is_loaded(value)};
    }
    find_new_state(*request);
    return request;
  }

  /// Notes where the inputs will be, and gives each output its buffer. Without a plan, that is where what it replaces
  /// is, or the host.
  Launch finish(const Program* program, std::shared_ptr<const PlanRequest> request, FailureRef refusal) {
    const Plan* plan = program != nullptr ? &program->plan : nullptr;
    settle_moves(plan != nullptr);
    for (size_t i = 0; i < inputs_.size() && plan != nullptr; ++i) {
      Value& value = *values_[inputs_[i]];
      if (value.launches >= 0) ++value.launches;
      value.is_placed = value.is_placed || is_tracked_;
      if (plan->input_shardings[i] == value.buffer->planned(pool_.id())) continue;
      value.buffer->replan(plan->input_shardings[i], pool_.id());
      value.entry = pool_.memory_tracker().enter(value.buffer, plan->input_shardings[i]);
      value.launches = -1;
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Value& value = *values_[outputs_[i]];
      const int before = request->problem.replaces[i];
      ShardingRef sharding =
          plan != nullptr
              ? program->output_shardings[i]
              : std::make_shared<const Sharding>(before >= 0 ? launch_.inputs[before].buffer->planned(pool_.id())
                                                             : Sharding::whole(kHost));
      launch_.outputs[i].buffer = value.buffer = std::make_shared<DistributedBuffer>(value.type, sharding, pool_.id());
      value.entry = pool_.memory_tracker().enter(value.buffer, std::move(sharding));
      value.preview.reset();
    }
    launch_.held = held_;
    launch_.held_on_host = held_on_host_;
    launch_.request = std::move(request);
    launch_.flushes_denormals = flushes_denormals();
    launch_.refusal = std::move(refusal);
    return std::move(launch_);
  }

 private:
  struct Facts {
    bool held = false;
    bool is_read = false;
  };

  void settle_moves(bool are_made) {
    if (launch_.moves.empty()) return;
    std::unordered_set<const DistributedBuffer*> moved;
    for (const auto& [buffer, to] : launch_.moves) {
      if (are_made) {
        buffer->replan(to, pool_.id());
        moved.insert(buffer.get());
      } else {
        buffer->planned(pool_.id()).count_bytes(buffer->type(), 1, held_);
        held_on_host_ -= to.offloaded_bytes(buffer->type());
      }
    }
    pool_.memory_tracker().offload(moved);
    if (!are_made) launch_.moves.clear();
  }

  /// State is what an update makes that has the type of a weight, and replaces nothing. A copy shares its source's
  /// value until either is written, so a gradient that two storages hold has been copied.
  void find_new_state(PlanRequest& request) const {
    Problem& problem = request.problem;
    const std::vector<int> producer = producers(problem.graph);
    std::set<Shape> weights;
    for (const ValueRef& value : values_) {
      if (value->parameter != nullptr && value->is_update) weights.insert(value->type->shape);
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (problem.inputs[i].updated) weights.insert(values_[inputs_[i]]->type->shape);
    }

    for (int i = 0; i < std::ssize(outputs_); ++i) {
      const ValueRef& value = values_[outputs_[i]];
      const SectionKind kind = request.lineage.kinds[request.lineage.sections[producer[outputs_[i]]]];
      if (problem.replaces[i] >= 0 || !weights.contains(value->type->shape)) continue;
      if (value->is_gradient && value.use_count() > 2) problem.copied_to_state.push_back(i);
      if (!value->is_gradient && kind >= SectionKind::kAfterBackward) problem.new_state.push_back(i);
    }
  }

  /// A pin that is beyond a later, smaller pool means nothing.
  int pin_of(const Value& value) const { return value.pin < pool_.hardware().size() ? value.pin : kUnpinned; }

  bool is_loaded(const Value& value) const {
    return value.buffer->recipe() != nullptr && value.buffer->planned(pool_.id()).on_host() &&
           pin_of(value) == kUnpinned;
  }

  /// An upload that is read again is no batch. Moving what is on a device costs more, and takes more reads to pay.
  bool settles(const Value& value) const {
    if (pool_.hardware().cluster().shared_memory || !facts_[value.id].held || is_loaded(value)) return false;
    return value.buffer->planned(pool_.id()).on_host() ? value.launches != 0 : value.launches == kLaunchesToMove;
  }

  /// Where a model was initialized says nothing of where it trains best. So the first step plans as if such a parameter
  /// were on the host, and it moves from device to device before that runs.
  bool is_unplaced(const Value& value) const {
    const Cluster& cluster = pool_.hardware().cluster();
    return is_tracked_ && value.parameter != nullptr && !value.is_placed && !value.is_update && cluster.size() > 1 &&
           cluster.is_one_machine_of_accelerators();
  }

  ValueId number(ValueRef value) {
    if (!value) return kNoValue;
    if (value->id != kNoValue) return value->id;
    value->id = static_cast<ValueId>(values_.size());
    facts_.emplace_back();
    values_.push_back(std::move(value));
    return values_.back()->id;
  }

  Lineage lineage() const {
    Lineage lineage{.kinds = {}, .sections = {}, .predecessors = std::vector<ValueId>(values_.size(), kNoValue)};
    for (const Launch::Part& part : launch_.sections) lineage.kinds.push_back(part.section->kind);
    // Each thread counts its own autograd nodes.
    std::map<std::pair<const Author*, int64_t>, int> layers;
    for (const PendingOp& op : ops_) {
      lineage.sections.push_back(place_of(op.section));
      const bool has_layer = (op.is_tracked || op.in_backward) && op.sequence >= 0;
      lineage.layers.push_back(
          has_layer ? layers.try_emplace({op.section->author.get(), op.sequence}, layers.size()).first->second : -1);
    }
    for (size_t i = 0; i < succession_.size(); i += 2)
      lineage.predecessors[succession_[i]] = static_cast<ValueId>(succession_[i + 1]);
    for (const ValueId input : inputs_) {
      if (values_[input]->parameter != nullptr) lineage.parameters.push_back(input);
      if (values_[input]->is_gradient) lineage.gradients.push_back(input);
    }
    return lineage;
  }

  int place_of(const std::shared_ptr<Section>& section) const {
    const auto found = std::ranges::find(launch_.sections | std::views::reverse, section, &Launch::Part::section);
    const auto place = found.base() - launch_.sections.begin();
    return static_cast<int>(place == 0 ? std::ssize(launch_.sections) : place - 1);
  }

  /// An op that checks its data runs even if its result is dropped, or all that it leads to has been overwritten.
  void keep_unread_checks() {
    auto edge = edges_.end();
    for (const PendingOp& op : ops_ | std::views::reverse) {
      edge -= std::ssize(op.inputs) + std::ssize(op.outputs);
      const std::span inputs(edge, op.inputs.size());
      const std::span outputs(inputs.end(), op.outputs.size());
      const auto is_needed = [&](ValueId id) { return id != kNoValue && (facts_[id].held || facts_[id].is_read); };
      if (op.fallible && outputs.front() != kNoValue && !is_needed(outputs.front()))
        facts_[outputs.front()].held = true;
      if (std::ranges::none_of(outputs, is_needed)) continue;
      for (const ValueId input : inputs) facts_[input].is_read = true;
    }
  }

  void add_op(PendingOp& op) {
    if (&op == ops_.data() || op.section != (&op - 1)->section) {
      const int place = place_of(op.section);
      const SectionKind kind = op.section->kind;
      if (place == std::ssize(launch_.sections))
        launch_.sections.push_back({op.section, kind == SectionKind::kStep && op.section->is_open});
      section_starts_.insert(section_starts_.end(), {&op - ops_.data(), place, static_cast<int64_t>(kind)});
    }
    key_.add(2 * op.call->id + (op.is_tracked ? 1 : 0));
    for (ValueRef& input : op.inputs) key_.add(edges_.emplace_back(number(std::move(input))));
    for (ValueRef& output : op.outputs) {
      const ValueId id = edges_.emplace_back(number(std::move(output)));
      if (id == kNoValue) continue;
      if (values_[id]->pin != kUnpinned) pins_.insert(pins_.end(), {id, values_[id]->pin});
      if (values_[id]->predecessor)
        succession_.insert(succession_.end(), {id, number(std::move(values_[id]->predecessor))});
    }
    if (op.line) launch_.lines.emplace_back(&op - ops_.data(), std::move(op.line));
    launch_.numbers.insert(launch_.numbers.end(), op.numbers.begin(), op.numbers.end());
    launch_.trains = launch_.trains || op.in_backward;
    is_tracked_ = is_tracked_ || op.is_tracked;
  }

  int64_t traits_of(const Value& input, bool donated) const {
    return (donated ? 1 : 0) + (input.parameter != nullptr ? 2 : 0) + (settles(input) ? 4 : 0) +
           (input.is_gradient ? 8 : 0) + (is_unplaced(input) ? 16 : 0) + (is_loaded(input) ? 32 : 0) + 64 * input.pin;
  }

  void add_input(const Value& value, bool donated) {
    inputs_.push_back(value.id);
    launch_.inputs.push_back({value.buffer, donated, value.parameter, value.storage});
    const Sharding& sharding = value.buffer->planned(pool_.id());
    sharding.count_bytes(*value.type, -1, held_);
    held_on_host_ -= sharding.offloaded_bytes(*value.type);
    key_.add(traits_of(value, donated));
    key_.add_type(*value.type);
    key_.add_sharding(sharding);
  }

  void add_output(const Value& value) {
    key_.add(-1 - value.id);
    outputs_.push_back(value.id);
    launch_.outputs.push_back({.is_update = value.is_update});
  }

  std::vector<PendingOp> ops_;
  Pool& pool_;
  std::vector<int64_t> held_;
  int64_t held_on_host_;
  bool is_tracked_ = false;
  Key key_;
  /// How the key begins.
  Key settings_;
  Launch launch_;
  std::vector<ValueRef> values_;
  /// The inputs and then the outputs of each op.
  std::vector<ValueId> edges_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> outputs_;
  std::vector<Facts> facts_;
  /// For each op that is in another section than the one before: its position, and the section's place and kind.
  Ints section_starts_;
  /// Each value that has a predecessor, and then that.
  Ints succession_;
  /// Each result that is pinned, and then its device.
  Ints pins_;
};

}  // namespace

std::optional<double> launch(std::vector<PendingOp> ops, Pool& pool, const Config& config) {
  StepLogger* const logger = StepLogger::current();
  const HostTensors computed = logger != nullptr ? StepLogger::compute(ops) : HostTensors();
  Batch batch(std::move(ops), pool, config);
  if (logger != nullptr) {
    logger->add(batch.key(), batch.finish(nullptr, batch.request(), nullptr), batch.is_tracked(), computed);
    return 0;
  }
  if (std::vector<Problem>* problems = problems_wanted()) problems->push_back(batch.request()->problem);
  std::shared_ptr<const Program> program;
  std::shared_ptr<PlanRequest> described;
  FailureRef refusal;
  const auto plan = [&] {
    try {
      program = pool.program_for(
          batch.key(), config, batch.held(), batch.held_on_host(), [&] { return batch.outline(); },
          [&] { return described = batch.request(); });
    } catch (const std::exception& error) {
      refusal = std::make_shared<const Failure>(Failure::of_planning(error));
    }
  };
  plan();
  if (!program && refusal->kind == Failure::Kind::kOutOfMemory && batch.offload_the_rest()) plan();

  pool.executor().submit(program, program ? batch.finish(program.get(), program->request, nullptr)
                                          : batch.finish(nullptr, described, refusal));
  return program ? std::optional(program->plan.forecast.seconds) : std::nullopt;
}

void launch_move(Launch::Move move, Pool& pool, const Config& config) {
  Batch nothing({}, pool, config);
  const std::shared_ptr<const Program> program = pool.program_for(
      nothing.key(), config, {}, 0, [&] { return nothing.outline(); }, [&] { return nothing.request(); });
  Launch launch = nothing.finish(program.get(), program->request, nullptr);
  launch.moves = {std::move(move)};
  pool.executor().submit(program, std::move(launch));
}

}  // namespace tutti
