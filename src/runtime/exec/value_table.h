// The tensors of one run, each from the node that makes it to the last that reads it.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/exec/program.h"

namespace tutti {

/// Workers use it at once, each on values whose makers it has waited for. A value that was not computed is undefined.
class ValueTable {
 public:
  /// `program` may be null, and must outlive it.
  explicit ValueTable(const Program* program)
      : program_(program), slots_(program != nullptr ? program->uses.size() : 0), uses_left_(slots_.size()) {
    for (size_t value = 0; value < slots_.size(); ++value)
      uses_left_[value].store(program->uses[value], std::memory_order_relaxed);
  }

  /// One that nothing reads is dropped at once.
  void set(ValueId value, at::Tensor tensor) {
    if (value != kNoValue && program_->uses[value] > 0) slots_[value] = std::move(tensor);
  }

  /// Counts one use. The last frees the table's reference.
  at::Tensor use(ValueId value) {
    at::Tensor tensor = slots_[value];
    if (--uses_left_[value] == 0) slots_[value].reset();
    return tensor;
  }

  /// Counts no use.
  at::Tensor& operator[](ValueId value) { return slots_[value]; }

  /// Holds an input that no node releases. Another thread may move its buffer while a copy still reads it.
  void borrow(const at::Tensor& tensor) { borrowed_.push_back(tensor); }

  void clear() {
    borrowed_.clear();
    slots_.clear();
  }

 private:
  const Program* program_;
  std::vector<at::Tensor> slots_;
  std::vector<std::atomic<int>> uses_left_;
  std::vector<at::Tensor> borrowed_;
};

}  // namespace tutti
