#include "backend/trace/op_info.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "runtime/boxed.h"

namespace tutti {
namespace {

c10::TypeKind kind_of(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0)->kind() : type->kind();
}

/// Ops whose results' shapes depend on the values in their operands, in any of their overloads.
bool shape_depends_on_data(const std::string& name) {
  static const auto* const names = [] {
    auto* found = new std::unordered_set<std::string>{"aten::_padded_dense_to_jagged_forward"};
    for (const c10::OperatorName& each : c10::Dispatcher::singleton().getAllOpNames()) {
      const auto op = c10::Dispatcher::singleton().findSchema(each);
      if (op && (op->hasTag(at::Tag::dynamic_output_shape) || op->hasTag(at::Tag::data_dependent_output))) {
        found->insert(each.name);
      }
    }
    return found;
  }();
  return names->contains(name);
}

/// `add` for `add_`, and `__lshift__` for `__ilshift__`.
std::string functional_name(std::string name) {
  if (name.starts_with("aten::__i")) return name.erase(std::string_view("aten::__").size(), 1);
  if (!name.ends_with("__") && name.ends_with('_')) name.pop_back();
  return name;
}

/// The op with a rule whose results are what `schema` writes.
std::optional<c10::OperatorHandle> ruled_form_of(const c10::FunctionSchema& schema,
                                                 const std::vector<size_t>& written) {
  const auto& arguments = schema.arguments();
  const size_t outs = std::ranges::count_if(arguments, &c10::Argument::is_out);
  if (outs > 0 ? written.size() != outs : written != std::vector<size_t>{0}) return std::nullopt;
  const std::string base = functional_name(schema.name());
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  for (const auto& [name, rule] : rule_table().rules()) {
    if (rule.view || name.substr(0, name.find('.')) != base) continue;
    c10::OperatorHandle candidate = find_op(name);
    const c10::FunctionSchema& theirs = candidate.schema();
    if (theirs.returns().size() == written.size() &&
        std::ranges::equal(theirs.arguments(), std::span(arguments).first(arguments.size() - outs), same)) {
      return candidate;
    }
  }
  return std::nullopt;
}

}  // namespace

OpInfo::OpInfo(c10::OperatorHandle handle)
    : op(std::move(handle)),
      name(name_of(op.schema())),
      is_builtin(Op(name).is_builtin()),
      written(written_arguments(op.schema())) {
  const c10::FunctionSchema& schema = op.schema();
  ruled = find_rule(name) != nullptr ? op : ruled_form_of(schema, written);
  if (ruled) rule = find_rule(name_of(ruled->schema()));

  for (const c10::Argument& argument : schema.arguments()) {
    const c10::TypeKind kind = kind_of(argument.type());
    is_slot.push_back((kind == c10::TypeKind::NumberType || kind == c10::TypeKind::FloatType) &&
                      (rule == nullptr || std::ranges::count(rule->constants, argument.name()) == 0));
    if (!argument.is_out() && holds_tensors(argument.type())) is_factory = false;
  }
  const auto& returns = schema.returns();
  learnable = is_builtin && !shape_depends_on_data(schema.name()) && (!returns.empty() || !written.empty()) &&
              std::ranges::all_of(returns, [](const c10::Argument& result) { return holds_tensors(result.type()); });
  mixes_devices = !is_builtin || name.starts_with("aten::_ctc_loss");
  constexpr auto kMovers = std::to_array<std::string_view>(
      {"aten::cat", "aten::gather", "aten::index_add", "aten::index_copy", "aten::index_put", "aten::_index_put_impl",
       "aten::index_select", "aten::scatter", "aten::scatter_add", "aten::scatter_reduce"});
  refuses_overlap = op.hasTag(at::Tag::pointwise) || (ruled && ruled->hasTag(at::Tag::pointwise)) ||
                    std::ranges::count(kMovers, functional_name(schema.name())) > 0;
}

std::shared_ptr<const OpInfo> info_for(const c10::OperatorHandle& op) {
  struct Known {
    std::mutex mutex;
    std::unordered_map<const c10::FunctionSchema*, std::shared_ptr<const OpInfo>> infos;
  };
  static auto* const known = new Known;
  const std::scoped_lock lock(known->mutex);
  const auto found = known->infos.find(&op.schema());
  if (found != known->infos.end()) return found->second;
  auto info = std::make_shared<const OpInfo>(op);
  if (info->is_builtin) known->infos.emplace(&op.schema(), info);
  return info;
}

}  // namespace tutti
