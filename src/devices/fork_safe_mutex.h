#pragma once

#include <mutex>

namespace tutti {

/// A mutex that `fork` waits for, so that a child finds it unlocked and what it guards consistent.
/// A thread that holds one must not lock, make or destroy another.
class ForkSafeMutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace tutti
