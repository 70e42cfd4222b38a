// The rule for what an error leaves behind. It knows nothing of devices: only a launch's recorded ops, which of them
// have failed, and which values are at hand.
//
// An op is *dropped* if it has failed, reads what a dropped op made, computes a dropped op's gradient, or is in a step
// with a dropped op. All other ops hold. Each storage ends with its last version that holds.
#pragma once

#include <functional>
#include <vector>

#include "ir/lineage.h"

namespace tutti {

/// The caller's number for an error.
using CauseId = int;
constexpr CauseId kNoCause = -1;

struct Ruling {
  struct Output {
    /// The value that it ends with, or `kNoValue` if it has none.
    ValueId version = kNoValue;
    /// Why that is not the output itself.
    CauseId cause = kNoCause;
    /// A version holds, but is not at hand and cannot be computed again.
    bool is_lost = false;
  };

  std::vector<Output> outputs;
  /// For each op, why it is dropped or its result is lost.
  std::vector<CauseId> ops;
  /// The outputs' versions that are not at hand, and the ops that compute them from what is, in order.
  std::vector<ValueId> missing{};
  std::vector<int> to_run{};
};

/// The graph and its lineage must outlive it. At first nothing is at hand.
class Transaction {
 public:
  Transaction(const Graph& graph, const Lineage& lineage);

  void set_at_hand(ValueId value, bool is_at_hand) { at_hand_[value] = is_at_hand; }

  /// An op keeps the first cause that it is given.
  void fail_op(int op, CauseId cause);
  /// No op may read it, though a storage may still fall back to it.
  void fail_input(ValueId input, CauseId cause);
  void drop_step(int section, CauseId cause);
  void drop_steps(CauseId cause);
  /// The latest cause is the one for which values are lost. This gives one that drops nothing else.
  void blame_for_losses(CauseId cause) { latest_ = cause; }
  /// For when nothing more can run: fails each op that no value at hand shows to have been done.
  void fail_unfinished(CauseId cause);

  /// For when the ruling's ops have no room. Finds the first result that doesn't fit beside the earlier ones, and
  /// fails the largest op that it adds. With `and_later`, every later op fails too.
  void narrow(CauseId cause, const std::function<bool(const Ruling&)>& fits, bool and_later = false);

  Ruling ruling() const;

 private:
  std::vector<CauseId> causes_of_ops(std::vector<CauseId>& steps) const;
  Ruling judge(std::vector<CauseId> causes) const;
  void find_ops_to_run(Ruling& ruling) const;
  std::vector<int> ends_of_results() const;
  void fail_from(int first, CauseId cause);

  const Graph& graph_;
  const Lineage& lineage_;
  std::vector<int> producer_;
  std::vector<int> step_of_;
  std::vector<bool> at_hand_;
  /// By op, by value and by section.
  std::vector<CauseId> failed_ops_;
  std::vector<CauseId> failed_inputs_;
  std::vector<CauseId> dropped_steps_;
  CauseId latest_ = kNoCause;
  bool can_run_ = true;
};

}  // namespace tutti
