// What the tests of sim share. They reach it as the engine does: through c10 and ATen.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <string>

#include "sim/control.h"
#include "sim/testing.h"

namespace tutti::sim {

using at::Tensor;

inline c10::Device device(int index) { return {kType, static_cast<c10::DeviceIndex>(index)}; }
inline c10::impl::VirtualGuardImpl backend() { return {kType}; }
inline c10::Stream current(int index) { return backend().getStream(device(index)); }
inline c10::Stream another(int index) { return backend().getNewStream(device(index)); }
inline Driver& driver() { return *tutti_sim_driver(); }

inline int64_t allocated(int index) {
  return c10::getDeviceAllocator(kType)->getDeviceStats(device(index).index()).allocated_bytes[0].current;
}

/// Floats that the current stream has been asked to fill, and may not have filled yet.
inline Tensor filled(int index, float value, int64_t count = 8) {
  return at::empty({count}, at::device(device(index))).fill_(value);
}

inline Tensor on_host(float value, int64_t count = 8) { return at::empty({count}).fill_(value); }

inline Tensor pinned(float value, int64_t count = 8) {
  const c10::Storage storage(c10::Storage::use_byte_size_t(), count * sizeof(float), driver().pinned_allocator());
  return at::empty({0}).set_(storage).fill_(value);
}

inline c10::Event event_on(c10::Stream stream) {
  c10::Event event(kType);
  event.record(stream);
  return event;
}

inline void order(c10::Stream first, c10::Stream then) { event_on(first).block(then); }

/// Whether it completes within far more queries than any event needs.
inline bool poll(const c10::Event& event) {
  for (int i = 0; i < 10; ++i) {
    if (event.query()) return true;
  }
  return false;
}

inline void on(c10::Stream stream, const std::function<void()>& work) {
  const c10::StreamGuard guard(stream);
  work();
}

inline bool holds(const Tensor& tensor, float value) { return tensor.cpu().eq(value).all().item<bool>(); }

/// Looks at the memory directly, as no user of a GPU can.
inline bool is_poison(const Tensor& tensor) {
  const auto* first = static_cast<const uint8_t*>(tensor.const_data_ptr());
  return std::all_of(first, first + tensor.nbytes(), [](uint8_t byte) { return byte == 0xFF; });
}

/// Whether the call throws an `Error` whose message has `text` in it.
template <class Error = c10::Error>
testing::AssertionResult throws(const std::string& text, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (error.msg().find(text) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it threw: " << error.msg();
  }
  return testing::AssertionFailure() << "it did not throw";
}

/// Whether the call is a violation. The device is usable again afterwards.
inline testing::AssertionResult is_unordered(const std::function<void()>& call) {
  const testing::AssertionResult result = throws("sim: unordered", call);
  tutti_sim_reset();
  return result;
}

struct NoAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

/// Fails a test that leaves a violation or memory behind.
class Sim : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_EQ(tutti_sim_violations(), 0);
    tutti_sim_reset();
    driver().set_link_faults(nullptr, 0);
    for (int index = 0; index < kMaxDevices; ++index) {
      EXPECT_EQ(allocated(index), 0);
      driver().set_capacity(index, 0);
    }
  }

 private:
  NoAutograd no_autograd_;
};

}  // namespace tutti::sim
