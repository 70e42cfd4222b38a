// tutti's random generator: a seed, and a count of the ops that have drawn from it. What an op draws depends on those
// two alone, never on the plan or the pool.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

#include "tutti/export.h"

namespace tutti {

TUTTI_API const at::Generator& default_generator();
at::Generator new_generator();

/// The seed for one random op. Advances `generator`, or the default one.
uint64_t draw_seed(const std::optional<at::Generator>& generator);

}  // namespace tutti
