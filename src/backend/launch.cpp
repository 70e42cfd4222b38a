#include "backend/launch.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace tutti {
namespace {

/// The ops of one launch, with their values numbered.
class Batch {
 public:
  Batch(std::vector<PendingOp> ops, const Pool& pool, const Config& config) : ops_(std::move(ops)), pool_(pool) {
    key_.add(static_cast<int64_t>(config.strategy));
    key_.add(std::ssize(ops_));
    for (PendingOp& op : ops_) add_op(op);
    // Now each value is held once here, so any other holder is outside the launch.
    for (const ValueRef& value : values_) {
      const bool held = value.use_count() > 1;
      if (value->resident) {
        add_input(*value, !held);
      } else if (held) {
        add_output(*value);
      }
      value->id = kNoValue;
    }
  }

  const Key& key() const { return key_; }

  Problem problem() const {
    Problem problem;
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
      graph.nodes.push_back(std::move(node));
    }
    graph.inputs = inputs_;
    graph.outputs = outputs_;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Value& value = *values_[inputs_[i]];
      problem.inputs.push_back({value.resident->layout_for(pool_.id()), launch_.inputs[i].donated, value.is_parameter});
    }
    for (const Launch::Output& output : launch_.outputs) problem.replaces.push_back(output.replaces);
    return problem;
  }

  /// Gives each output its resident: in its planned layout, or failed if there is no plan.
  Launch finish(const Plan* plan, const std::shared_ptr<const Failure>& failure) && {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Value& value = *values_[outputs_[i]];
      value.resident =
          std::make_shared<Resident>(*value.type, plan != nullptr ? plan->output_layouts[i] : Layout{}, pool_.id());
      if (failure) value.resident->fail(failure);
      launch_.outputs[i].resident = value.resident;
    }
    return std::move(launch_);
  }

 private:
  /// What a storage held before this launch first wrote to it.
  struct Origin {
    ValueId input = kNoValue;
    std::optional<Number> filled_with{};
  };

  ValueId number(ValueRef value) {
    if (!value) return kNoValue;
    if (value->id != kNoValue) return value->id;
    value->id = static_cast<ValueId>(values_.size());
    if (value->resident) origins_[value->serial] = {.input = value->id};
    values_.push_back(std::move(value));
    return values_.back()->id;
  }

  void add_op(PendingOp& op) {
    key_.add(op.call->id);
    for (ValueRef& input : op.inputs) key_.add(edges_.emplace_back(number(std::move(input))));
    for (ValueRef& output : op.outputs) {
      if (output && op.call->node.op == ops::kFull) {
        origins_[output->serial] = {.filled_with = op.numbers.front()};
      } else if (output && output->predecessor != 0) {
        const auto before = origins_.find(output->predecessor);
        if (before != origins_.end()) origins_.emplace(output->serial, Origin(before->second));
      }
      edges_.push_back(number(std::move(output)));
    }
    launch_.numbers.insert(launch_.numbers.end(), op.numbers.begin(), op.numbers.end());
    launch_.trains = launch_.trains || op.in_backward;
  }

  void add_input(const Value& value, bool donated) {
    inputs_.push_back(value.id);
    launch_.inputs.push_back({value.resident, donated});
    key_.add((donated ? 1 : 0) + (value.is_parameter ? 2 : 0));
    key_.add_type(*value.type);
    key_.add_layout(value.resident->layout_for(pool_.id()));
  }

  void add_output(const Value& value) {
    Launch::Output output{.is_update = value.is_update};
    if (const auto origin = origins_.find(value.serial); origin != origins_.end()) {
      output.filled_with = origin->second.filled_with;
      if (origin->second.input != kNoValue) {
        output.replaces = static_cast<int>(std::ranges::lower_bound(inputs_, origin->second.input) - inputs_.begin());
      }
    }
    key_.add(-1 - value.id);
    key_.add(output.replaces);
    outputs_.push_back(value.id);
    launch_.outputs.push_back(std::move(output));
  }

  std::vector<PendingOp> ops_;
  const Pool& pool_;
  Key key_;
  Launch launch_;
  std::vector<ValueRef> values_;
  /// The inputs and then the outputs of each op.
  std::vector<ValueId> edges_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> outputs_;
  std::unordered_map<uint64_t, Origin> origins_;
};

}  // namespace

void launch(std::vector<PendingOp> ops, Pool& pool, const Config& config) {
  if (ops.empty()) return;
  Batch batch(std::move(ops), pool, config);
  std::shared_ptr<const Program> program;
  try {
    program = pool.program_for(batch.key(), config, [&] { return batch.problem(); });
  } catch (const std::exception& error) {
    // The ops have left the tape, so their results must say what became of them.
    const auto failure = std::make_shared<const Failure>(Failure{std::string("planning failed: ") + error.what()});
    std::move(batch).finish(nullptr, failure);
    failure->raise();
  }
  pool.executor().submit(program, std::move(batch).finish(&program->plan, nullptr));
}

}  // namespace tutti
