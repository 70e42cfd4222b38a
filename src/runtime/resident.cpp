#include "runtime/resident.h"

#include <utility>

#include "runtime/boxed.h"
#include "runtime/tensors.h"
#include "tutti/error.h"

namespace tutti {

void Failure::raise(const std::string& preface) const {
  if (out_of_memory) throw OutOfMemoryError(preface + cause);
  throw Error(preface + cause);
}

const Layout& Resident::layout_for(uint64_t pool) const {
  static const Layout* const on_first_device = new Layout;
  return pool == pool_ ? planned_ : *on_first_device;
}

void Resident::set(Layout layout, std::vector<at::Tensor> parts) {
  const std::scoped_lock lock(mutex_);
  layout_ = std::move(layout);
  parts_ = std::move(parts);
  ready_.store(true, std::memory_order_release);
}

void Resident::fail(std::shared_ptr<const Failure> failure) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
  ready_.store(true, std::memory_order_release);
}

std::shared_ptr<const Failure> Resident::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

at::Tensor Resident::assemble() const {
  if (layout_.kind == Layout::Kind::kPieces) return in_order(join(parts_, layout_.cut), type_.order);
  at::Tensor total = parts_.front();
  if (parts_.size() > 1) {
    const BoxedCall reduce({reducer_of(layout_.reduce), {{"self", Operand{0}}, {"other", Operand{1}}}});
    for (size_t i = 1; i < parts_.size(); ++i) total = reduce(std::array{total, parts_[i]}, {}).front();
  }
  return in_order(total, type_.order);
}

void Resident::spread(const at::Tensor& whole, const Layout& layout) {
  std::vector<at::Tensor> parts;
  for (const Share& share : layout.shares) {
    if (layout.kind == Layout::Kind::kPieces) {
      parts.push_back(take(whole, layout.cut, share.begin, share.end));
    } else if (parts.empty()) {
      parts.push_back(whole);
    } else {
      parts.push_back(layout.reduce == Reduce::kSum ? whole.new_zeros(whole.sizes()) : whole.clone());
    }
  }
  layout_ = layout;
  parts_ = std::move(parts);
}

std::vector<at::Tensor> Resident::parts(const Layout& layout, bool side_by_side) {
  const std::scoped_lock lock(mutex_);
  if (layout != layout_ || (side_by_side && layout.cut.outer == 1 && !join_in_place(parts_, layout.cut).defined())) {
    spread(assemble(), layout);
  }
  return parts_;
}

void Resident::release() {
  const std::scoped_lock lock(mutex_);
  parts_.clear();
}

at::Tensor Resident::whole() {
  const std::scoped_lock lock(mutex_);
  if (failure_) failure_->raise("this tensor was never computed, because ");
  at::Tensor result = assemble();
  // Someone who reads a tensor element by element pays for joining it only once.
  if (layout_.kind == Layout::Kind::kPieces && layout_.cut.outer == 1 &&
      layout_.cut.dim == (type_.order.empty() ? 0 : type_.order.front())) {
    spread(result, Layout(layout_));
  }
  return result;
}

}  // namespace tutti
