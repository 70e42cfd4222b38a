// What the user's tensors take on each device, or will once the queued runs are over. Plans must fit beside it.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "devices/fork_safe_mutex.h"
#include "runtime/resident.h"

namespace tutti {

/// Any thread may call anything, and drop an entry at any time.
class Ledger : public std::enable_shared_from_this<Ledger> {
  struct Item {
    std::shared_ptr<Resident> resident;
    Layout layout;
  };

 public:
  /// A value counts for as long as its entry lives.
  class Entry {
   public:
    Entry(std::shared_ptr<Ledger> ledger, std::list<Item>::iterator item) : ledger_(std::move(ledger)), item_(item) {}
    ~Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

   private:
    std::shared_ptr<Ledger> ledger_;
    std::list<Item>::iterator item_;
  };

  explicit Ledger(int devices) : bytes_(devices) {}

  std::shared_ptr<Entry> enter(std::shared_ptr<Resident> resident, const Layout& layout);

  std::vector<int64_t> bytes() const;
  std::vector<std::shared_ptr<Resident>> residents() const;

 private:
  mutable ForkSafeMutex mutex_;
  std::list<Item> items_;
  std::vector<int64_t> bytes_;
};

}  // namespace tutti
