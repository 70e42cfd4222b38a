// What the planner is asked, and what it answers.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/cluster.h"
#include "config/config.h"
#include "ir/graph.h"
#include "ir/sharding.h"
#include "plan/search/parallel_config.h"

namespace tutti {

struct Decisions;

struct Problem {
  struct Input {
    /// Where the value is now.
    Sharding sharding{};
    /// Nothing outside the graph needs it any more, so its memory may be reused.
    bool donated = false;
    /// It is a leaf that requires a gradient, which is most often a weight.
    bool parameter = false;
    /// It is read often and not written, so it should move to where it is needed.
    bool settles = false;
    int pin = kUnpinned;
    /// An optimizer's step replaces it, so it is overwritten only once nothing can fail any more.
    bool updated = false;
    /// It is a batch, of which each machine loads what its own devices need. So it stays on the host.
    bool is_loaded = false;
  };

  Graph graph;
  /// One for each input of the graph.
  std::vector<Input> inputs;
  /// For each output of the graph, the input that it is the new value of, or -1. That is kept in case the run fails.
  std::vector<int> replaces;
  Cluster cluster = Cluster::of_cpus(1);
  /// For each device, the bytes of the values that are no part of the graph. May be empty.
  std::vector<int64_t> held{};
  Strategy strategy = Strategy::kAuto;
  std::optional<DeviceMesh> mesh{};
  /// The sizes in its graph that have been others in earlier launches, in order.
  Ints varying_sizes{};
  /// Those of a plan with the config that this one is to have. May be null.
  std::shared_ptr<const Decisions> earlier{};
  /// The bytes of the offloaded values that are no part of the graph.
  int64_t held_on_host = 0;
  /// The outputs that an optimizer's first step makes, in order. The next step has them from its start, so this one
  /// counts them so too: a job that will not fit is then refused before it has begun.
  std::vector<int> new_state{};
  /// Likewise, the gradients that it keeps a copy of. The next step has that beside its own.
  std::vector<int> copied_to_state{};

  /// If no plan fits, nobody will read why.
  bool is_trial = false;

  bool has_backward() const {
    return std::ranges::any_of(graph.nodes, [](const Node& node) { return node.origin.backward; });
  }

  bool has_pins() const {
    return std::ranges::any_of(inputs, [](const Input& input) { return input.pin != kUnpinned; }) ||
           std::ranges::any_of(graph.nodes, [](const Node& node) { return node.origin.pin != kUnpinned; });
  }

  /// For each input, the output that replaces it, or -1.
  std::vector<int> replacements() const {
    std::vector<int> outputs(inputs.size(), -1);
    for (int output = 0; output < std::ssize(replaces); ++output) {
      if (replaces[output] >= 0) outputs[replaces[output]] = output;
    }
    return outputs;
  }
};

/// How to run one node of a program.
struct Step {
  /// Wait until the worker of `device` has done `count` steps.
  struct Wait {
    int device = 0;
    int count = 0;

    bool operator==(const Wait&) const = default;
  };

  /// An output may be written over `operand`, whose memory is part of the program's value `root`.
  struct Reuse {
    int operand = -1;
    ValueId root = kNoValue;
  };

  std::vector<Wait> waits;
  /// The nodes on other streams whose work must be over before its own begins. A worker that has done a step has only
  /// queued that step's work, and copies have streams of their own. A copy has one for each input from a device. Empty
  /// if memory is shared.
  std::vector<int> events;
  /// Empty, or one for each output.
  std::vector<Reuse> reuses;
  /// Some other device waits for this step.
  bool awaited = false;
  /// It is among some step's `events`.
  bool records_event = false;
  /// For a transfer, the device that it comes from.
  int sender = kHost;
  /// It only allocates. It writes when its device comes to its `tutti::commit`, unless anything has failed by then.
  bool deferred = false;
};

/// What the simulator expects of a run.
struct Forecast {
  /// Of `host_bytes`, this fraction is for pinned memory that the run has dropped and its devices have yet to read.
  static constexpr int64_t kBacklogFraction = 16;

  /// A value that is in a device's memory when that is fullest.
  struct Tensor {
    Type type;
    /// The op that makes it; empty for an input.
    std::string op;
  };

  struct Device {
    double busy_seconds = 0;
    /// With the graph's inputs, and without the problem's `held`.
    int64_t peak_bytes = 0;
    /// The node at which that is reached.
    int peak_node = 0;
    std::vector<Tensor> largest{};
    /// What it copies to the host to make room, and back.
    int64_t offloaded_bytes = 0;
    int64_t fetched_bytes = 0;
  };

  /// The bytes that are on the host at some time. Gradients and results count as activations.
  struct Offloaded {
    int64_t state = 0;
    int64_t weights = 0;
    int64_t activations = 0;
  };

  double seconds = 0;
  std::vector<Device> devices{};
  std::vector<int64_t> bytes_by_node{};
  /// The pinned memory that it takes for what is offloaded, its inputs included.
  int64_t host_bytes = 0;
  /// How much sooner it would be over if its devices had room for all.
  double offloading_seconds = 0;
  Offloaded offloaded{};
};

/// A sentence that lists them, after a space. Empty if there are none.
std::string largest_text(const std::vector<Forecast::Tensor>& tensors);

/// A config that the search looked at and did not take.
struct Alternative {
  ParallelConfig config;
  double seconds = 0;
  /// What its fullest device lacks; 0 if it fits.
  int64_t missing_bytes = 0;
};

/// Devices whose programs differ only in the ranges that they take and the peers that they copy from. The first of each
/// group, its *leader*, stands for all while a plan is optimized and simulated.
struct DeviceGroups {
  /// For each device. Empty if each is its own.
  std::vector<int> leaders{};
  /// For each leader, its group in order. Empty for the other devices.
  std::vector<std::vector<int>> members{};

  int leader_of(int device) const { return leaders.empty() || device == kHost ? device : leaders[device]; }
  int last_of(int leader) const { return leaders.empty() || leader == kHost ? leader : members[leader].back(); }
  bool has_shared() const {
    return std::ranges::any_of(members, [](const std::vector<int>& group) { return group.size() > 1; });
  }
  int size_of(int leader) const {
    return leaders.empty() || leader == kHost ? 1 : static_cast<int>(members[leader].size());
  }
};

/// For each device of a group, the arguments in which its node differs from the leader's.
using Variation = std::vector<std::vector<Arg>>;

/// The ranges into which a plan divides some dimension.
struct Partition {
  Shards shards;
  /// As `divide` takes them.
  std::vector<double> proportions;
};

/// One input or output of a plan's program.
struct Part {
  /// Which of the problem's it is a part of.
  int owner = 0;
  int device = 0;
};

struct Plan {
  std::vector<Part> input_parts() const;
  std::vector<Part> output_parts() const;
  /// For each value of the program, the problem's input or output that it is a part of, or -1.
  std::vector<int> input_owners() const;
  std::vector<int> output_owners() const;

  /// What the devices do, each node with its own, in an order in which one thread could run them. Its inputs and
  /// outputs are the parts of the problem's, one sharding after another.
  Graph program;
  /// Until the plan is instantiated, its program has only the leaders' nodes and parts.
  DeviceGroups groups;
  std::vector<Variation> variations;
  /// How many nodes it had then.
  size_t instructions = 0;
  /// Where the inputs must be. One that is elsewhere moves before the run starts, and stays.
  std::vector<Sharding> input_shardings;
  std::vector<Sharding> output_shardings;
  /// For each of the problem's inputs, whether it is sharded and some device needs it whole.
  std::vector<bool> gathered;
  /// Each once.
  std::vector<Partition> partitions;
  /// One for each node.
  std::vector<Step> steps;
  /// For each device, its nodes in order.
  std::vector<std::vector<int>> device_nodes;
  /// For each device, the copies to it that none of its nodes waits for, as when they make an output.
  std::vector<std::vector<int>> unawaited;
  /// The views of values on the host, which are made before the devices start.
  std::vector<int> host_nodes;
  /// For each device, the memory through which its update's offloaded tensors pass. Empty if the plan offloads nothing.
  std::vector<int64_t> ring_bytes;
  /// Each of its sizes is a product of recorded ones and of shards' ranges.
  bool takes_new_sizes = true;

  /// What was done, which for a forced strategy is less than was asked where that is not legal. Never `kAuto`.
  Strategy strategy = Strategy::kSingle;
  ParallelConfig config;
  std::shared_ptr<const Decisions> decisions;
  Forecast forecast;
  std::vector<Alternative> alternatives;
};

/// Whether a machine makes room for all that it will receive when a run starts, and nobody waits for a send.
inline bool receives_ahead(const Plan& plan, const Cluster& cluster) {
  return cluster.ranks() > 1 && !cluster.has_collectives() && plan.config.memory.receives_ahead();
}

/// Is shown the name and the text of each stage that a plan goes through. Each is verified after that.
using StageObserver = std::function<void(std::string_view stage, const std::string& text)>;

}  // namespace tutti
