#include "backend/device/context.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <thread>
#include <utility>

#include "backend/trace/value.h"
#include "distributed/transport/workers.h"
#include "runtime/custom_kernel.h"
#include "runtime/host.h"

namespace tutti {
namespace {

constexpr double kExitSeconds = 10;
/// For when the user has already given up waiting.
constexpr double kStuckExitSeconds = 0.5;

}  // namespace

Context& Context::get() {
  if (in_forked_child()) {
    throw Error(
        "a forked process cannot use its parent's pool. Keep the tensors of DataLoader workers on the CPU, or start "
        "processes with the 'spawn' method.");
  }
  if (in_custom_kernel())
    throw Error("a custom op's kernel cannot use a tensor that is on tutti. Pass that tensor as an argument.");
  static auto* const context = new Context;
  return *context;
}

void Context::attach(PendingWork& work) {
  const std::scoped_lock lock(mutex_);
  pending_ = &work;
}

const Config& Context::config() {
  if (!config_) config_ = resolve(settings_);
  return *config_;
}

Context::Waiter Context::unlock(Lock& lock) {
  Waiter waiter{pool_, config().timeout_seconds};
  const bool waits = pending_ != nullptr && pending_->before_unlock();
  lock.unlock();
  if (waits) waiter.wait_until_at_most(0);
  return waiter;
}

Context::Waiter Context::waiter() {
  Lock lock = start_and_lock();
  return unlock(lock);
}

std::shared_ptr<Pool> Context::idle_pool() {
  const Waiter idle = waiter();
  idle.wait_until_at_most(0);
  return idle.pool;
}

std::unique_lock<std::recursive_mutex> Context::lock_out_other_starts() {
  std::unique_lock starting(starting_, std::try_to_lock);
  // Not a plain wait, since the thread that has the lock may need Python's.
  while (!starting) {
    host().wait([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
    static_cast<void>(starting.try_lock());
  }
  return starting;
}

Context::Lock Context::start_and_lock() {
  std::unique_lock lock(mutex_);
  while (!pool_) {
    lock.unlock();
    std::unique_lock starting = lock_out_other_starts();
    lock.lock();
    if (pool_) break;
    if (!start_) start_ = std::make_shared<PoolStart>(config(), workers_);
    lock.unlock();
    std::shared_ptr<Hardware> hardware;
    {
      const auto forget = c10::make_scope_exit([&] { start_.reset(); });
      hardware = std::shared_ptr(start_)->wait();
    }
    lock.lock();
    // A signal handler has waited for the same start.
    if (pool_) break;
    const auto pool = std::make_shared<Pool>(std::move(hardware));
    pool_ = pool;
    watch_for_forks();
    [[maybe_unused]] static const int registered = std::atexit(shut_down);
    lock.unlock();
    starting.unlock();
    for (const std::string& warning : pool->hardware().warnings()) host().warn(warning);
    lock.lock();
  }
  return lock;
}

void Context::drain(Lock& lock, double timeout) {
  do {
    PendingWork* const pending = pending_;
    Waiter waiter = unlock(lock);
    waiter.timeout = std::max(waiter.timeout, timeout);
    waiter.wait_until_at_most(0);
    if (pending != nullptr) pending->synchronize();
    lock.lock();
  } while (!pool_->executor().idle());
}

void Context::configure(const Settings& changes) {
  std::unique_lock starting = lock_out_other_starts();
  if (start_ || is_configuring_) throw Error("a signal handler cannot change the settings while a pool is starting.");
  is_configuring_ = true;
  auto done = c10::make_scope_exit([&] { is_configuring_ = false; });
  std::unique_lock lock(mutex_);
  const Config wanted = resolve(merged(settings_, changes));
  const bool has_devices = pool_ && !pool_->hardware().is_imagined();
  const bool new_pool = has_devices && !wanted.has_same_pool(config());
  if (wanted.mesh && has_devices && !new_pool) wanted.mesh->check_size(pool_->hardware().size());
  // A stall that has been reported is not waited for again, unless the user now allows it longer.
  const bool stuck = new_pool && pool_->executor().is_stuck() && wanted.timeout_seconds <= config().timeout_seconds;
  // The stalled run's messages would be taken for the new pool's.
  if (stuck && workers_)
    throw DeviceError("a stalled pool of several machines cannot be replaced. Start the job again.");
  // Pending work runs under the settings that it was recorded under, and nothing may be left on a pool that goes.
  if (pool_ && !stuck && (new_pool || !wanted.has_same_strategy(config()))) drain(lock, wanted.timeout_seconds);
  std::shared_ptr<Pool> next;
  if (new_pool) {
    const Config before = config();
    const Waiter old = unlock(lock);
    // The old devices may be the new ones, with less room.
    old.pool->evacuate(old.timeout, stuck);
    std::exception_ptr refusal;
    try {
      next = std::make_shared<Pool>(wanted, workers_);
    } catch (const DeviceError&) {
      throw;
    } catch (const Error&) {
      if (!workers_) throw;
      // The other machines may have left the old pool already.
      refusal = std::current_exception();
      next = std::make_shared<Pool>(before, workers_);
    }
    lock.lock();
    if (!stuck && !pool_->executor().idle()) drain(lock, wanted.timeout_seconds);
    pool_ = next;
    if (refusal) std::rethrow_exception(refusal);
  }
  settings_ = merged(settings_, changes);
  config_ = wanted;
  if (workers_) workers_->process_group().set_timeout(wanted.timeout_seconds);
  lock.unlock();
  done.release();
  is_configuring_ = false;
  starting.unlock();
  for (size_t i = 0; next && i < next->hardware().warnings().size(); ++i) host().warn(next->hardware().warnings()[i]);
}

Config Context::settings_before_start() {
  const std::scoped_lock lock(mutex_);
  if (pool_) throw Error("machines must be joined before the first tensor goes to tutti.");
  return config();
}

void Context::adopt(std::shared_ptr<Workers> workers) {
  const std::unique_lock starting = lock_out_other_starts();
  const std::scoped_lock lock(mutex_);
  workers_ = std::move(workers);
  watch_for_forks();
}

Context::Lock Context::start_imagined(Cluster cluster) {
  const std::unique_lock starting = lock_out_other_starts();
  Lock lock(mutex_);
  if (pool_ || workers_) {
    throw Error(
        "plan() must come before the first tensor goes to tutti. Make the model inside the step that it is given, or "
        "call it in a new process.");
  }
  pool_ = std::make_shared<Pool>(std::make_shared<Hardware>(std::move(cluster)));
  watch_for_forks();
  return lock;
}

void Context::shut_down() noexcept {
  // Python calls this while its daemon threads can still launch work, so the call at exit waits again.
  static std::atomic<bool> given_up = false;
  if (in_forked_child() || given_up) return;
  try {
    Context& context = get();
    std::unique_lock lock(context.mutex_);
    const std::shared_ptr<Pool> pool = context.pool_;
    if (!pool) return;
    Executor& executor = pool->executor();
    const bool unwanted = executor.was_given_up();
    const double timeout = std::min(unwanted ? kStuckExitSeconds : kExitSeconds, context.config().timeout_seconds);
    lock.unlock();
    if (unwanted) executor.abandon();
    executor.wait_until_at_most(0, timeout);
    lock.lock();
    const FailureRef failure = context.pending_ != nullptr ? context.pending_->take_unread_failure() : nullptr;
    if (failure && !unwanted) failure->raise("an error was never read: ");
  } catch (const std::exception& error) {
    given_up = true;
    std::cerr << error.what() << '\n';
  }
}

}  // namespace tutti
