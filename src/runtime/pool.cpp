#include "runtime/pool.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "distributed/transport/workers.h"
#include "observe/long_wait.h"
#include "runtime/data.h"
#include "runtime/exec/waiting.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// A driver may take this long to start, however short the timeout for running is.
constexpr double kLeastStartSeconds = 60;

uint64_t next_pool_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

std::atomic<int> starts_under_way = 0;

/// A start that was given up must not still be inside PyTorch while that is being destroyed, unless it hangs there.
void wait_for_starts() {
  constexpr int kMostSlices = 40;
  for (int slice = 0; slice < kMostSlices && starts_under_way > 0; ++slice) std::this_thread::sleep_for(kWaitSlice);
}

auto wait_at_most(double timeout) {
  return [timeout](const Event& event, const std::string& device) {
    if (event.passed()) return;
    wait_with_timeout(
        timeout, [&] { return event.wait(kWaitSlice.count()) ? Waited::kDone : Waited::kNothing; },
        [&] { return " what is stuck is a copy from " + device + " to the host."; });
  };
}

bool is_computed(const DistributedBuffer& buffer) {
  constexpr double kMoment = 1e-4;
  try {
    return std::ranges::all_of(buffer.pending(), [](const Event& event) { return event.wait(kMoment); });
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

struct PoolStart::Status {
  std::mutex mutex;
  std::string doing;
  std::atomic<bool> given_up = false;
};

PoolStart::PoolStart(const Config& config, const std::shared_ptr<Workers>& workers)
    : timeout_(std::max(config.timeout_seconds, kLeastStartSeconds)), status_(std::make_shared<Status>()) {
  std::packaged_task<std::shared_ptr<Hardware>()> task([config, workers, status = status_] {
    const auto note = [&](std::string doing) {
      if (status->given_up) throw DeviceError("nobody waits for this pool any more.");
      const std::scoped_lock lock(status->mutex);
      status->doing = std::move(doing);
    };
    try {
      const auto own = std::make_shared<Hardware>(config, note);
      std::shared_ptr<Hardware> whole = workers ? workers->open(own, config, dataset_identity(), note) : own;
      if (config.mesh) config.mesh->check_size(whole->size());
      return whole;
    } catch (const c10::Error& error) {
      throw DeviceError("the pool could not start: " + message_of(error));
    }
  });
  hardware_ = task.get_future();
  ++starts_under_way;
  std::thread([task = std::move(task)]() mutable {
    std::exchange(task, {})();
    --starts_under_way;
  }).detach();
}

std::shared_ptr<Hardware> PoolStart::wait() const {
  const LongWait shown("checking the devices and their links");
  std::string seen;
  const auto slice = [&] {
    if (hardware_.wait_for(kWaitSlice) == std::future_status::ready) return Waited::kDone;
    const std::scoped_lock lock(status_->mutex);
    return std::exchange(seen, status_->doing) != status_->doing ? Waited::kProgress : Waited::kNothing;
  };
  try {
    wait_with_timeout(timeout_, slice, [&] { return " the pool is " + seen + "."; });
  } catch (...) {
    status_->given_up = true;
    [[maybe_unused]] static const int registered = std::atexit(wait_for_starts);
    throw;
  }
  return hardware_.get();
}

Pool::Pool(std::shared_ptr<Hardware> hardware)
    : id_(next_pool_id()),
      hardware_(std::move(hardware)),
      memory_tracker_(std::make_shared<MemoryTracker>(hardware_->size())),
      plans_(std::make_shared<PlanCache>(hardware_->cluster(), hardware_->tunes())),
      staging_(*hardware_),
      executor_(hardware_, plans_) {}

std::shared_ptr<const Program> Pool::program_for(const Key& key, const Config& config, std::span<const int64_t> held,
                                                 int64_t held_on_host, c10::function_ref<Outline()> outline,
                                                 c10::function_ref<std::shared_ptr<PlanRequest>()> describe) {
  staging_.note_launch();
  const Planned planned = plans_->program_for(key, config, held, held_on_host, outline, describe);
  if (planned.seconds > 0) executor_.change_stats([&](Stats& stats) { planned.count(stats); });
  return planned.program;
}

void Pool::on_host(c10::function_ref<void()> work) {
  const PlainDispatch plain;
  hardware_->cluster().shared_memory ? hardware_->device(0).visit(work) : work();
}

std::optional<StepRecord> Pool::last_step() const {
  std::optional<StepRecord> step = executor_.last_step();
  if (step) name_parameters(*step);
  return step;
}

void Pool::evacuate(double timeout, bool stuck) {
  const PlainDispatch plain;
  const LongWait shown("moving tensors to the new pool");
  if (stuck) executor_.abandon();
  const auto lose = [](DistributedBuffer& buffer, std::string cause) {
    buffer.fail(std::make_shared<const Failure>(Failure{std::move(cause), Failure::Kind::kDevice}));
  };
  // A device that has not answered once is not waited for again.
  std::map<std::string, std::string> silent;
  const auto wait_policy = [&](const Event& event, const std::string& device) {
    if (silent.contains(device)) throw DeviceError(silent[device]);
    try {
      wait_at_most(timeout)(event, device);
    } catch (const DeviceError& error) {
      silent[device] = message_of(error);
      throw;
    }
  };
  for (const auto& [buffer, sharding] : memory_tracker_->items()) {
    try {
      if (!buffer->ready() || (stuck && !is_computed(*buffer))) {
        if (stuck) lose(*buffer, "its pool had stalled, and was left for another.");
      } else if (!buffer->failure()) {
        buffer->move_to_host(wait_policy);
      }
    } catch (const DeviceError& error) {
      lose(*buffer, message_of(error));
    }
  }
}

void name_parameters(StepRecord& step) {
  std::vector<uintptr_t> storages;
  storages.reserve(step.parameters.size());
  for (const StepRecord::Parameter& parameter : step.parameters)
    storages.push_back(reinterpret_cast<uintptr_t>(parameter.storage));
  const std::vector<std::string> names = host().names(storages);
  for (size_t i = 0; i < std::min(names.size(), storages.size()); ++i) step.parameters[i].name = names[i];
}

DistributedBuffer::Stretch read_stretch(DistributedBuffer& buffer, int64_t begin, int64_t end, double timeout) {
  return buffer.stretch(begin, end, wait_at_most(timeout));
}

}  // namespace tutti
