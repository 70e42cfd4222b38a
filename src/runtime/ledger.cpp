#include "runtime/ledger.h"

namespace tutti {

Ledger::Entry::~Entry() {
  // Outlives the lock, since dropping a resident frees memory under other locks.
  std::list<Item> removed;
  const std::scoped_lock lock(ledger_->mutex_);
  item_->layout.count_bytes(item_->resident->type(), -1, ledger_->bytes_);
  removed.splice(removed.end(), ledger_->items_, item_);
}

std::shared_ptr<Ledger::Entry> Ledger::enter(std::shared_ptr<Resident> resident, const Layout& layout) {
  const std::scoped_lock lock(mutex_);
  layout.count_bytes(resident->type(), 1, bytes_);
  return std::make_shared<Entry>(shared_from_this(), items_.insert(items_.end(), {std::move(resident), layout}));
}

std::vector<int64_t> Ledger::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

std::vector<std::shared_ptr<Resident>> Ledger::residents() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Resident>> residents;
  residents.reserve(items_.size());
  for (const Item& item : items_) residents.push_back(item.resident);
  return residents;
}

}  // namespace tutti
