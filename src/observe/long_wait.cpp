#include "observe/long_wait.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <thread>

#include "config/config.h"
#include "observe/journal.h"
#include "observe/wait_line.h"

namespace tutti {
namespace {

constexpr std::chrono::milliseconds kRedrawInterval{200};

/// The process's line. A thread redraws it for as long as anything waits.
class Ticker {
 public:
  /// Null if nothing is to be shown. Never destroyed, since its thread may outlive the statics.
  static Ticker* get() {
    static Ticker* ticker = [] {
      // A forked child has the parent's lock and waits, but not its thread.
      pthread_atfork(nullptr, nullptr, [] { ticker = nullptr; });
      return shows_progress() ? new Ticker : nullptr;
    }();
    return ticker;
  }

  void begin(std::string_view what) {
    const std::scoped_lock lock(mutex_);
    if (!has_thread_) std::thread(&Ticker::redraw, this).detach();
    has_thread_ = true;
    print(line_.begin(what, Journal::steady_seconds()));
  }

  void end() {
    const std::scoped_lock lock(mutex_);
    print(line_.end(Journal::steady_seconds()));
  }

 private:
  static void print(const std::string& text) {
    [[maybe_unused]] const ssize_t written = text.empty() ? 0 : write(STDERR_FILENO, text.data(), text.size());
  }

  void redraw() {
    while (true) {
      std::this_thread::sleep_for(kRedrawInterval);
      const std::scoped_lock lock(mutex_);
      print(line_.tick(Journal::steady_seconds()));
      has_thread_ = line_.is_waiting();
      if (!has_thread_) return;
    }
  }

  std::mutex mutex_;
  WaitLine line_{isatty(STDERR_FILENO) == 1};
  bool has_thread_ = false;
};

}  // namespace

LongWait::LongWait(std::string_view what) {
  if (Ticker* ticker = Ticker::get()) ticker->begin(what);
}

LongWait::~LongWait() {
  if (Ticker* ticker = Ticker::get()) ticker->end();
}

}  // namespace tutti
