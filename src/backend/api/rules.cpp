// The public function that gives another library's op a rule.
#include "backend/trace/arguments.h"
#include "rules/custom.h"
#include "runtime/boxed.h"
#include "tutti/tutti.h"

namespace tutti {

void register_rule(const std::string& op, const std::string& rule) {
  const auto refuse = [&](const std::string& why) { return Error("register_rule() cannot split " + op + ": " + why); };
  const size_t dot = std::min(op.find('.'), op.size());
  const std::string overload = op.substr(std::min(dot + 1, op.size()));
  const auto found =
      c10::Dispatcher::singleton().findSchema({op.substr(0, dot), overload == "default" ? "" : overload});
  if (!found) throw refuse("there is no such op. Define it first, and name it as in \"mylib::rms_norm\".");
  const c10::FunctionSchema& schema = found->schema();
  if (Op(schema.name()).is_builtin()) throw refuse("the rules of PyTorch's own ops cannot be changed.");

  const auto is_list = [](const c10::Argument& each) { return each.type()->kind() == c10::TypeKind::ListType; };
  std::vector<std::string> tensors;
  for (const c10::Argument& argument : schema.arguments()) {
    if (is_generator(argument)) throw refuse("it draws random numbers, and each shard would draw the same ones.");
    if (!holds_tensors(argument.type())) continue;
    if (is_list(argument)) throw refuse("its argument '" + argument.name() + "' is a list of tensors.");
    tensors.push_back(argument.name());
  }
  size_t results = written_arguments(schema).size();
  for (const c10::Argument& result : schema.returns()) {
    if (result.type()->kind() != c10::TypeKind::TensorType) throw refuse("it returns something other than tensors.");
    results += result.alias_info() == nullptr ? 1 : 0;
  }
  add_custom_rule(name_of(schema), rule, tensors, results);
}

}  // namespace tutti
