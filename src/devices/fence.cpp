#include "devices/fence.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace tutti {

Fence Fence::after(const c10::Stream& stream) {
  Fence fence;
  fence.event_ = std::make_shared<c10::Event>(stream.device_type());
  fence.event_->record(stream);
  return fence;
}

Fence Fence::of(std::function<bool(double)> wait) {
  Fence fence;
  fence.remote_ = std::make_shared<const std::function<bool(double)>>(std::move(wait));
  return fence;
}

void Fence::hold_back(const c10::Stream& stream) const {
  if (!event_) return remote_ ? wait() : void();
  // One platform's stream cannot wait for another's.
  event_->device_type() == stream.device_type() ? event_->block(stream) : wait();
}

bool Fence::wait(double seconds) const {
  if (remote_) return (*remote_)(seconds);
  using Seconds = std::chrono::duration<double>;
  constexpr double kSpinSeconds = 1e-3;
  constexpr double kLongestNap = 0.01;
  const auto start = std::chrono::steady_clock::now();
  // The time is taken before the question, so that "no" is always an answer from after the deadline.
  for (double waited = 0; !passed(); waited = Seconds(std::chrono::steady_clock::now() - start).count()) {
    if (waited >= seconds) return false;
    // Naps grow with the wait, so that they make it at most 1% longer.
    if (waited < kSpinSeconds)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(Seconds(std::min(waited / 100, kLongestNap)));
  }
  return true;
}

void Fence::wait() const {
  constexpr double kAnHour = 3600;
  while (!wait(kAnHour)) continue;
}

}  // namespace tutti
