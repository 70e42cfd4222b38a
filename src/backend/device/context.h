// The process's settings and its pool, from the pool's start to the end of the process.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "runtime/pool.h"

namespace tutti {

/// What the context needs of the work that has been recorded for its pool.
class PendingWork {
 public:
  /// Called under the context's lock, just before its release. Returns whether to wait for every run afterwards.
  virtual bool before_unlock() = 0;

  /// Runs all that is pending, waits for it, and throws any deferred error. Called without the lock.
  virtual void synchronize() = 0;

  /// An error that no thread has been told of, or null. Called under the lock.
  virtual FailureRef take_unread_failure() = 0;

 protected:
  ~PendingWork() = default;
};

/// Any thread may use it. Its lock also guards the recorder, so that no op is launched on a pool that is being
/// replaced.
///
/// The lock is never held while waiting, and nothing under it copies or drops a user's tensor, since either may take
/// Python's global lock.
class Context {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// What a thread needs in order to wait without the lock.
  struct Waiter {
    std::shared_ptr<Pool> pool;
    double timeout;

    void wait_until_at_most(size_t runs) const { pool->executor().wait_until_at_most(runs, timeout); }
  };

  /// Throws in a forked child.
  static Context& get();

  /// Called once, before anything is recorded. `work` must last as long as the process.
  void attach(PendingWork& work);

  /// Replaces the pool if the new settings need another, and moves the live tensors to it.
  void configure(const Settings& changes);

  /// Throws if a pool has started.
  Config settings_before_start();

  /// From now on pools have the devices of these machines too.
  void adopt(std::shared_ptr<Workers> workers);

  /// Starts a pool on imagined hardware, and throws if any other has started.
  Lock start_imagined(Cluster cluster);

  /// For the end of the process: waits briefly for what was launched, and prints any error that was never read.
  static void shut_down() noexcept;

  /// Each of these starts the pool if it has not started.
  Waiter waiter();
  std::shared_ptr<Pool> pool() { return waiter().pool; }
  /// The pool, once all that was launched is done.
  std::shared_ptr<Pool> idle_pool();
  Lock start_and_lock();

  /// Starts no pool.
  Lock lock() { return Lock(mutex_); }

  // These need the lock.
  const Config& config();
  /// Null until one has started.
  Pool* current_pool() const { return pool_.get(); }
  Waiter unlock(Lock& lock);
  /// Lets another pool start after an imagined one.
  void drop_pool() { pool_.reset(); }

 private:
  Context() = default;

  std::unique_lock<std::recursive_mutex> lock_out_other_starts();

  /// Runs what is pending until the pool is idle, waiting at least `timeout`. It releases the lock meanwhile.
  void drain(Lock& lock, double timeout);

  /// Held while a pool is made, which takes too long for `mutex_`. A signal handler may take it again on the thread
  /// that waits for that. It guards the next two.
  std::recursive_mutex starting_;
  std::shared_ptr<PoolStart> start_;
  bool is_configuring_ = false;

  std::mutex mutex_;
  Settings settings_;
  std::optional<Config> config_;
  std::shared_ptr<Workers> workers_;
  std::shared_ptr<Pool> pool_;
  /// Null until something is recorded.
  PendingWork* pending_ = nullptr;
};

}  // namespace tutti
