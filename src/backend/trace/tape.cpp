#include "backend/trace/tape.h"

#include <algorithm>
#include <utility>

namespace tutti {
namespace {

/// Its operands, and the versions that its results take the place of.
void for_each_held(const PendingOp& op, const auto& visit) {
  for (const ValueRef& input : op.inputs) visit(input);
  for (const ValueRef& output : op.outputs) {
    if (output && output->predecessor) visit(output->predecessor);
  }
}

}  // namespace

bool Leave::covers(const PendingOp& op) const {
  const Section& section = *op.section;
  return taker != nullptr && section.author.get() != taker && section.is_open && !section.author->has_ended &&
         (section.kind == SectionKind::kStep || (hand_written && section.kind == SectionKind::kAfterBackward));
}

void Tape::mark_boundary() {
  for (auto op = ops_.rbegin(); op != ops_.rend() && !op->before_boundary; ++op) op->before_boundary = true;
}

void Tape::mark_tracked(size_t first) {
  const auto has_gradient = [](const std::optional<Type>& type) {
    return type && (is_floating(type->dtype) || is_complex(type->dtype));
  };
  // Autograd makes no node for a comparison or an argmax.
  if (first == ops_.size() || std::ranges::none_of(ops_.back().call->results, has_gradient)) return;
  for (PendingOp& op : std::span(ops_).subspan(first)) op.is_tracked = true;
}

void Tape::drop_dead_ops() {
  // From the end, so that what only a dead op read is dead in its turn.
  for (size_t i = ops_.size(); i-- > 0;) {
    PendingOp& op = ops_[i];
    if (std::ranges::any_of(op.outputs, [](const ValueRef& output) { return output.use_count() > 1; })) continue;
    if (op.fallible && op.outputs.front()) {
      op.kept = op.outputs.front();
    } else {
      op = {};
    }
  }
  std::erase_if(ops_, [](const PendingOp& op) { return op.call == nullptr; });
}

int64_t Tape::held_bytes() {
  int64_t bytes = 0;
  for (const PendingOp& op : ops_) {
    for_each_held(op, [&](const ValueRef& value) {
      if (value->buffer && ++value->uses == value.use_count()) bytes += value->type->bytes();
    });
  }
  for (const PendingOp& op : ops_) for_each_held(op, [](const ValueRef& value) { value->uses = 0; });
  return bytes;
}

template <typename Predicate>
std::vector<PendingOp> Tape::take_if(Predicate predicate) {
  std::vector<PendingOp> taken;
  taken.reserve(ops_.size());
  for (PendingOp& op : ops_) {
    if (predicate(op)) taken.push_back(std::exchange(op, {}));
  }
  std::erase_if(ops_, [](const PendingOp& op) { return op.call == nullptr; });
  return taken;
}

std::vector<PendingOp> Tape::take_unless_left(const Leave& leave, bool only_to_boundary) {
  drop_dead_ops();
  std::vector<PendingOp> taken = take_if([&](const PendingOp& op) {
    bool stays = (only_to_boundary && !op.before_boundary) || leave.covers(op);
    for_each_held(op, [&](const ValueRef& value) { stays = stays || value->needed; });
    for (const ValueRef& output : op.outputs) {
      if (output) output->needed = stays;
    }
    return !stays;
  });
  for (const PendingOp& op : ops_) {
    for (const ValueRef& output : op.outputs) {
      if (output) output->needed = false;
    }
  }
  return taken;
}

std::vector<PendingOp> Tape::take_all(const Leave& leave) {
  if (std::ranges::any_of(ops_, [&](const PendingOp& op) { return leave.covers(op); }))
    return take_unless_left(leave, false);
  // Room for as many again, with the dead ones, since growing copies every op.
  std::vector<PendingOp> next;
  next.reserve(ops_.size());
  drop_dead_ops();
  return std::exchange(ops_, std::move(next));
}

std::vector<PendingOp> Tape::take_to_boundary(const Leave& leave) {
  return !ops_.empty() && ops_.back().before_boundary ? take_all(leave) : take_unless_left(leave, true);
}

bool Tape::needs_any(std::span<const ValueRef> values, const Leave& leave) {
  return std::ranges::any_of(ops_, [&](const PendingOp& op) { return leave.covers(op); }) &&
         std::ranges::any_of(needed_for(values), [&](const PendingOp* op) { return leave.covers(*op); });
}

bool Tape::needs_finished_forward(std::span<const ValueRef> values) {
  return has_boundary() && std::ranges::any_of(needed_for(values), [](const PendingOp* op) {
           return op->is_tracked && op->before_boundary;
         });
}

bool Tape::has_unfinished_forward() const {
  return std::ranges::any_of(ops_, [](const PendingOp& op) { return op.is_tracked && !op.before_boundary; });
}

std::vector<const PendingOp*> Tape::needed_for(std::span<const ValueRef> values) {
  drop_dead_ops();
  const auto need = [](const ValueRef& value) {
    if (value && !value->buffer) value->needed = true;
  };
  std::ranges::for_each(values, need);
  std::vector<const PendingOp*> needed;
  for (size_t i = ops_.size(); i-- > 0;) {
    bool is_needed = ops_[i].kept != nullptr;
    for (const ValueRef& output : ops_[i].outputs)
      is_needed = (output && std::exchange(output->needed, false)) || is_needed;
    if (!is_needed) continue;
    for_each_held(ops_[i], need);
    needed.push_back(&ops_[i]);
  }
  std::ranges::reverse(needed);
  return needed;
}

std::vector<PendingOp> Tape::take_for(std::span<const ValueRef> values) {
  const std::vector<const PendingOp*> needed = needed_for(values);
  if (needed.size() == ops_.size()) return take_all({});
  auto next = needed.begin();
  return take_if([&](const PendingOp& op) {
    const bool is_next = next != needed.end() && *next == &op;
    if (is_next) ++next;
    return is_next;
  });
}

Tape::Footprint Tape::footprint_for(std::span<const ValueRef> values) {
  const std::vector<const PendingOp*> needed = needed_for(values);
  Footprint footprint;
  for (const PendingOp* op : needed) {
    for_each_held(*op, [&](const ValueRef& input) {
      if (input->uses++ > 0 || input->parameter == nullptr) return;
      footprint.parameters += input->type->bytes();
      footprint.largest_parameter = std::max(footprint.largest_parameter, input->type->bytes());
    });
  }
  for (const PendingOp* op : needed) {
    for (const ValueRef& output : op->outputs) {
      if (output && output.use_count() > 1 + output->uses) footprint.activations += output->type->bytes();
    }
  }
  for (const PendingOp* op : needed) for_each_held(*op, [](const ValueRef& value) { value->uses = 0; });
  return footprint;
}

std::vector<PendingOp> Tape::copy_for(std::span<const ValueRef> values, const std::shared_ptr<Section>& section) {
  std::unordered_map<const Value*, ValueRef> copies;
  std::vector<PendingOp> ops;
  for (const PendingOp* original : needed_for(values)) {
    PendingOp& op = ops.emplace_back(*original);
    op.section = section;
    for (ValueRef& input : op.inputs) {
      if (!input->buffer) input = copies.at(input.get());
    }
    for (ValueRef& output : op.outputs) {
      if (!output) continue;
      ValueRef& copy = copies[output.get()];
      output = copy = std::make_shared<Value>(Value{.type = output->type, .pin = output->pin});
    }
    if (op.kept) op.kept = op.outputs.front();
  }
  for (const ValueRef& value : values) {
    if (!value->buffer) value->preview = copies.at(value.get());
  }
  return ops;
}

}  // namespace tutti
