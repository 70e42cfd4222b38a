// A typed expression over an index space, with its loads, reductions and stores. A rule writes one op as a loop, the
// planner fuses loops, and an accelerator runs each as one generated kernel.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tutti {

/// Which element of a tensor belongs to an index of the loop: `offset` plus each index times its stride. Until a loop
/// is bound to real tensors, elements are counted as if the tensor were contiguous.
struct Access {
  int64_t offset = 0;
  Ints strides{};
  bool operator==(const Access&) const = default;
};

/// Arithmetic is in float, double, int64 or bool, on operands of that one dtype. Other dtypes are only loaded, cast and
/// stored, so an intermediate is rounded exactly where its op's result would be.
struct TypedTerm {
  Opcode opcode = Opcode::kLiteral;
  DType dtype = DType::kFloat;
  /// Earlier terms.
  std::array<int, 3> operands{};
  /// The tensor of a `kLoad`, or the slot of a `kNumber`. Of a `kIndex`, 0, or one more than its node's `kVaries`.
  int index = 0;
  /// Of a `kArgument` or a `kLiteral`.
  double value = 0;
  /// Of a `kLoad` or a `kIndex`. That of a reduction has a stride other than 0 in the dimensions that it reduces.
  Access access{};

  std::span<const int> reads() const { return std::span(operands).first(arity(opcode)); }
  bool is_reduction() const { return opcode == Opcode::kSum || opcode == Opcode::kLargest; }
  bool has_position() const { return opcode == Opcode::kLoad || opcode == Opcode::kIndex; }
  bool operator==(const TypedTerm&) const = default;
};

struct Store {
  int term = 0;
  /// The tensor.
  int index = 0;
  Access access{};
};

/// A set of a loop's dimensions.
using DimMask = uint64_t;

struct Loop {
  Ints sizes;
  std::vector<TypedTerm> terms{};
  std::vector<Store> stores{};
  /// In a plan, the first `outer` dimensions count rows and the others columns, and each reduction is over all of one
  /// kind.
  int outer = 0;

  /// Appends the term, unless it has an equal or simplifies to an earlier one. Returns its number.
  int add(TypedTerm term);

  DimMask all_dims() const { return (DimMask{1} << sizes.size()) - 1; }
  DimMask outer_dims() const { return (DimMask{1} << outer) - 1; }
  int64_t rows() const { return product(std::span(sizes).first(outer)); }
  int64_t columns() const { return product(std::span(sizes).subspan(outer)); }

  /// Whether a reduction gives a result for each column, rather than for each row.
  bool reduces_columns(const TypedTerm& term) const { return term.is_reduction() && term.access.strides.back() == 0; }

  bool has_row_reductions() const;
  bool has_column_reductions() const;

  /// Calls `action` with every access, those of reductions too.
  template <typename Action>
  void for_each_access(Action action) {
    for (TypedTerm& term : terms) {
      if (term.has_position() || term.is_reduction()) action(term.access);
    }
    for (Store& store : stores) action(store.access);
  }
};

/// The body of a generated node: loops that differ only in their sizes, tensors and numbers, and share its launches.
/// Their loads count the node's inputs, and their stores its outputs.
struct LoopTable {
  std::vector<Loop> loops;
};

inline const std::vector<Loop>& loops_in(const Node& node) {
  return std::get<std::shared_ptr<const LoopTable>>(*node.find("body"))->loops;
}

/// The longest row that a block keeps in its registers, as it must to reduce columns beside rows.
constexpr int64_t kLongestResidentRow = 8192;
/// The most blocks among which such a loop's rows are divided. Each leaves one partial result for each column.
constexpr int64_t kMostRowChunks = 512;
constexpr int64_t kFewestRowsInChunk = 4;

/// Whether loops can load and store it.
bool is_loop_dtype(DType dtype);

/// The dtype in which arithmetic on it is done.
DType arithmetic_dtype(DType dtype);

/// The dimensions in which its stride is not 0.
DimMask dims_of(const Access& access);

/// The access to a tensor of this shape, counted in its real `strides`. Each dimension of the loop must walk along only
/// one of the tensor's.
Access in_strides(const Access& access, std::span<const int64_t> shape, std::span<const int64_t> strides);

/// For each term, the dimensions along which it may change.
std::vector<DimMask> variation_of(const Loop& loop);

/// Whether the result of a reduction over `dims` is needed by another reduction, or at each index of those.
bool is_needed_within(const Loop& loop, DimMask dims);

/// Only the terms that the stores need, in an order that depends on the expression alone. If `replaced` is not empty,
/// it has for each term the one that takes its place, or -1.
Loop rebuilt(const Loop& loop, std::span<const int> replaced = {});

/// Keeps the dimensions in `order`. Those that are left out must not matter.
void reorder_dims(Loop& loop, std::span<const int> order);

/// Equal for loops that may share a table.
Ints structure_of(const Loop& loop);

/// `row [8, 16], 12 terms`
std::string to_text(const Loop& loop);

/// `pointwise`, `row`, `column` or `row_column`, by its reductions.
const char* shape_name(const Loop& loop);

}  // namespace tutti
