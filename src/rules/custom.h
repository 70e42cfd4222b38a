// The rules that users give to other libraries' ops, written as `m k+, k+ n -> m n`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "rules/table.h"

namespace tutti {

/// `arguments` names the op's tensor arguments, in order. Throws `Error`, saying what is wrong with the text. Any
/// thread may call either.
void add_custom_rule(const std::string& op, std::string_view text, const std::vector<std::string>& arguments,
                     size_t results);

/// Null if it has none. A rule stays valid after it has been replaced.
const Rule* find_custom_rule(const std::string& op);

}  // namespace tutti
