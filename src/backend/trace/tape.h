// The ops that have been recorded and not yet launched.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>
#include <vector>

#include "backend/trace/call.h"
#include "backend/trace/value.h"

namespace tutti {

struct PendingOp {
  std::shared_ptr<const Call> call;
  c10::SmallVector<ValueRef, 4> inputs{};
  /// Null for a result that is undefined.
  c10::SmallVector<ValueRef, 2> outputs{};
  c10::SmallVector<Number, 2> numbers{};
  /// It checks its operands' values, as a lookup does its indices, so it runs even if nobody wants its results.
  bool fallible = false;
  /// Holds a result of such an op, once nobody else does.
  ValueRef kept{};
  /// Where the user called such an op, or one that has no rule.
  std::shared_ptr<const std::string> line{};
  std::shared_ptr<Section> section{};
  bool in_backward = false;
  /// Autograd tracks it, so `sequence` is its own and not that of the last op that was tracked.
  bool is_tracked = false;
  int64_t sequence = -1;
  /// It belongs to a backward pass or an update, or came before one.
  bool before_boundary = false;
};

/// Which ops a launch leaves on the tape, with all that depend on them: the updates that other threads are still
/// recording, which must launch as a whole.
struct Leave {
  /// The launching thread, or null to leave nothing.
  const Author* taker = nullptr;
  /// Without it only optimizers' own steps are left, since a hand-written update never says when it is over.
  bool hand_written = false;

  bool covers(const PendingOp& op) const;
};

class Tape {
 public:
  void append(PendingOp op) { ops_.push_back(std::move(op)); }
  size_t size() const { return ops_.size(); }

  /// The ops from `first` on are one call of the user's, on a tensor that requires a gradient.
  void mark_tracked(size_t first);

  /// Marks the end of a backward pass or an update: a good place to end a launch.
  void mark_boundary();
  bool has_boundary() const { return !ops_.empty() && ops_.front().before_boundary; }

  /// Removes the ops whose results nobody holds, but for the fallible ones.
  void drop_dead_ops();

  /// The bytes of the launched values that only pending ops hold.
  int64_t held_bytes();

  /// Each of these removes ops from the tape and returns those whose results are still held, in order.
  std::vector<PendingOp> take_all(const Leave& leave);
  std::vector<PendingOp> take_to_boundary(const Leave& leave);
  std::vector<PendingOp> take_for(std::span<const ValueRef> values);

  /// Whether these values need an op that is to be left.
  bool needs_any(std::span<const ValueRef> values, const Leave& leave);

  /// A forward pass is *finished* once a backward pass has been recorded after it.
  bool needs_finished_forward(std::span<const ValueRef> values);
  bool has_unfinished_forward() const;

  /// What the ops that these values need would leave behind them and would read, in bytes.
  struct Footprint {
    int64_t activations = 0;
    int64_t parameters = 0;
    int64_t largest_parameter = 0;
  };
  Footprint footprint_for(std::span<const ValueRef> values);

  /// Copies of those ops, which stay on the tape. Each of the values that is pending gets its copy as its `preview`.
  std::vector<PendingOp> copy_for(std::span<const ValueRef> values, const std::shared_ptr<Section>& section);

 private:
  std::vector<const PendingOp*> needed_for(std::span<const ValueRef> values);

  std::vector<PendingOp> take_unless_left(const Leave& leave, bool only_to_boundary);

  template <typename Predicate>
  std::vector<PendingOp> take_if(Predicate predicate);

  std::vector<PendingOp> ops_;
};

}  // namespace tutti
