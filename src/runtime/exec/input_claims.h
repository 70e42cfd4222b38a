// What a run may do with each of its launch's inputs, and what it has done.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/exec/program.h"

namespace tutti {

class InputClaims {
 public:
  /// The programs are as in `RunState`. They may be null, and must outlive it.
  InputClaims(const Program* whole, const Program* program, const Launch& launch);

  /// Decides `given` and `spared`, before any worker begins. With `keeps_all`, none is given.
  void choose(const Launch& launch, const Cluster& cluster, bool keeps_all);

  /// The launch's input whose memory an output may take, or -1. One that is spared is `kSpared`.
  int input_under(const Step::Reuse& reuse) const;
  static constexpr int kSpared = -2;

  /// Whether the node is a commit, or at once overwrites an input.
  bool overwrites_for_good(int node) const;
  void note_overwritten(int node);

  bool is_intact(size_t input) const { return !given[input] && !clobbered[input]; }

  /// For each input, whether its buffer gives up its tensors, so that they are freed at their last use.
  std::vector<bool> given;
  /// For each input, whether it stays whole although the plan allows overwriting it.
  std::vector<bool> spared;
  /// For each input, whether some of it has been overwritten.
  std::vector<std::atomic<bool>> clobbered;

 private:
  void choose_given(const Launch& launch, const Cluster& cluster);
  void choose_spared(const Launch& launch, const Cluster& cluster);

  const Program* whole_;
  const Program* program_;
};

}  // namespace tutti
