// A group of cores as a device.
#include <c10/core/CPUAllocator.h>

#include <utility>

#include "devices/arena.h"
#include "devices/cores.h"
#include "devices/device.h"

namespace tutti {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(int index, CoreGroup cores) : index_(index), cores_(std::move(cores)) {}

  std::string name() const override { return "cpu:" + std::to_string(index_); }

  void serve(c10::function_ref<void()> work) override {
    adopt_cores(cores_);
    visit(work);
  }

  void visit(c10::function_ref<void()> work) override {
    const ArenaScope scope(arena_);
    work();
  }

  void run_as_worker(c10::function_ref<void()> work) override {
    const ThreadScope threads(cores_.threads);
    visit(work);
  }

  std::optional<c10::Stream> stream() const override { return std::nullopt; }

  c10::Allocator* pinned_allocator() const override { return c10::GetCPUAllocator(); }

  int64_t peak_bytes() const override { return arena_.peak_bytes(); }
  void reset_peak() override { arena_.reset_peak(); }

 private:
  int index_;
  CoreGroup cores_;
  Arena arena_;
};

}  // namespace

std::shared_ptr<Device> make_cpu_device(int index, CoreGroup cores) {
  stop_openmp_from_spinning();
  return std::make_shared<CpuDevice>(index, std::move(cores));
}

}  // namespace tutti
