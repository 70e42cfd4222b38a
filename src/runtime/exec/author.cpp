#include "runtime/exec/author.h"

#include <algorithm>
#include <utility>

namespace tutti {

void Author::tell(NoticeRef notice) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(notices_, notice) == 0) notices_.push_back(std::move(notice));
  has_news_ = true;
}

FailureRef Author::hear() {
  const std::scoped_lock lock(mutex_);
  has_news_ = false;
  const std::vector<NoticeRef> notices = std::exchange(notices_, {});
  for (const NoticeRef& first : notices) {
    for (Notice* notice = first.get(); notice != nullptr; notice = notice->passes_on.get()) notice->is_heard = true;
  }
  return notices.empty() ? nullptr : notices.front()->failure;
}

}  // namespace tutti
