// A step as data: pure nodes over typed values. The same form holds a recorded step and, after planning, the
// program of its shards.
#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/formula.h"
#include "ir/op.h"
#include "ir/type.h"

namespace tutti {

/// An index into `Graph::values`.
using ValueId = int32_t;
/// A result that an op leaves undefined.
constexpr ValueId kNoValue = -1;

/// A scalar that a launch supplies, so that plans don't depend on it.
using Number = std::variant<bool, int64_t, uint64_t, double, std::complex<double>>;

/// A tensor argument: an index into `Node::inputs`, or -1 for a `None` in a list.
struct Operand {
  int index = 0;
  bool operator==(const Operand&) const = default;
};
using Operands = std::vector<Operand>;

/// An argument that is one of the launch's numbers, and the form in which the op takes it.
struct Slot {
  enum class Form : uint8_t { kScalar, kWrappedNumber, kHostTensor, kGenerator };
  int index = 0;
  Form form = Form::kScalar;
  /// Of the zero-dimensional tensor, in the two forms that are one. Of a scalar, its kind.
  DType dtype = DType::kDouble;
  bool operator==(const Slot&) const = default;
};

/// The body of a fused node: a formula, and where each of its inputs comes from.
struct Fusion {
  using Source = std::variant<Operand, Slot, double>;
  Formula formula;
  std::vector<Source> sources;
  bool operator==(const Fusion&) const = default;
};

struct Chain;
struct LoopTable;
struct Pulls;
struct BucketLayout;

using ArgValue =
    std::variant<std::monostate, bool, int64_t, double, std::string, Ints, std::vector<double>, std::vector<bool>,
                 Operand, Operands, Slot, Fusion, std::shared_ptr<const Chain>, std::shared_ptr<const LoopTable>,
                 std::shared_ptr<const Pulls>, std::shared_ptr<const BucketLayout>>;

/// Named as in the op's schema. An argument that is left out takes its default.
struct Arg {
  std::string name;
  ArgValue value;
  bool operator==(const Arg&) const = default;
};

/// The device of what lies in the host's memory, on no device of the pool.
constexpr int kHost = -1;
/// The pin of what may go anywhere.
constexpr int kUnpinned = -1;

/// Where in the user's step a node comes from. Its rewrites and shards inherit it.
struct Origin {
  /// The recorded op's position in its launch.
  int op = -1;
  /// Autograd's sequence number, which a backward op shares with its forward op. -1 if there is none.
  int64_t layer = -1;
  bool backward = false;
  /// The device on which the user wants its result.
  int pin = kUnpinned;
};

/// What limits a node's speed.
enum class Work : uint8_t {
  /// It only views or moves.
  kNone,
  /// A pass over memory.
  kMemoryBound,
  /// A pass that reduces partial results.
  kReduction,
  /// It has no rule, so nothing is known.
  kFallback,
  kMatmul,
  kConvolution,
  kAttention,
};

/// Its arithmetic, not its memory traffic, is what takes the time.
constexpr bool is_compute_bound(Work work) { return work >= Work::kMatmul; }

/// The name of an argument that only a node which several devices share has: an index into `Plan::variations`.
constexpr std::string_view kVaries = "varies";

struct Node {
  Op op;
  std::vector<Arg> args{};
  std::vector<ValueId> inputs{};
  /// For an op whose schema writes to arguments: their new values first, and then its fresh results.
  std::vector<ValueId> outputs{};
  Origin origin{};
  /// These are set by planning.
  int device = 0;
  Work work = Work::kNone;
  double flops = 0;

  /// Null if the argument is left out or `None`.
  const ArgValue* find(std::string_view name) const;
  void set(std::string_view name, ArgValue value);
};

/// The body of a node that runs the same elementwise ops on each of several sets of tensors, its members.
/// The node's inputs and outputs are those of the first member, then those of the second, and so on.
struct Chain {
  struct Link {
    /// Its values count a member's inputs and then the links' results. Its slots count a member's `slots`.
    Node node;
    /// Nothing needs its argument `self` afterwards.
    bool may_overwrite = false;
  };

  int inputs = 0;
  std::vector<Link> links;
  /// The values that are stored.
  std::vector<int> outputs;
  /// For each of those, the input whose memory it can be computed in, or -1.
  std::vector<int> overwritten;
  /// For each member, the launch's numbers that it takes.
  std::vector<std::vector<int>> slots;
};

/// Every value is an input or the output of one node, and nodes come after those whose outputs they read.
struct Graph {
  std::vector<Type> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;

  ValueId add_value(Type type);
  std::vector<Type> types_of(const std::vector<ValueId>& ids) const;
};

/// For each value, the index of the node that makes it; -1 for the others.
std::vector<int> producers(const Graph& graph);

/// For each value, the nodes that read it, in order, once for each use.
std::vector<std::vector<int>> consumers(const Graph& graph);

/// Removes the nodes that no output depends on.
void drop_dead_nodes(Graph& graph);

/// Throws `std::logic_error`, naming the node, unless the graph is well formed.
void verify(const Graph& graph);

/// The node's op as a user would know it: for a chain or a generated kernel, one of its ops.
const std::string& op_of(const Node& node);

/// One line for each node.
std::string to_text(const Graph& graph);
std::string to_text(const Graph& graph, const Node& node);

}  // namespace tutti
