// The SPMD program: one list of instructions on sharded values, whatever the number of devices.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/collective.h"
#include "ir/sharding_view.h"

namespace tutti::spmd {

/// A value of the step, or one micro-batch of it, in one sharding. Each of its devices has one tensor.
struct Value {
  /// With the whole value's shape, and the dtype of the tensors, which for partial sums may be wider than the value's.
  Type type;
  ShardingView sharding;
  /// It is an input of the step, or a view of one.
  bool is_input = false;
};

/// Each device runs a node of the step's graph on its own tensors.
struct Compute {
  int node = 0;
  /// None along an axis whose devices all do the same.
  ByAxis<std::optional<Split>> splits{};
  ByAxis<const Shards*> shards{};
  /// The operand, such as a bias, that only one of the partial sums may include, or -1. The others get zeros.
  int addend = -1;
  /// The axes along which it makes those partial sums.
  ByAxis<bool> sums_along{};
};

/// To the result's dtype.
struct Convert {};

/// Each device reduces two partial results of its own.
struct Accumulate {
  Reduce reduce = Reduce::kSum;
};

/// Each device keeps its shard of a value that it has whole along this axis.
struct Narrow {
  int axis = kOuter;
};

/// Each device gets its tensor from the host.
struct Upload {};

/// Starts a collective. With several results it is a bucket, and has an operand for each. With one result, several
/// operands are the micro-batches of one value.
struct Collective {
  CollectiveKind kind = CollectiveKind::kAllGather;
  int axis = kOuter;
  /// As in `Pulls`.
  bool in_background = false;
};

/// Finishes the collective whose results are its operands. Otherwise their first reader does.
struct Wait {};

struct Instruction {
  std::variant<Compute, Convert, Accumulate, Narrow, Upload, Collective, Wait> what;
  /// Indices into `Program::values`. An operand may be on more devices than the instruction.
  std::vector<ValueId> operands{};
  std::vector<ValueId> results{};
  Origin origin{};
  int micro_batch = 0;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&what);
  }
};

/// The graph whose nodes it runs and the table of its shards must outlive it.
struct Program {
  const Graph* graph = nullptr;
  std::vector<Value> values{};
  /// In an order in which they can run. Micro-batches are unrolled, in the order of their schedule.
  std::vector<Instruction> instructions{};
  /// For each input and output of the graph, its micro-batches. Most have one.
  std::vector<std::vector<ValueId>> inputs{};
  std::vector<std::vector<ValueId>> outputs{};
  std::vector<Sharding> input_shardings{};
  std::vector<Sharding> output_shardings{};

  /// Of the tensor on the value's first device.
  int64_t local_bytes(ValueId value) const;
};

/// One line for each input and each instruction.
std::string to_text(const Program& program);

/// Throws `std::logic_error` unless every value is made once, before it is read, and every collective is of the kind
/// that its shardings ask for.
void verify(const Program& program);

/// What takes a value from one placement to the other. If both are sharded, they are so along one factor or along
/// different dimensions.
CollectiveKind collective_between(const PlacementView& from, const PlacementView& to);

}  // namespace tutti::spmd
