#include "backend/device/device_type.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "backend/device/generator.h"
#include "backend/device/pinned.h"
#include "backend/device/profiler.h"
#include "backend/trace/recorder.h"
#include "runtime/host.h"

namespace tutti {
namespace {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;

using Clock = std::chrono::steady_clock;

void drain_pool() {
  translating_errors([] { Recorder::get().synchronize(); });
}

/// One device with one stream. The tape orders everything, so an event has nothing to block.
class Guard final : public c10::impl::NoOpDeviceGuardImpl<kDeviceType> {
 public:
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return getDevice();
  }
  void setDevice(c10::Device device) const override { check_device(device); }
  c10::Device getDevice() const override { return {kDeviceType, 0}; }
  c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return getStream(stream.device()); }

  /// An event that keeps time waits for the work before it, since that may not even have been launched.
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    // PyTorch does not pass on a wait for an event that is null.
    if (*event == nullptr) *event = new Clock::time_point;
    if (flag == c10::EventFlag::PYTORCH_DEFAULT) return;
    drain_pool();
    time_of(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "Both events must be recorded with enable_timing=True.");
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { drain_pool(); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { drain_pool(); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { drain_pool(); }

 private:
  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(c10::DeviceIndex /*index*/) const override {}
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex /*index*/) const override { return 0; }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex /*index*/) const override { return 0; }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return {kDeviceType, 0}; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override { return new_generator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

void check_device(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "tutti is one device that stands for the whole pool, so there is no ", device,
              ". Use \"tutti\".");
}

void register_device_type() {
  c10::register_privateuse1_backend("tutti");
  c10::SetAllocator(kDeviceType, storage_allocator());
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_profiler();
}

}  // namespace tutti
