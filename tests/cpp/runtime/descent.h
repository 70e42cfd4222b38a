// A training step that drives a pool directly, with no recorder.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "runtime/pool.h"

namespace tutti {

/// A pool of `count` devices of one kind.
Config config_of(DeviceKind kind, int count, Strategy strategy);

/// A linear layer with momentum, on a batch that is looked up in a table: x = table[ids], velocity = 0.9 velocity +
/// x^T (x w), then w -= 0.01 velocity.
class Descent {
 public:
  /// `seed` decides the table and the first weights.
  explicit Descent(int seed);

  /// For where its weights are now. The pool's machine and the strategy are left to fill in.
  std::shared_ptr<PlanRequest> request(const Pool& pool) const;
  Key key(const Pool& pool) const;

  /// Queues one step. With `bad_index`, that fails.
  void submit(Pool& pool, const std::shared_ptr<const Program>& program, bool bad_index = false);

  DistributedBuffer& weights() const { return *weights_; }

  /// What has gone wrong in its steps since the last call, or null.
  FailureRef hear() const { return author_->hear(); }

  /// The weights after so many steps, by plain ATen calls.
  at::Tensor expected(int steps) const;

 private:
  std::shared_ptr<Author> author_ = std::make_shared<Author>();
  at::Tensor table_;
  at::Tensor first_weights_;
  std::shared_ptr<DistributedBuffer> weights_;
  std::shared_ptr<DistributedBuffer> velocity_;
  std::shared_ptr<MemoryTracker::Entry> entry_;
};

}  // namespace tutti
