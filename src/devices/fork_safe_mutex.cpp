#include "devices/fork_safe_mutex.h"

#include <pthread.h>

#include <vector>

namespace tutti {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<ForkSafeMutex*> members;
};

Registry& registry();

void lock_all() {
  registry().mutex.lock();
  for (ForkSafeMutex* member : registry().members) member->lock();
}

void unlock_all() {
  for (ForkSafeMutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

/// Never destroyed, because members may be during static destruction.
Registry& registry() {
  static Registry* const instance = [] {
    pthread_atfork(lock_all, unlock_all, unlock_all);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().members.push_back(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().members, this);
}

}  // namespace tutti
