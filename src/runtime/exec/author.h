// The thread that recorded an op, which is the one to hear if the op is dropped.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "ir/lineage.h"
#include "runtime/exec/failure.h"

namespace tutti {

/// A failure on its way to the user. Until it has been heard, the old values that it has left in their storages are
/// *stale*: what the script recorded meanwhile counted on the new ones, and is dropped too.
struct Notice {
  const FailureRef failure;
  /// The earlier notice whose stale value was read, or null. Who hears this one has heard that.
  const std::shared_ptr<Notice> passes_on{};
  std::atomic<bool> is_heard = false;
};
using NoticeRef = std::shared_ptr<Notice>;

/// Any thread may call anything.
class Author {
 public:
  void tell(NoticeRef notice);
  bool has_news() const { return has_news_; }

  /// The first failure that it has been told of and has not heard, or null. All of them count as heard now.
  FailureRef hear();

  /// Its news is then for any other thread.
  std::atomic<bool> has_ended = false;

 private:
  mutable std::mutex mutex_;
  std::vector<NoticeRef> notices_;
  std::atomic<bool> has_news_ = false;
};

/// The ops that one thread records in a row, while doing one kind of thing. They may be launched in parts.
struct Section {
  const std::shared_ptr<Author> author;
  const SectionKind kind = SectionKind::kOrdinary;
  /// The thread may add to it.
  std::atomic<bool> is_open = true;
  /// These are for a step: some part of it has been applied, and no further part will be.
  std::atomic<bool> is_applied = false;
  std::atomic<bool> is_dropped = false;
};

}  // namespace tutti
