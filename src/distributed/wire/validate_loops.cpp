// A generated kernel reads and writes bare memory, and its text is written from these numbers.
#include <algorithm>
#include <cmath>

#include "distributed/wire/validate.h"
#include "ir/loop.h"

namespace tutti::wire {
namespace {

constexpr size_t kMostLoopDimensions = 32;
constexpr size_t kMostLoopTerms = 256;

void require_of_loop(bool holds, const char* fault) {
  if (!holds) refuse(std::string("a generated kernel ") + fault);
}

/// `end` is the first element that it may not reach.
void check_access(const Loop& loop, const Access& access, int64_t end) {
  require_of_loop(access.strides.size() == loop.sizes.size() && access.offset >= 0 && access.offset < end,
                  "starts outside its tensor");
  int64_t room = end - 1 - access.offset;
  for (size_t dim = 0; dim < loop.sizes.size(); ++dim) {
    const int64_t steps = loop.sizes[dim] - 1;
    require_of_loop(access.strides[dim] >= 0 && access.strides[dim] <= room / steps, "reaches outside its tensor");
    room -= access.strides[dim] * steps;
  }
}

void check_tensor(const Loop& loop, const Access& access, DType dtype, int index, const std::vector<Type>& types) {
  require_of_loop(is_index(index, types.size()) && types[index].dtype == dtype, "names no tensor of its dtype");
  check_access(loop, access, types[index].numel());
}

void check_term(const Loop& loop, const TypedTerm& term, size_t known, const std::vector<Type>& operands) {
  require_of_loop(term.opcode <= Opcode::kLiteral && is_loop_dtype(term.dtype) && !std::isnan(term.value),
                  "has an unknown term");
  for (const int operand : term.reads()) require_of_loop(is_index(operand, known), "has a term that reads a later one");
  if (term.opcode == Opcode::kLoad) return check_tensor(loop, term.access, term.dtype, term.index, operands);
  require_of_loop(term.opcode == Opcode::kCast || term.dtype == arithmetic_dtype(term.dtype),
                  "computes in too few bits");
  if (term.opcode == Opcode::kIndex) check_access(loop, term.access, INT64_MAX);
  if (!term.is_reduction()) return;
  const DimMask dims = term.access.strides.size() == loop.sizes.size() ? dims_of(term.access) : 0;
  require_of_loop(dims != 0 && (dims == loop.outer_dims() || dims == (loop.all_dims() & ~loop.outer_dims())),
                  "reduces neither rows nor columns");
}

}  // namespace

void validate_loops(const Graph& program, const Node& node, const LoopTable& table) {
  require_of_loop(std::ranges::count(node.outputs, kNoValue) == 0, "has an undefined result");
  const std::vector<Type> operands = program.types_of(node.inputs);
  const std::vector<Type> results = program.types_of(node.outputs);
  for (const Loop& loop : table.loops) {
    validate(Type{.shape = loop.sizes});
    require_of_loop(loop.sizes.size() <= kMostLoopDimensions && loop.terms.size() <= kMostLoopTerms &&
                        !loop.stores.empty() && loop.stores.size() <= kMostLoopTerms &&
                        is_index(loop.outer, std::max<size_t>(loop.sizes.size(), 1)) &&
                        std::ranges::all_of(loop.sizes, [](int64_t size) { return size > 1; }),
                    "has the wrong size");
    for (size_t id = 0; id < loop.terms.size(); ++id) check_term(loop, loop.terms[id], id, operands);
    for (const Store& store : loop.stores) {
      require_of_loop(is_index(store.term, loop.terms.size()), "stores no term");
      check_tensor(loop, store.access, loop.terms[store.term].dtype, store.index, results);
    }
    require_of_loop(structure_of(loop) == structure_of(table.loops.front()), "has unlike loops");
    require_of_loop(
        !loop.has_column_reductions() || (!is_needed_within(loop, loop.outer_dims()) &&
                                          (!loop.has_row_reductions() || loop.columns() <= kLongestResidentRow)),
        "has no known shape");
  }
}

}  // namespace tutti::wire
