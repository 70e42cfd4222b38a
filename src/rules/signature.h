// What a rule says about one call of an op: einsum-like factors for its operands and results, and its cost.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/layout.h"

namespace tutti {

/// Whether the op may run on a range of a factor. Later entries are stricter.
enum class Split : uint8_t {
  /// Results that have the factor come in pieces; the others are partial.
  kAny,
  /// A range is a valid call, but the pieces don't make the whole. The op's rewrite gives nodes whose pieces do.
  kRewritten,
  kNever,
};

struct Factor {
  int64_t size = 1;
  Split split = Split::kAny;
};

/// A dimension, as the indices of the factors whose product it is, outermost first. A dimension of size 1 may have
/// none.
using Dim = std::vector<int>;
using Dims = std::vector<Dim>;

/// Part of one factor of a signature: that factor's size is `outer * size * inner`.
struct Axis {
  int factor = 0;
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;
  bool operator==(const Axis&) const = default;
};

struct Signature {
  struct Result {
    /// False for a result that the op leaves undefined.
    bool present = true;
    Dims dims{};
    Reduce reduce = Reduce::kSum;
  };

  /// An `int` or `int[]` argument that states sizes, and so changes with the piece.
  struct SizeArg {
    std::string name;
    Dims dims;
  };

  std::vector<Factor> factors;
  /// One for each of the node's inputs.
  std::vector<Dims> operands;
  std::vector<Result> results;
  std::vector<SizeArg> size_args;
  /// An input, such as a bias, that only one of several partial sums may include. The others get zeros.
  std::optional<int> addend;
  double flops = 0;
  Work work = Work::kPass;
  /// Partial sums of all its operands give partial sums of its result.
  bool linear = false;

  int64_t size_of(const Dim& dim) const;
  Shape shape_of(const Dims& dims) const;

  /// The splittable axis that a cut of a value with these dimensions is, if there is one.
  std::optional<Axis> axis_of(const Dims& dims, const Cut& cut) const;

  /// The cut that `axis` makes in a value with these dimensions; none if it lacks the factor.
  std::optional<Cut> cut_of(const Dims& dims, const Axis& axis) const;

  /// Sets the size arguments of `node` to the sizes that the factors have now.
  void write_sizes(Node& node) const;
};

}  // namespace tutti
