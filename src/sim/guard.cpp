// Devices, streams and events, as c10 asks for them.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "sim/memory.h"
#include "sim/streams.h"

namespace tutti::sim {
namespace {

Event& event_of(void* handle) { return *static_cast<Event*>(handle); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }

  c10::Device getDevice() const override { return {kType, static_cast<c10::DeviceIndex>(current_device())}; }
  void setDevice(c10::Device device) const override { set_current_device(index_of(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < kMaxDevices) set_current_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(index_of(device)); }
  c10::Stream getDefaultStream(c10::Device device) const override { return default_stream(index_of(device)); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return pooled_stream(index_of(device), high_priority);
  }
  /// CUDA's "new" streams come from the pool too.
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pooled_stream(index_of(device), priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    set_current_stream(stream);
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override { return query(stream); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize_device(index_of({kType, device})); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    announce(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "sim: an event of ", name_of(device),
                " cannot be recorded on a stream of ", name_of(stream.device_index()));
    if (*event == nullptr) *event = new Event;
    sim::record(event_of(*event), stream);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) wait(stream, event_of(event));
  }
  bool queryEvent(void* event) const override { return event == nullptr || query(event_of(event)); }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronize(event_of(event));
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*device*/) const override {
    const Locked world;
    TORCH_CHECK(event_of(first).device == event_of(second).device, "sim: the events are on different devices");
    return std::chrono::duration<double, std::milli>(event_of(second).time - event_of(first).time).count();
  }
};

const c10::impl::DeviceGuardImplRegistrar kRegistrar(kType, new Guard);

}  // namespace
}  // namespace tutti::sim
