// The two ways to lower a collective.
#pragma once

#include <functional>

#include "plan/lower/builder.h"

namespace tutti {

/// A collective's operands or results, as one axis of the mesh sees them.
struct Line {
  Line(const PlanBuilder& builder, const spmd::Instruction& instruction);

  /// The device with the given shard of an operand, in the row or column that `receiver` is in.
  int source(const Shard& shard, int receiver) const { return shard.device + grid.shard(receiver, 1 - axis).device; }

  CollectiveKind kind;
  int axis;
  /// Of the first operand and of the first result.
  const PlacementView& from;
  const PlacementView& to;
  /// Of the first result.
  const Grid& grid;
};

/// Into transfers between pairs of devices, with the narrows, concats and additions around them. This suits any
/// collective that is no bucket, on any pool. The devices of a machine reduce their partial results before any leaves
/// it, and what several of them need enters it once. Throws `UnlikeDevices` if a receiver stands for other devices.
void expand_into_transfers(PlanBuilder& builder, const spmd::Instruction& instruction);

/// Whether `start_pulls` can lower it: it has one micro-batch, and no shard gets another range on the same dimension.
bool can_pull(const PlanBuilder& builder, const spmd::Instruction& instruction);

/// What is left to append of a collective that has been started. Either may be empty.
struct LaterSteps {
  /// Between machines, starts its second leg. `finish` does that if it has not been done.
  std::function<void()> relay{};
  /// Reduces and unpacks what has come, and gives the results their parts.
  std::function<void()> finish{};
};

/// Into one node on each receiver, which pulls from all its peers. Between machines there may be two: see `rails.h`.
LaterSteps start_pulls(PlanBuilder& builder, const spmd::Instruction& instruction);

}  // namespace tutti
