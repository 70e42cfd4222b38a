// Sample calls of ops, written as text, for the tests that check every rule.
#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tutti {

/// A node as the recorder would write it, and what a launch would give it.
struct SampleCall {
  std::string text;
  Node node;
  std::vector<at::Tensor> inputs;
  std::vector<Number> numbers;

  std::vector<Type> types() const;
};

/// Reads arguments that are separated by spaces, in the order of the op's schema or as `name=value`:
///
///   f(4,6)     normal doubles            2  0.5  inf  True  None  'text'
///   c(4,6,3,3) the same, channels last   [1,2]  [True,False]
///   u(4,6)     doubles in (0, 1)         {f(2);None}  a list of tensors
///   a(4,6)     rows that ascend          ~0.5         a number in the place of a tensor
///   s(4,6)     NaN, infinities, zeros    $3           a launch's number, for an op without a schema
///   i5(4,6)    integers below 5
///   k5(4,6)    the integer 5 everywhere
///   p(4,6)     rows that are permutations
///   b(4,6)     booleans
SampleCall parse_call(const std::string& op, const std::string& arguments);

/// Whether the planner, not the dispatcher, has the op's kernel.
bool is_planners(const std::string& op);

/// The results of the dispatcher's kernel; none if it refuses the call.
std::optional<std::vector<at::Tensor>> call_stock(const SampleCall& call);

/// The op's entries in the table of samples. For an op with none, calls made up from its schema on the assumption that
/// it is elementwise, with tensors of this `kind`. Empty if that is wrong too.
std::vector<SampleCall> samples_of(const std::string& op, char kind = 'f');

/// Ops, separated by spaces, and the arguments of some calls that are valid for each of them.
struct SampleRow {
  std::string ops;
  std::vector<std::string> calls;
};
const std::vector<SampleRow>& sample_table();

}  // namespace tutti
