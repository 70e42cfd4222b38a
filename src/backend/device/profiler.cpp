#include "backend/device/profiler.h"

#include <torch/csrc/profiler/stubs/base.h>

#include "backend/device/kineto_plugin.h"

namespace tutti {
namespace {

using Event = torch::profiler::impl::ProfilerVoidEventStub;

/// The profiler's older way, which times each op as it is called. An op is then only recorded, so there is no time.
class Untimed final : public torch::profiler::impl::ProfilerStubs {
 public:
  bool enabled() const override { return true; }
  void record(c10::DeviceIndex* /*device*/, Event* /*event*/, int64_t* /*cpu_ns*/) const override {}
  float elapsed(const Event* /*start*/, const Event* /*end*/) const override { return 0; }
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
  void onEachDevice(std::function<void(int)> action) const override { action(0); }
  void synchronize() const override {}
};

}  // namespace

void register_profiler() {
  torch::profiler::impl::registerPrivateUse1Methods(new Untimed);
  register_kineto_plugin();
}

}  // namespace tutti
