#include "ir/spmd.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace tutti::spmd {
namespace {

struct InstructionName {
  const Graph& graph;

  std::string operator()(const Compute& compute) const { return graph.nodes[compute.node].op.name(); }
  std::string operator()(const Convert& /*convert*/) const { return "convert"; }
  std::string operator()(const Accumulate& /*accumulate*/) const { return "accumulate"; }
  std::string operator()(const Narrow& /*narrow*/) const { return "narrow"; }
  std::string operator()(const Upload& /*upload*/) const { return "upload"; }
  std::string operator()(const Collective& collective) const { return name_of(collective.kind); }
  std::string operator()(const Wait& /*wait*/) const { return "wait"; }
};

/// Null if nothing is wrong.
const char* fault_of(const Program& program, const Instruction& instruction, const Collective& collective) {
  const size_t results = instruction.results.size();
  if (results == 0 || instruction.operands.empty() || (results > 1 && instruction.operands.size() != results))
    return "its operands do not match its results";
  for (size_t i = 0; i < instruction.operands.size(); ++i) {
    const Value& from = program.values[instruction.operands[i]];
    const Value& to = program.values[instruction.results[std::min(i, results - 1)]];
    if (from.type.dtype != to.type.dtype || from.type.shape != to.type.shape) return "it changes a type";
    if (from.sharding[1 - collective.axis].kind != to.sharding[1 - collective.axis].kind)
      return "it changes the other axis";
    if (collective_between(from.sharding[collective.axis], to.sharding[collective.axis]) != collective.kind)
      return "its shardings ask for another collective";
  }
  return nullptr;
}

}  // namespace

int64_t Program::local_bytes(ValueId value) const {
  const auto& [type, sharding, is_input] = values[value];
  int64_t bytes = type.bytes();
  for (const PlacementView& placement : sharding) {
    if (placement.is_sharded()) bytes = bytes / placement.shard_dim.size * placement.shards->front().length();
  }
  return bytes;
}

CollectiveKind collective_between(const PlacementView& from, const PlacementView& to) {
  using enum CollectiveKind;
  if (from.is_partial()) return to.is_sharded() ? kReduceScatter : kAllReduce;
  if (from.is_replicated()) return to.is_sharded() ? kScatter : kBroadcast;
  if (!to.is_sharded()) return kAllGather;
  return from.shard_dim == to.shard_dim ? kSend : kAllToAll;
}

std::string to_text(const Program& program) {
  std::ostringstream out;
  const auto print = [&](ValueId id) {
    const Value& value = program.values[id];
    out << '%' << id << ": " << to_text(value.type) << ' ' << to_text(sharding_of(value.sharding));
  };
  for (const std::vector<ValueId>& input : program.inputs) {
    for (const ValueId id : input) {
      print(id);
      out << '\n';
    }
  }
  for (const Instruction& instruction : program.instructions) {
    const char* separator = "";
    for (const ValueId result : instruction.results) {
      if (result == kNoValue) continue;
      out << std::exchange(separator, ", ");
      print(result);
    }
    out << (instruction.results.empty() ? "" : " = ") << std::visit(InstructionName{*program.graph}, instruction.what);
    separator = "";
    out << '(';
    for (const ValueId operand : instruction.operands) out << std::exchange(separator, ", ") << '%' << operand;
    out << ")\n";
  }
  return out.str();
}

void verify(const Program& program) {
  std::vector<bool> defined(program.values.size());
  std::string place = "the inputs";
  const auto check = [&](bool holds, const char* fault) {
    if (!holds) throw std::logic_error("tutti: malformed SPMD program at " + place + ": " + fault);
  };
  const auto exists = [&](ValueId id) { return id >= 0 && id < std::ssize(defined); };
  const auto define = [&](ValueId id) {
    if (id == kNoValue) return;
    check(exists(id) && !defined[id], "a value is unknown or defined twice");
    const ShardingView& sharding = program.values[id].sharding;
    check(are_disjoint(sharding[kOuter], sharding[kInner]), "a factor is sharded along both axes");
    defined[id] = true;
  };
  const auto use = [&](ValueId id) { check(exists(id) && defined[id], "a value is used before it is defined"); };

  for (const std::vector<ValueId>& input : program.inputs) std::ranges::for_each(input, define);
  for (const Instruction& instruction : program.instructions) {
    place = std::visit(InstructionName{*program.graph}, instruction.what);
    std::ranges::for_each(instruction.operands, use);
    std::ranges::for_each(instruction.results, define);
    if (const auto* collective = instruction.as<Collective>()) {
      const char* fault = fault_of(program, instruction, *collective);
      check(fault == nullptr, fault);
    }
  }
  place = "the outputs";
  for (const std::vector<ValueId>& output : program.outputs) std::ranges::for_each(output, use);
}

}  // namespace tutti::spmd
