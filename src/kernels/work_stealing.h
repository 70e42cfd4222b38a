// Work stealing among the workers of one run: one that waits for another takes parts of that one's kernel. So a
// device that falls behind, because its core is slower or shared with the script, delays the step much less.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace tutti::kernels {

/// Work on a range of some length, from its beginning to its end. It may throw.
using RangeWork = c10::function_ref<void(int64_t, int64_t)>;

/// Any thread may call anything.
class WorkStealingPool {
 public:
  /// While one lives, its thread's kernels are offered to the other members.
  class Membership {
   public:
    explicit Membership(WorkStealingPool& work_pool);
    ~Membership();
    Membership(const Membership&) = delete;
    Membership& operator=(const Membership&) = delete;
  };

  /// Takes parts that are on offer, and otherwise sleeps, until `over`. That must read only atomics.
  void help_until(c10::function_ref<bool()> over);

  /// To be called after a change that may end someone's `help_until`.
  void wake();

  /// Runs `work` on all of `length`, in parts of about `usual` if the calling thread is a member, or as small as
  /// `least` if that gives each idle member one. The results must not depend on how it is divided.
  static void offer(int64_t length, int64_t least, int64_t usual, RangeWork work);

 private:
  struct Job;

  bool take_part(const Job* only = nullptr);
  void wait_until(c10::function_ref<bool()> over);

  std::mutex mutex_;
  std::condition_variable changed_;
  /// Those with parts that nobody has taken, and their number.
  std::vector<Job*> jobs_;
  std::atomic<int> open_ = 0;
  std::atomic<int> idle_ = 0;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace tutti::kernels
