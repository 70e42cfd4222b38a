#include "kernels/work_stealing.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

namespace tutti::kernels {
namespace {

/// Most waits within a run are shorter than going to sleep and being woken. A spinning thread yields to any other.
constexpr auto kSpin = std::chrono::microseconds(200);

constinit thread_local WorkStealingPool* own_work_pool = nullptr;

}  // namespace

/// Lives on the stack of the thread that offers it. The work-stealing pool's mutex guards `taken` and `error`.
struct WorkStealingPool::Job {
  RangeWork work;
  int64_t length;
  int64_t parts;
  int64_t taken = 0;
  std::atomic<int64_t> done = 0;
  std::exception_ptr error{};
};

WorkStealingPool::Membership::Membership(WorkStealingPool& work_pool) { own_work_pool = &work_pool; }

WorkStealingPool::Membership::~Membership() { own_work_pool = nullptr; }

void WorkStealingPool::wake() {
  if (sleepers_ == 0) return;
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
}

void WorkStealingPool::wait_until(c10::function_ref<bool()> over) {
  const auto start = std::chrono::steady_clock::now();
  while (!over() && std::chrono::steady_clock::now() - start < kSpin) std::this_thread::yield();
  if (over()) return;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, over);
  --sleepers_;
}

bool WorkStealingPool::take_part(const Job* only) {
  std::unique_lock lock(mutex_);
  const auto found = only == nullptr ? jobs_.begin() : std::ranges::find(jobs_, only);
  if (found == jobs_.end()) return false;
  Job& job = **found;
  const int64_t part = job.taken++;
  if (job.taken == job.parts) {
    jobs_.erase(found);
    --open_;
  }
  lock.unlock();
  try {
    job.work(job.length * part / job.parts, job.length * (part + 1) / job.parts);
  } catch (...) {
    const std::scoped_lock guard(mutex_);
    job.error = std::current_exception();
  }
  // From here on the job may be gone.
  ++job.done;
  if (only == nullptr) wake();
  return true;
}

void WorkStealingPool::help_until(c10::function_ref<bool()> over) {
  while (!over()) {
    if (open_ > 0 && take_part()) continue;
    ++idle_;
    wait_until([&] { return open_ > 0 || over(); });
    --idle_;
  }
}

void WorkStealingPool::offer(int64_t length, int64_t least, int64_t usual, RangeWork work) {
  WorkStealingPool* const work_pool = own_work_pool;
  const int64_t parts =
      work_pool == nullptr ? 1 : std::min(std::max<int64_t>(length / usual, 1 + work_pool->idle_), length / least);
  if (parts <= 1) return work(0, length);
  Job job{work, length, parts};
  {
    const std::scoped_lock lock(work_pool->mutex_);
    work_pool->jobs_.push_back(&job);
    ++work_pool->open_;
  }
  work_pool->wake();
  while (work_pool->take_part(&job)) continue;
  work_pool->wait_until([&] { return job.done == parts; });
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace tutti::kernels
