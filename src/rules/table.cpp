#include "rules/table.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "rules/families.h"

namespace tutti {

void RuleTable::add(std::string_view names, const Rule& rule) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    if (name.find("::") == std::string::npos) name.insert(0, "aten::");
    if (!rules_.emplace(name, rule).second) throw std::logic_error("tutti: two rules for " + name);
  }
}

const RuleTable& rule_table() {
  // Never destroyed: workers may still be running when statics are.
  static const RuleTable* const table = [] {
    auto* built = new RuleTable;
    for (const auto add : {
             add_attention_rules,
             add_batch_norm_rules,
             add_convolution_rules,
             add_factory_rules,
             add_indexing_rules,
             add_joining_rules,
             add_loss_rules,
             add_matmul_rules,
             add_norm_rules,
             add_pointwise_rules,
             add_pooling_rules,
             add_rearranging_rules,
             add_reduction_rules,
             add_resampling_rules,
             add_row_rules,
             add_view_rules,
         }) {
      add(*built);
    }
    return built;
  }();
  return *table;
}

const Rule* find_rule(const std::string& op) {
  const auto& rules = rule_table().rules();
  const auto found = rules.find(op);
  return found == rules.end() ? nullptr : &found->second;
}

bool may_fail_on_data(const Node& node) {
  const Rule* rule = node.work == Work::kNone ? nullptr : find_rule(node.op);
  return node.work == Work::kUnruled || (rule != nullptr && rule->fallible);
}

std::optional<Signature> signature_of(const Node& node, std::span<const Type> operands) {
  const Rule* rule = find_rule(node.op);
  if (rule == nullptr) return std::nullopt;
  try {
    Sketch sketch(node, operands);
    rule->sketch(sketch);
    Signature signature = std::move(sketch).finish();
    if (rule->view) {
      signature.flops = 0;
      signature.work = Work::kNone;
    }
    return signature;
  } catch (const Declined&) {
    return std::nullopt;
  }
}

std::optional<Signature> signature_in(const Graph& graph, const Node& node) {
  auto signature = signature_of(node, graph.types_of(node.inputs));
  const auto agrees = [&](const Signature::Result& result, ValueId output) {
    if (output == kNoValue) return !result.present;
    return result.present && signature->shape_of(result.dims) == graph.values[output].shape;
  };
  if (signature && !std::ranges::equal(signature->results, node.outputs, agrees)) return std::nullopt;
  return signature;
}

std::optional<Fusion> fusion_of(const Graph& graph, const Node& node) {
  const Rule* rule = find_rule(node.op);
  if (rule == nullptr || rule->formula == nullptr) return std::nullopt;
  const Type& result = graph.values[node.outputs.front()];
  const std::vector<Type> operands = graph.types_of(node.inputs);
  if ((result.dtype != DType::kFloat && result.dtype != DType::kDouble) || result.numel() == 0 ||
      std::ranges::any_of(operands, [&](const Type& type) { return type.dtype != result.dtype; })) {
    return std::nullopt;
  }
  try {
    Terms terms(node, operands);
    const Terms::Expr value = rule->formula(terms);
    return std::move(terms).finish(value);
  } catch (const Declined&) {
    return std::nullopt;
  }
}

}  // namespace tutti
