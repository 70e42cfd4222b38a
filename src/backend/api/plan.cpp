// `tutti::plan`: records a step on imagined hardware, and plans it for each number of GPUs.
#include "tutti/plan.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>

#include "backend/api/write_file.h"
#include "backend/trace/recorder.h"
#include "backend/trace/step_logger.h"
#include "cluster/assumed.h"
#include "observe/explain.h"
#include "observe/long_wait.h"
#include "observe/report/report.h"
#include "runtime/exec/waiting.h"

namespace tutti {
namespace {

/// Where the settings give none. This machine's own says nothing of the one that has the GPUs.
constexpr int64_t kAssumedHostMemory = int64_t{64} << 30;

Config current_config() {
  Context& context = Context::get();
  const Context::Lock lock = context.lock();
  return context.config();
}

Cluster assumed_cluster(const AssumedFigures& figures, int count, const Config& config) {
  Cluster cluster = cluster_of(figures, count, usable_of(figures.free_bytes));
  cluster.host_memory = config.host_memory.value_or(kAssumedHostMemory);
  const std::vector<int64_t> caps = config.caps(count);
  for (int device = 0; device < count; ++device) {
    cluster.devices[device].kernels = config.kernels;
    if (caps[device] > 0) cluster.devices[device].memory = caps[device];
  }
  return cluster;
}

/// While it lives, the process's pool is imagined. A script's thread that goes on uploading starts no real one.
class ImaginedScope {
 public:
  explicit ImaginedScope(Cluster cluster) {
    const Context::Lock lock = context_.start_imagined(std::move(cluster));
    logger_.emplace();
  }

  ~ImaginedScope() {
    if (in_forked_child()) return;
    try {
      // What an error has left pending must not run on the next pool.
      Recorder::get().finish_pending("a planned step ends");
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is an interrupt, after the launch
    }
    const Context::Lock lock = context_.lock();
    context_.drop_pool();
    logger_.reset();
  }

  ImaginedScope(const ImaginedScope&) = delete;
  ImaginedScope& operator=(const ImaginedScope&) = delete;

  StepLog record(const std::function<void()>& step) {
    step();
    Recorder::get().synchronize();
    const Context::Lock lock = context_.lock();
    return logger_->take_step();
  }

 private:
  Context& context_ = Context::get();
  std::optional<StepLogger> logger_;
};

/// One recording serves all. It has the most devices, for the script's pins, and the memory of the fewest, by which a
/// read of the loss decides whether to keep the activations.
Cluster cluster_to_record_on(const AssumedFigures& figures, std::span<const int> counts) {
  const Config config = current_config();
  const auto [fewest, most] = std::ranges::minmax(counts);
  Cluster cluster = assumed_cluster(figures, most, config);
  if (config.strategy == Strategy::kSingle) return cluster;
  for (Cluster::Device& device : cluster.devices) device.memory = device.memory / most * fewest;
  return cluster;
}

std::vector<Sizing> size_on_each(const StepLog& log, std::span<const Cluster> clusters, const Config& config) {
  const LongWait shown("planning");
  // The search for a large model takes hundreds of megabytes.
  constexpr size_t kAtOnce = 2;
  std::vector<Sizing> sizings(clusters.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < clusters.size(); i = next++) sizings[i] = size_step(log, clusters[i], config);
  };
  std::array<std::future<void>, kAtOnce> workers;
  const auto stop = c10::make_scope_exit([&] { next = clusters.size(); });
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
  for (std::future<void>& worker : workers) {
    for (bool is_ready = false; !is_ready;)
      host().wait([&] { is_ready = worker.wait_for(kWaitSlice) == std::future_status::ready; });
    worker.get();
  }
  return sizings;
}

Fit fit_of(const Sizing& sizing, const Cluster& cluster, size_t launches) {
  const std::string preface =
      launches == 1 ? "" : "The step is " + std::to_string(launches) + " graphs. This plan takes most of its time.\n";
  const Plan* const chosen = sizing.main_run ? sizing.main_run->plan.get() : nullptr;
  return {.gpus = cluster.size(),
          .fits = chosen != nullptr,
          .plan = chosen != nullptr ? strategy_text(*chosen, cluster) : "",
          .seconds = sizing.seconds,
          .peak_bytes = sizing.peak_bytes,
          .memory_bytes = std::ranges::max(cluster.devices, {}, &Cluster::Device::memory).memory,
          .host_peak_bytes = sizing.host_bytes,
          .host_memory_bytes = cluster.host_memory,
          .details = chosen != nullptr ? preface + explain(*chosen, cluster) : sizing.refusal};
}

}  // namespace

std::vector<Fit> plan(const std::function<void()>& step, const PlanOptions& options) {
  const AssumedFigures figures = figures_of(assumed_named(options.assume));
  if (figures.free_bytes == 0) throw Error("plan() is for GPUs. Assume h100, a100, rtx4090 or t4.");
  if (options.gpus.empty() || std::ranges::min(options.gpus) < 1 || std::ranges::max(options.gpus) > kMaxDevices)
    throw Error("plan() takes numbers of GPUs from 1 to " + std::to_string(kMaxDevices) + ".");

  ImaginedScope imagined(cluster_to_record_on(figures, options.gpus));
  const StepLog log = imagined.record(step);

  const auto updates = [](const StepLog::Launch& launch) {
    return std::ranges::any_of(launch.problem.inputs, &Problem::Input::updated);
  };
  if (std::ranges::none_of(log.launches, updates)) {
    host().warn(
        "the planned step updates no weight, so an optimizer's state and time are not counted. In C++, call "
        "synchronize() while the model is still alive.");
  }

  // The step may have changed the settings.
  const Config config = current_config();
  std::vector<Cluster> clusters;
  clusters.reserve(options.gpus.size());
  for (const int count : options.gpus) clusters.push_back(assumed_cluster(figures, count, config));
  const std::vector<Sizing> sizings = size_on_each(log, clusters, config);

  std::vector<Fit> fits;
  Observations chosen{.cluster = clusters.front(), .is_predicted = true};
  for (size_t i = 0; i < sizings.size(); ++i) {
    fits.push_back(fit_of(sizings[i], clusters[i], log.launches.size()));
    if (!sizings[i].main_run || (chosen.step && chosen.cluster.size() <= clusters[i].size())) continue;
    chosen.cluster = clusters[i];
    chosen.step = sizings[i].main_run;
  }
  if (!options.report) return fits;
  if (chosen.step) name_parameters(*chosen.step);
  write_file(*options.report, plan_page(options.assume, fits, chosen), "report");
  return fits;
}

}  // namespace tutti
