// Gives a value of the graph in the sharding that an op needs, by appending views and collectives to an SPMD program.
// This is DTensor's `redistribute`: it changes one axis of the mesh at a time.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "ir/spmd.h"
#include "plan/propagate/shardings.h"

namespace tutti {

/// A parameter called `value` is the graph's. All other ids, and those that are returned, are the program's.
class Resharder {
 public:
  Resharder(const Shardings& shardings, spmd::Program& program);

  ValueId new_value(ValueId value, const ShardingView& sharding);

  /// One micro-batch of a sharding. One that is not sharded along the outer axis is the same for all.
  ShardingView micro_batch(ShardingView sharding, size_t index) const;

  /// The value as it is placed. Those of inputs and of a node's results are for the caller to set.
  std::vector<ValueId>& micro_batches_of(ValueId value);
  /// The same, but a view is made if it has not been.
  ValueId as_placed(ValueId value, size_t micro_batch);

  /// Says which op the following calls are for. If the memory policy reshards, what was gathered for another op of the
  /// user's or for another micro-batch is gathered again, so that it need not be kept.
  void begin(const Origin& origin, int micro_batch);

  /// No value is sent twice to where it has been, but for that. `want` is one micro-batch.
  ValueId get(ValueId value, const ShardingView& want);

  /// Of the micro-batches of one value. The dtype stays.
  ValueId reshard(std::vector<ValueId> sources, const ShardingView& want);

  /// In the dtype that the graph's value has, unless it is still a partial sum.
  ValueId rounded(ValueId value, ValueId wide);

  /// `total` may be `kNoValue`.
  ValueId accumulate(ValueId total, ValueId part, Reduce reduce);

 private:
  /// The user's op and pass, and the micro-batch, that a copy is for.
  using Lifetime = std::pair<int64_t, int>;

  struct Known {
    std::vector<ValueId> placed;
    std::map<Lifetime, std::vector<ValueId>> copies;
  };

  ShardingView simplified(ShardingView sharding) const;
  bool serves(const PlacementView& have, const PlacementView& want) const;
  bool serves(const ShardingView& have, const ShardingView& want) const;
  bool is_valid(const ShardingView& sharding) const;
  bool is_input(ValueId value) const { return analysis_.producer[analysis_.base[value]] < 0; }
  bool is_short_lived(ValueId value, const ShardingView& want) const;
  std::vector<size_t> micro_batches_for(ValueId value, const PlacementView& want) const;

  ValueId make(ValueId value, const ShardingView& want);
  std::optional<ValueId> view_of_resharded(ValueId value, const ShardingView& want);
  ValueId emit_view(ValueId value, ValueId operand, const ShardingView& sharding);
  std::vector<ValueId> along(int axis, std::vector<ValueId> sources, const PlacementView& to,
                             const PlacementView& other);
  ValueId step(int axis, std::vector<ValueId> sources, const ShardingView& to);
  ValueId emit(decltype(spmd::Instruction::what) what, std::vector<ValueId> operands, const ShardingView& sharding);

  const Shardings& shardings_;
  const Analysis& analysis_;
  const Graph& graph_;
  const Cluster& cluster_;
  ShardTable& table_;
  spmd::Program& program_;
  std::vector<Known> known_;
  /// For each of the program's values, the graph's.
  std::vector<ValueId> source_;
  /// For each stage, by its first device, the bytes of gathered weights that it keeps although the policy reshards.
  std::vector<int64_t> kept_bytes_;
  Origin origin_;
  int micro_batch_ = 0;
};

}  // namespace tutti
