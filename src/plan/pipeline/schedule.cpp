#include "plan/pipeline/schedule.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace tutti {
namespace {

template <typename T>
using LeastFirst = std::priority_queue<T, std::vector<T>, std::greater<>>;

class Scheduler {
 public:
  Scheduler(const Analysis& analysis, const DeviceMap& device_map, std::span<const Effort> efforts)
      : analysis_(analysis),
        device_map_(device_map),
        efforts_(efforts),
        nodes_(analysis.graph.nodes.size()),
        stages_(device_map.stages.size()) {}

  Schedule run() && {
    classify();
    make_tasks();
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      if (tasks_[task].missing == 0) events_.emplace(0, task);
    }
    while (!events_.empty() || open_a_gate()) advance();
    // No input is overwritten before all that can fail has run, on every stage.
    int tail = static_cast<int>(nodes_.size());
    while (tail > analysis_.first_of_tail && device_map_.ops[tail - 1].micro_batches == 1) --tail;
    std::ranges::stable_partition(result_.order, [&](const Task& task) { return task.node < tail; });
    return std::move(result_);
  }

 private:
  struct NodeState {
    int first_task = 0;
    int done = 0;
    double finish = 0;
    /// Some node that is split into micro-batches, or would be, depends on it.
    bool feeds_batch = false;
    /// Nothing compute-bound comes before it.
    bool light = true;
    /// All micro-batches of it are needed early, as the labels' weight is by the first backward pass.
    bool prologue = false;
    bool deferred = false;
    /// The nodes that need it; `producer` is theirs.
    std::vector<Effort::Need> users;
  };

  struct TaskState {
    Task task;
    /// The micro-batch in whose queue it stands.
    int turn = 0;
    int missing = 0;
    /// The next in its queue.
    int next = -1;
    /// The first of a later micro-batch, which it holds back.
    int gates = -1;
    double ready = 0;
  };

  struct Stage {
    /// Whether it is deferred, its turn, and the task.
    LeastFirst<std::tuple<bool, int, int>> ready;
    double free_at = 0;
  };

  bool is_batched(int node) const { return device_map_.ops[node].axes[kOuter].role == Role::kBatch; }

  void classify() {
    const int count = static_cast<int>(nodes_.size());
    for (int n = 0; n < count; ++n) {
      nodes_[n].light = !analysis_.is_compute_bound(n);
      for (const Effort::Need& need : efforts_[n].needs) {
        nodes_[need.producer].users.push_back({n, need.aligned, need.latency});
        nodes_[n].light = nodes_[n].light && nodes_[need.producer].light;
      }
    }
    for (int n = count; n-- > 0;) {
      for (const Effort::Need& need : efforts_[n].needs) {
        NodeState& producer = nodes_[need.producer];
        if (!is_batched(n) && !nodes_[n].feeds_batch) continue;
        producer.feeds_batch = true;
        producer.prologue = producer.light && (producer.prologue || !need.aligned || nodes_[n].prologue);
      }
    }
    if (stages_.size() == 1 || !device_map_.config.memory.defers_weight_gradients()) return;
    for (int n = 0; n < count; ++n) {
      const auto is_deferred = [&](const Effort::Need& need) { return nodes_[need.producer].deferred; };
      nodes_[n].deferred = (is_batched(n) && !nodes_[n].feeds_batch && analysis_.graph.nodes[n].origin.backward) ||
                           std::ranges::any_of(efforts_[n].needs, is_deferred);
    }
  }

  void make_tasks() {
    const int micro_batches = device_map_.micro_batches;
    // For each stage and turn, the ends of its two queues.
    struct Queues {
      int first = -1;
      int last = -1;
      int last_deferred = -1;
    };
    std::vector<Queues> queues(stages_.size() * micro_batches);
    for (int n = 0; n < std::ssize(nodes_); ++n) {
      NodeState& node = nodes_[n];
      const OpPlacement& op = device_map_.ops[n];
      node.first_task = static_cast<int>(tasks_.size());
      for (int micro_batch = 0; micro_batch < op.micro_batches && !analysis_.is_view[n]; ++micro_batch) {
        int turn = node.feeds_batch ? 0 : micro_batches - 1;
        if (op.micro_batches > 1) turn = node.prologue ? 0 : micro_batch;
        const int task = static_cast<int>(tasks_.size());
        tasks_.push_back({{n, micro_batch}, turn, static_cast<int>(efforts_[n].needs.size())});
        Queues& own = queues[op.stage * micro_batches + turn];
        int& last = node.deferred ? own.last_deferred : own.last;
        if (last >= 0) {
          tasks_[last].next = task;
          ++tasks_[task].missing;
        }
        last = task;
        if (own.first < 0) own.first = task;
      }
    }
    const int count = static_cast<int>(stages_.size());
    const int window = count == 1 || !device_map_.config.memory.defers_weight_gradients() ? count : 2 * count;
    for (int turn = window; turn < micro_batches; ++turn) {
      for (int stage = 0; stage < count; ++stage) {
        const Queues& older = queues[stage * micro_batches + turn - window];
        const int last = older.last_deferred >= 0 ? older.last_deferred : older.last;
        const int first = queues[stage * micro_batches + turn].first;
        if (last < 0 || first < 0) continue;
        tasks_[last].gates = first;
        ++tasks_[first].missing;
        gatekeepers_.push_back(last);
      }
    }
  }

  void satisfy(int task, double time) {
    if (task < 0) return;
    TaskState& state = tasks_[task];
    state.ready = std::max(state.ready, time);
    if (--state.missing == 0) events_.emplace(state.ready, task);
  }

  /// Where all micro-batches must meet, as at a BatchNorm, more of them must be under way.
  bool open_a_gate() {
    while (events_.empty() && next_gate_ < gatekeepers_.size()) {
      satisfy(std::exchange(tasks_[gatekeepers_[next_gate_++]].gates, -1), result_.seconds);
    }
    return !events_.empty();
  }

  void start(int task, Stage& stage, double time) {
    TaskState& state = tasks_[task];
    const auto [index, micro_batch] = state.task;
    NodeState& node = nodes_[index];
    const double finish = stage.free_at = time + efforts_[index].seconds;
    result_.order.push_back(state.task);
    result_.seconds = std::max(result_.seconds, finish);
    node.finish = std::max(node.finish, finish);
    const bool is_last = ++node.done == device_map_.ops[index].micro_batches;
    for (const Effort::Need& user : node.users) {
      const int first = nodes_[user.producer].first_task;
      if (user.aligned) satisfy(first + micro_batch, finish + user.latency);
      for (int each = 0; !user.aligned && is_last && each < device_map_.ops[user.producer].micro_batches; ++each) {
        satisfy(first + each, node.finish + user.latency);
      }
    }
    satisfy(state.next, finish);
    satisfy(std::exchange(state.gates, -1), finish);
  }

  /// An event is a task that has all it needs or, counted from -1 down, a stage that is free.
  void advance() {
    const double now = events_.top().first;
    woken_.clear();
    for (; !events_.empty() && events_.top().first <= now; events_.pop()) {
      const int event = events_.top().second;
      woken_.push_back(event < 0 ? -1 - event : device_map_.ops[tasks_[event].task.node].stage);
      if (event >= 0)
        stages_[woken_.back()].ready.emplace(nodes_[tasks_[event].task.node].deferred, tasks_[event].turn, event);
    }
    for (const int index : woken_) {
      Stage& stage = stages_[index];
      if (stage.free_at > now || stage.ready.empty()) continue;
      const int task = std::get<2>(stage.ready.top());
      stage.ready.pop();
      start(task, stage, now);
      events_.emplace(stage.free_at, -1 - index);
    }
  }

  const Analysis& analysis_;
  const DeviceMap& device_map_;
  std::span<const Effort> efforts_;
  std::vector<NodeState> nodes_;
  std::vector<TaskState> tasks_;
  std::vector<Stage> stages_;
  LeastFirst<std::pair<double, int>> events_;
  std::vector<int> woken_;
  /// The tasks that hold a micro-batch back, the oldest first.
  std::vector<int> gatekeepers_;
  size_t next_gate_ = 0;
  Schedule result_;
};

}  // namespace

Schedule schedule(const Analysis& analysis, const DeviceMap& device_map, std::span<const Effort> efforts) {
  return Scheduler(analysis, device_map, efforts).run();
}

}  // namespace tutti
