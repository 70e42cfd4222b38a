#include "runtime/exec/profiled_runs.h"

#include <utility>

namespace tutti {

ProfiledRuns& ProfiledRuns::get() {
  // Never destroyed: workers may still be running when statics are.
  static auto* const runs = new ProfiledRuns;
  return *runs;
}

void ProfiledRuns::start() { is_on_ = true; }

void ProfiledRuns::add(const TimedRecord& run, std::shared_ptr<const Hardware> hardware) {
  const std::scoped_lock lock(mutex_);
  if (is_on_) runs_.emplace_back(run, std::move(hardware));
}

std::vector<ProfiledRuns::Op> ProfiledRuns::stop() {
  std::unique_lock lock(mutex_);
  is_on_ = false;
  auto runs = std::exchange(runs_, {});
  lock.unlock();
  std::vector<Op> ops;
  for (auto& [run, hardware] : runs) {
    run.read_timer(hardware->cluster());
    const auto time_of = [origin = run.submitted_at](double seconds) {
      return origin + std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
    };
    for (size_t n = 0; n < run.record.spans.size(); ++n) {
      const Node& node = run.record.plan->program.nodes[n];
      const auto [begin, end] = run.record.spans[n];
      if (node.device == kHost || node.work == Work::kNone || end <= begin) continue;
      ops.push_back({op_of(node), node.device, hardware->name(node.device),
                     hardware->device(node.device).place().is_cuda(), time_of(begin), time_of(end)});
    }
  }
  return ops;
}

}  // namespace tutti
