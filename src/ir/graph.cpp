#include "ir/graph.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tutti {

const ArgValue* Node::find(std::string_view name) const {
  const auto found = std::ranges::find(args, name, &Arg::name);
  return found == args.end() || std::holds_alternative<std::monostate>(found->value) ? nullptr : &found->value;
}

void Node::set(std::string_view name, ArgValue value) {
  const auto found = std::ranges::find(args, name, &Arg::name);
  if (found == args.end()) {
    args.push_back({std::string(name), std::move(value)});
  } else {
    found->value = std::move(value);
  }
}

ValueId Graph::add_value(Type type) {
  values.push_back(std::move(type));
  return static_cast<ValueId>(values.size() - 1);
}

std::vector<Type> Graph::types_of(const std::vector<ValueId>& ids) const {
  std::vector<Type> types;
  types.reserve(ids.size());
  for (const ValueId id : ids) types.push_back(values[id]);
  return types;
}

std::vector<int> producers(const Graph& graph) {
  std::vector<int> result(graph.values.size(), -1);
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const ValueId output : graph.nodes[n].outputs) {
      if (output != kNoValue) result[output] = n;
    }
  }
  return result;
}

std::vector<std::vector<int>> consumers(const Graph& graph) {
  std::vector<std::vector<int>> result(graph.values.size());
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const ValueId input : graph.nodes[n].inputs) result[input].push_back(n);
  }
  return result;
}

void drop_dead_nodes(Graph& graph) {
  std::vector<bool> live(graph.values.size());
  for (const ValueId output : graph.outputs) live[output] = true;
  const auto is_dead = [&](const Node& node) {
    return std::ranges::none_of(node.outputs, [&](ValueId v) { return v != kNoValue && live[v]; });
  };
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    if (is_dead(graph.nodes[n])) continue;
    for (const ValueId input : graph.nodes[n].inputs) live[input] = true;
  }
  std::erase_if(graph.nodes, is_dead);
}

const std::string& op_of(const Node& node) {
  if (const auto* op = std::get_if<std::string>(node.find("stands_for"))) return *op;
  const auto* chain = std::get_if<std::shared_ptr<const Chain>>(node.find("body"));
  return chain != nullptr ? (*chain)->links.front().node.op.name() : node.op.name();
}

void verify(const Graph& graph) {
  std::vector<bool> defined(graph.values.size());
  std::string_view place = "the inputs";
  const auto check = [&](bool holds, const char* fault) {
    if (!holds) throw std::logic_error("tutti: malformed graph at " + std::string(place) + ": " + fault);
  };
  const auto exists = [&](ValueId v) { return v >= 0 && v < std::ssize(defined); };
  const auto define = [&](ValueId v) {
    check(exists(v) && !defined[v], "a value is unknown or defined twice");
    defined[v] = true;
  };
  const auto use = [&](ValueId v) { check(exists(v) && defined[v], "a value is used before it is defined"); };

  std::ranges::for_each(graph.inputs, define);
  for (const Node& node : graph.nodes) {
    place = node.op.name();
    std::ranges::for_each(node.inputs, use);
    for (const Arg& arg : node.args) {
      const auto in_range = [&](Operand operand) {
        check(operand.index < std::ssize(node.inputs), "an argument names an input that is not there");
      };
      if (const auto* one = std::get_if<Operand>(&arg.value)) in_range(*one);
      if (const auto* list = std::get_if<Operands>(&arg.value)) std::ranges::for_each(*list, in_range);
    }
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) define(output);
    }
  }
  place = "the outputs";
  std::ranges::for_each(graph.outputs, use);
}

}  // namespace tutti
