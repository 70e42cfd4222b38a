// One sweep over the instructions. A collective is *open* while its bucket takes more members, then *in flight*, and
// then waited for. Until that, its results are blocked, and so are those of the instructions that are put off with it.
#include "plan/overlap/overlap.h"

#include <algorithm>
#include <functional>
#include <list>
#include <map>
#include <queue>
#include <utility>

#include "plan/overlap/buckets.h"

namespace tutti {
namespace {

/// A collective is given this many times its own time before anything waits for it.
constexpr double kSlack = 1.5;
/// An op that is put off keeps its other operands alive. That does not matter up to this size.
constexpr int64_t kNegligibleBytes = int64_t{1} << 20;

class Overlapper {
 public:
  Overlapper(spmd::Program& program, const Shardings& shardings, std::span<const double> flops)
      : program_(program),
        flops_(flops),
        analysis_(shardings.analysis),
        cluster_(shardings.problem.cluster),
        config_(shardings.device_map.config),
        rules_(program, shardings.table, shardings.problem, config_.memory),
        given_(std::exchange(program.instructions, {})),
        blocker_(program.values.size(), -1),
        stages_(cluster_.size()) {}

  void run() && {
    program_.instructions.reserve(given_.size());
    for (int place = 0; place < std::ssize(given_); ++place) {
      ready_.push(place);
      drain();
    }
    // What is under way ends first, so that all that follows from it can join the buckets that are still open.
    const auto order = [&](int id) { return std::pair(!buckets_[id].is_started, buckets_[id].last_place); };
    while (!unfinished_.empty()) {
      const int id = *std::ranges::min_element(unfinished_, {}, order);
      start_backward_buckets();
      finish(id);
      drain();
    }
  }

 private:
  struct Bucket {
    spmd::Instruction collective;
    std::optional<BucketRules::Key> key{};
    int stage = 0;
    int last_place = 0;
    int64_t bytes = 0;
    bool has_forward_member = false;
    bool is_started = false;
    /// By its stage's clock.
    double over_at = 0;
    std::vector<int> put_off{};
  };

  struct Stage {
    /// The time of its matmuls so far, and when its links will be free.
    double clock = 0;
    double links_free_at = 0;
    int64_t bytes_in_flight = 0;
  };

  /// The earliest first, so that each instruction comes after those that make its operands.
  void drain() {
    while (!ready_.empty()) {
      const int place = ready_.top();
      const spmd::Instruction& instruction = given_[place];
      const auto blocked = std::ranges::find_if(instruction.operands, [&](ValueId v) { return blocker_[v] >= 0; });
      if (blocked != instruction.operands.end() && !may_put_off(instruction)) {
        finish(blocker_[*blocked]);
        continue;
      }
      ready_.pop();
      if (blocked == instruction.operands.end()) {
        issue(place);
      } else {
        buckets_[blocker_[*blocked]].put_off.push_back(place);
        block(instruction.results, blocker_[*blocked]);
      }
    }
  }

  void block(const std::vector<ValueId>& values, int bucket) {
    for (const ValueId value : values) {
      if (value != kNoValue) blocker_[value] = bucket;
    }
  }

  bool may_put_off(const spmd::Instruction& instruction) const {
    const auto* compute = instruction.as<spmd::Compute>();
    if (compute == nullptr || compute->node >= analysis_.first_of_tail || analysis_.is_view[compute->node]) return true;
    if (analysis_.work(compute->node) != Work::kMemoryBound) return false;
    int64_t awaited = kNegligibleBytes;
    int64_t held = 0;
    for (const ValueId operand : instruction.operands) {
      if (program_.values[operand].is_input) continue;
      int64_t& most = blocker_[operand] >= 0 ? awaited : held;
      most = std::max(most, program_.local_bytes(operand));
    }
    return held <= awaited;
  }

  void issue(int place) {
    spmd::Instruction& instruction = given_[place];
    block(instruction.results, -1);
    const auto* collective = instruction.as<spmd::Collective>();
    // Gathers of weights have their place, and a copy from one device is moved after lowering.
    if (collective != nullptr && !collective->in_background && collective->kind >= CollectiveKind::kAllGather)
      return add_to_a_bucket(place);
    const auto* compute = instruction.as<spmd::Compute>();
    if (compute == nullptr || !analysis_.is_compute_bound(compute->node))
      return program_.instructions.push_back(std::move(instruction));

    const int stage = rules_.stage_of(instruction);
    // The script may be waiting for the loss.
    for (const int id : std::vector(unfinished_.begin(), unfinished_.end())) {
      if (buckets_[id].stage == stage && buckets_[id].has_forward_member) start(id);
    }
    stages_[stage].clock += seconds_of(*compute, stage);
    program_.instructions.push_back(std::move(instruction));
    finish_if([&](const Bucket& bucket) { return bucket.stage == stage && bucket.over_at <= stages_[stage].clock; });
  }

  double seconds_of(const spmd::Compute& compute, int device) const {
    double flops = flops_[compute.node];
    for (const int axis : kMeshAxes) {
      if (const std::optional<Split>& split = compute.splits[axis])
        flops *= static_cast<double>(compute.shards[axis]->front().length()) / static_cast<double>(split->size);
    }
    const DType dtype = dtype_of_work(analysis_.graph, analysis_.graph.nodes[compute.node]);
    return cluster_.devices[device].speeds.seconds(analysis_.work(compute.node), flops, 0, dtype);
  }

  void add_to_a_bucket(int place) {
    spmd::Instruction& member = given_[place];
    std::optional<BucketRules::Key> key = rules_.key_of(member);
    if (key) bucketed_[*key] += rules_.bytes_of(member);
    if (key && rules_.goes_alone(member, *key)) key.reset();
    const auto open = key ? open_.find(*key) : open_.end();
    const int id = open != open_.end() ? open->second : static_cast<int>(buckets_.size());
    if (open == open_.end()) {
      buckets_.push_back({.collective = {member.what, {}, {}, member.origin, member.micro_batch},
                          .key = key,
                          .stage = rules_.stage_of(member)});
      unfinished_.push_back(id);
      if (key) open_[*key] = id;
    }
    Bucket& bucket = buckets_[id];
    add_to_bucket(bucket.collective, member);
    block(member.results, id);
    bucket.bytes += rules_.bytes_of(member);
    bucket.last_place = place;
    bucket.has_forward_member = bucket.has_forward_member || !member.origin.backward;
    if (key) {
      const int64_t later = rules_.total(*key) - bucketed_[*key];
      const bool is_gradient = !bucket.has_forward_member;
      if (bucket.bytes < (is_gradient ? rules_.tapered_limit(*key, later) : rules_.limit(*key))) return;
    }
    start(id);
    if (!config_.memory.overlaps_copies()) finish(id);
  }

  void start(int id) {
    if (std::exchange(buckets_[id].is_started, true)) return;
    Bucket& bucket = buckets_[id];
    if (bucket.key) open_.erase(*bucket.key);
    auto& collective = std::get<spmd::Collective>(bucket.collective.what);
    collective.in_background = collective.kind == CollectiveKind::kReduceScatter && !bucket.has_forward_member &&
                               !config_.shards_weights(collective.axis);
    program_.instructions.push_back(bucket.collective);

    Stage& stage = stages_[bucket.stage];
    const int peer =
        program_.values[bucket.collective.operands.front()].sharding[collective.axis].shards->back().device;
    const int from = collective.axis == kOuter ? peer : std::min(bucket.stage + peer, cluster_.size() - 1);
    const int sharers = collective.axis == kOuter ? cluster_.devices_beside(bucket.stage) / config_.inner_width : 1;
    const LinkSpeed link =
        cluster_.shared_link(from == bucket.stage ? (from + 1) % cluster_.size() : from, bucket.stage, sharers);
    bucket.over_at = stage.links_free_at =
        std::max(stage.links_free_at, stage.clock) + kSlack * link.seconds(static_cast<double>(bucket.bytes));
    stage.bytes_in_flight += bucket.bytes;
    finish_if([&](const Bucket& older) {
      return &older != &bucket && older.stage == bucket.stage && stage.bytes_in_flight > rules_.bytes_in_flight();
    });
  }

  /// No backward pass is left to add to them.
  void start_backward_buckets() {
    for (const int id : std::vector(unfinished_.begin(), unfinished_.end())) {
      if (!buckets_[id].has_forward_member &&
          std::get<spmd::Collective>(buckets_[id].collective.what).kind == CollectiveKind::kReduceScatter)
        start(id);
    }
  }

  /// Of the collectives in flight, the oldest first.
  void finish_if(const std::function<bool(const Bucket&)>& is_due) {
    for (const int id : std::vector(unfinished_.begin(), unfinished_.end())) {
      if (buckets_[id].is_started && is_due(buckets_[id])) finish(id);
    }
  }

  void finish(int id) {
    start(id);
    if (std::erase(unfinished_, id) == 0) return;
    Bucket& bucket = buckets_[id];
    stages_[bucket.stage].bytes_in_flight -= bucket.bytes;
    program_.instructions.push_back({spmd::Wait{}, bucket.collective.results});
    block(bucket.collective.results, -1);
    for (const int place : std::exchange(bucket.put_off, {})) ready_.push(place);
  }

  spmd::Program& program_;
  std::span<const double> flops_;
  const Analysis& analysis_;
  const Cluster& cluster_;
  const ParallelConfig& config_;
  BucketRules rules_;
  std::vector<spmd::Instruction> given_;
  /// For each value, a bucket that it waits for, or -1.
  std::vector<int> blocker_;
  std::priority_queue<int, std::vector<int>, std::greater<>> ready_;
  std::vector<Bucket> buckets_;
  std::list<int> unfinished_;
  std::map<BucketRules::Key, int> open_;
  /// The bytes so far, with those that go alone.
  std::map<BucketRules::Key, int64_t> bucketed_;
  /// By their first device.
  std::vector<Stage> stages_;
};

}  // namespace

void overlap_collectives(spmd::Program& program, const Shardings& shardings, std::span<const double> flops) {
  Overlapper(program, shardings, flops).run();
}

}  // namespace tutti
