#include "backend/device/kineto_plugin.h"

#if TUTTI_HAS_KINETO

#include <kineto/libkineto.h>
#include <kineto/output_base.h>

#include <chrono>
#include <map>

#include "runtime/exec/profiled_runs.h"

namespace tutti {
namespace {

using libkineto::ActivityType;

/// The pool's number in a trace, which is neither a GPU's index nor a process's id.
constexpr int32_t kPoolInTrace = 1 << 23;

class KinetoSession final : public libkineto::IActivityProfilerSession {
 public:
  void start() override {
    started_ = std::chrono::steady_clock::now();
    started_since_epoch_ = std::chrono::system_clock::now().time_since_epoch();
    ProfiledRuns::get().start();
  }

  /// The profiler has synchronized the device by now.
  void stop() override {
    const auto in_trace = [&](std::chrono::steady_clock::time_point time) {
      return (started_since_epoch_ + (time - started_)).count();
    };
    for (const ProfiledRuns::Op& op : ProfiledRuns::get().stop()) {
      if (op.begin < started_) continue;
      // An annotation is left out of the total, which has the GPU's kernels already.
      const auto type = op.is_on_cuda ? ActivityType::GPU_USER_ANNOTATION : ActivityType::CONCURRENT_KERNEL;
      buffer_->emplace_activity(buffer_->span, type, "tutti/" + op.name);
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = in_trace(op.begin);
      activity.endTime = in_trace(op.end);
      activity.device = kPoolInTrace;
      activity.resource = op.device;
      lanes_[op.device] = op.device_name;
    }
  }

  std::vector<std::string> errors() override { return {}; }

  using IActivityProfilerSession::processTrace;
  void processTrace(libkineto::ActivityLogger& logger) override {
    for (const auto& activity : buffer_->activities) activity->log(logger);
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    if (lanes_.empty()) return nullptr;
    return std::make_unique<libkineto::DeviceInfo>(libkineto::DeviceInfo{kPoolInTrace, kPoolInTrace, "tutti", "pool"});
  }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::vector<libkineto::ResourceInfo> infos;
    for (const auto& [device, name] : lanes_) {
      // Versions of Kineto take these in different orders.
      libkineto::ResourceInfo& info = infos.emplace_back(libkineto::ResourceInfo{0, 0, 0, name});
      info.id = info.sortIndex = device;
      info.deviceId = kPoolInTrace;
    }
    return infos;
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }

 private:
  std::chrono::steady_clock::time_point started_;
  std::chrono::nanoseconds started_since_epoch_{};
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ = std::make_unique<libkineto::CpuTraceBuffer>();
  std::map<int, std::string> lanes_;
};

class KinetoPlugin final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  /// There is no session for a profile of the CPU alone.
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(const std::set<ActivityType>& wanted,
                                                                 const libkineto::Config& /*config*/) override {
    return wanted.contains(ActivityType::CONCURRENT_KERNEL) ? std::make_unique<KinetoSession>() : nullptr;
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(int64_t /*start*/, int64_t /*duration*/,
                                                                 const std::set<ActivityType>& wanted,
                                                                 const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "tutti";
  std::set<ActivityType> activities_{ActivityType::CONCURRENT_KERNEL};
};

}  // namespace

void register_kineto_plugin() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<KinetoPlugin>(); });
}

}  // namespace tutti

#else

void tutti::register_kineto_plugin() {}

#endif
