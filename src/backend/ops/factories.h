// Fills tensors from numbers alone.
#pragma once

#include <ATen/core/TensorBase.h>

#include <initializer_list>

#include "ir/graph.h"

namespace tutti {

struct NamedNumber {
  const char* name;
  Number value;
};

/// Overwrites `target` with the result of one of tutti's own ops that takes a `size`, a `dtype` and these numbers,
/// always in the same order. They are slots, so new values cause no planning. Nothing here checks them.
void generate(const at::TensorBase& target, const char* op, std::initializer_list<NamedNumber> numbers);

}  // namespace tutti
