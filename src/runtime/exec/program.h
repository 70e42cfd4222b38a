// A plan made ready to run, and what differs between its runs.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/key.h"
#include "observe/step_record.h"
#include "plan/plan.h"
#include "runtime/exec/distributed_buffer.h"
#include "runtime/kernel.h"

namespace tutti {

class Assignment;
struct Division;
struct Itinerary;
struct LocalLinks;
struct MachinePlan;

/// What is alike in all launches that have one key.
struct PlanRequest {
  Key key{};
  Problem problem{};
  Lineage lineage{};
  /// As in `Config`.
  int debug = 0;
};

/// Whether a pool's next run is queued on its devices while they are still at work on this one.
bool runs_overlap(const Cluster& cluster);

/// A plan with its kernels looked up. It is shared by all its runs, and does not change while any holds it.
struct Program {
  /// On several machines it is never run itself. It has only its plan, its `output_shardings` and its `division`.
  Program(Plan planned, const Cluster& cluster, std::shared_ptr<const PlanRequest> asked = nullptr);
  /// One machine's part of such a one.
  Program(MachinePlan own, const Cluster& cluster, std::shared_ptr<const PlanRequest> asked = nullptr);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  /// After the plan has been given new sizes and a new forecast. The `stale` nodes get new kernels.
  void follow_sizes(std::span<const int> stale, const Cluster& cluster);

  Plan plan;
  /// No other program has had it, nor has this one at other sizes.
  uint64_t serial = 0;
  /// What it was planned for. Null on the machines that serve rank 0.
  std::shared_ptr<const PlanRequest> request;
  std::vector<Kernel> kernels;
  /// The plan's, for the buffers of its outputs to share.
  std::vector<ShardingRef> output_shardings;
  /// For each input and output of the program: its tensor among the launch's, and which of that one's parts it is.
  struct Place {
    int owner = 0;
    int part = 0;
    int device = 0;
  };
  std::vector<Place> input_places;
  std::vector<Place> output_places;
  /// For each value, how many nodes and legs read it, and one more if it is an output.
  std::vector<int> uses;
  /// For each value, the launch's input that it is a part of, or -1.
  std::vector<int> input_of;
  /// For each of the launch's inputs, whether a rerun after an error is likely to need it.
  std::vector<bool> reruns_read;
  /// For each of the program's outputs, the node that makes it, or -1.
  std::vector<int> makers;
  /// What passes between the devices of this machine.
  std::shared_ptr<const LocalLinks> local_links;
  /// How many devices have any node.
  int working_devices = 0;
  /// It is for a CPU device, and takes less time than handing it to a worker and hearing back.
  bool runs_inline = false;
  /// These two are null for a pool of one machine. Only the run whose turn it is changes the second.
  std::shared_ptr<const Itinerary> itinerary;
  std::shared_ptr<Division> division;

 private:
  void make_runnable(const Cluster& cluster);
  void read_sizes(const Cluster& cluster);
};

struct Launch {
  struct Input {
    std::shared_ptr<DistributedBuffer> buffer;
    bool donated = false;
    /// For a parameter, the address of its storage, by which the user's language may know its name.
    const void* parameter = nullptr;
    /// The same for any input, since a frozen weight looks like any other tensor. May be null.
    const void* storage = nullptr;
  };

  struct Output {
    std::shared_ptr<DistributedBuffer> buffer{};
    /// It was written in place after a backward pass, so the script is unlikely to wait for it.
    bool is_update = false;
  };

  /// A value that is no input, and gets a new sharding before the run.
  struct Move {
    std::shared_ptr<DistributedBuffer> buffer;
    Sharding to;
  };

  struct Part {
    std::shared_ptr<Section> section;
    /// It is a step of which more is to come.
    bool is_unfinished_step = false;
  };

  /// How it may be run. Any but the first is for a launch that an earlier run has given back.
  enum class Way : uint8_t { kAny, kJustCaptured, kPlain };

  void tell_all(const NoticeRef& notice) const;
  /// Marks the steps that have changed something and have not been dropped.
  void note_applied() const;
  /// The inputs that are weights, or may be frozen ones.
  std::vector<StepRecord::Parameter> weights() const;

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Number> numbers;
  std::shared_ptr<const PlanRequest> request{};
  /// One for each section of the request's lineage.
  std::vector<Part> sections{};
  /// For the recorded ops that can fail on their data, by position: the user's file and line.
  std::vector<std::pair<int, std::shared_ptr<const std::string>>> lines{};
  /// For each device, the bytes of the values that are no part of it. May be empty.
  std::vector<int64_t> held{};
  int64_t held_on_host = 0;
  std::vector<Move> moves{};
  /// How many times it has run out of memory and been planned again.
  int retries = 0;
  Way way = Way::kAny;
  /// It has a backward pass.
  bool trains = false;
  /// A `Recovery` has made it, and takes its outputs.
  bool is_rerun = false;
  /// Its thread has asked CPUs to take denormal numbers for zero.
  bool flushes_denormals = false;
  /// Why it has no program.
  FailureRef refusal{};
  /// On a machine that serves rank 0, this takes the place of the inputs and the outputs.
  std::shared_ptr<Assignment> assignment{};
};

}  // namespace tutti
