// A value that lives on the pool between runs, or that a queued run will put there.
#pragma once

#include <ATen/core/TensorBody.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "graph/layout.h"

namespace tutti {

/// Why a run could not compute something.
struct Failure {
  std::string cause;
  bool out_of_memory = false;
  /// It only passes on what went wrong in an earlier run.
  bool is_old = false;

  [[noreturn]] void raise(const std::string& preface = "") const;
};

/// Any thread may call anything. All but `ready` and the setters need it to be ready.
class Resident {
 public:
  /// `pool` identifies the pool whose devices `planned` names.
  Resident(Type type, Layout planned, uint64_t pool)
      : type_(std::move(type)), planned_(std::move(planned)), pool_(pool) {}

  const Type& type() const { return type_; }

  /// Where plans for `pool` should expect it. A failure or a new pool may have left it elsewhere, which `parts` mends.
  const Layout& layout_for(uint64_t pool) const;

  bool ready() const { return ready_.load(std::memory_order_acquire); }

  /// Each of these makes it ready.
  void set(Layout layout, std::vector<at::Tensor> parts);
  void fail(std::shared_ptr<const Failure> failure);

  /// Null unless it was never computed.
  std::shared_ptr<const Failure> failure() const;

  /// Its tensors in `layout`, which is whole or planned, moved there if need be. With `side_by_side`, pieces are also
  /// made to lie in one buffer, so that joining them costs nothing.
  std::vector<at::Tensor> parts(const Layout& layout, bool side_by_side);

  /// Lets go of its tensors, when it has been read for the last time.
  void release();

  /// The whole value, dense and in its type's order. It may share the resident's memory. Throws if it has failed.
  at::Tensor whole();

 private:
  at::Tensor assemble() const;
  void spread(const at::Tensor& whole, const Layout& layout);

  const Type type_;
  const Layout planned_;
  const uint64_t pool_;
  std::atomic<bool> ready_ = false;

  mutable std::mutex mutex_;
  Layout layout_;
  std::vector<at::Tensor> parts_;
  std::shared_ptr<const Failure> failure_;
};

}  // namespace tutti
