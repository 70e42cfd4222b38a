// The hardware of a pool that only records.
#include <c10/core/CPUAllocator.h>

#include "devices/hardware.h"

namespace tutti {
namespace {

class ImaginedDevice final : public Device {
 public:
  explicit ImaginedDevice(std::string name) : name_(std::move(name)) {}

  std::string name() const override { return name_; }
  std::optional<c10::Stream> stream() const override { return std::nullopt; }
  void serve(c10::function_ref<void()> work) override { work(); }
  void visit(c10::function_ref<void()> work) override { work(); }
  c10::Allocator* pinned_allocator() const override { return c10::GetCPUAllocator(); }
  int64_t peak_bytes() const override { return 0; }
  void reset_peak() override {}

 private:
  std::string name_;
};

}  // namespace

Hardware::Hardware(Cluster imagined) : is_imagined_(true), cluster_(std::move(imagined)) {
  for (const Cluster::Device& device : cluster_.devices)
    devices_.push_back(std::make_shared<ImaginedDevice>(device.name));
}

}  // namespace tutti
