#include "runtime/exec/memory_tracker.h"

namespace tutti {

MemoryTracker::Entry::~Entry() {
  // Outlives the lock, since dropping a buffer frees memory under other locks.
  std::list<Item> removed;
  const std::scoped_lock lock(memory_tracker_->mutex_);
  item_->sharding.count_bytes(item_->buffer->type(), -1, memory_tracker_->bytes_);
  removed.splice(removed.end(), memory_tracker_->items_, item_);
}

std::shared_ptr<MemoryTracker::Entry> MemoryTracker::enter(std::shared_ptr<DistributedBuffer> buffer,
                                                           const Sharding& sharding) {
  const std::scoped_lock lock(mutex_);
  sharding.count_bytes(buffer->type(), 1, bytes_);
  return std::make_shared<Entry>(shared_from_this(), items_.insert(items_.end(), {std::move(buffer), sharding}));
}

std::vector<int64_t> MemoryTracker::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

std::vector<std::shared_ptr<DistributedBuffer>> MemoryTracker::buffers() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<DistributedBuffer>> buffers;
  buffers.reserve(items_.size());
  for (const Item& item : items_) buffers.push_back(item.buffer);
  return buffers;
}

}  // namespace tutti
