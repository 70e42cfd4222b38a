// One execution of a plan.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/kernel.h"
#include "runtime/resident.h"
#include "tutti/stats.h"

namespace tutti {

/// A plan with its kernels looked up. Immutable, and shared by all its runs.
struct Program {
  explicit Program(Plan planned);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  Plan plan;
  std::vector<Kernel> kernels;
  /// For each value, how many nodes read it, and one more if it is an output.
  std::vector<int> uses;
  /// For each value, the launch's input that it is a part of, or -1.
  std::vector<int> input_of;
};

/// What differs between the runs of one program.
struct Launch {
  struct Input {
    std::shared_ptr<Resident> resident;
    bool donated = false;
  };

  /// What an output falls back to if the run fails: the value that its storage had before.
  struct Output {
    std::shared_ptr<Resident> resident{};
    /// The input that it is the new value of, or -1.
    int replaces = -1;
    /// Or the earlier output that it is the new value of, or -1.
    int follows = -1;
    /// Or the constant that this same graph filled the storage with.
    std::optional<Number> filled_with{};
    /// It is an optimizer's work, which stands only if the whole run does.
    bool is_update = false;
  };

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Number> numbers;
  /// It has a backward pass.
  bool trains = false;
};

/// A node that fails leaves its outputs undefined, and so does every node that reads one. The rest still runs.
class Run {
 public:
  Run(std::shared_ptr<const Program> program, Launch launch);

  /// Called by every device's worker, once all earlier runs have finished. With `earlier`, updates are dropped.
  void execute(int index, Device& device, const std::shared_ptr<const Failure>& earlier);

  /// Called once, after every `execute` has returned. Makes the outputs ready, and returns what went wrong.
  std::shared_ptr<const Failure> finish();

  /// Adds what ran to `stats`.
  void count(Stats& stats) const;

  /// These may be called by any thread at any time.
  bool trains() const { return launch_.trains; }
  Strategy strategy() const { return program_->plan.strategy; }
  int64_t steps_done() const;
  std::string activity(int device) const;

 private:
  struct alignas(64) Lane {
    std::atomic<int> done = 0;
    std::atomic<bool> waiting = false;
    double flops = 0;
    double busy_seconds = 0;
    std::vector<int64_t> bytes_from;
    std::vector<int> unsplit;
  };

  void bind(const std::shared_ptr<const Failure>& earlier);
  void run_step(int index, Lane& lane, Device& device);
  void wait(const Step::Wait& until, Lane& lane);
  void fail(std::shared_ptr<const Failure> failure);
  bool fall_back(const Launch::Output& output);

  std::shared_ptr<const Program> program_;
  Launch launch_;
  std::once_flag bound_;
  std::vector<at::Tensor> slots_;
  std::vector<std::atomic<int>> uses_left_;
  /// For each input, whether some of it has been overwritten.
  std::vector<std::atomic<bool>> clobbered_;
  std::vector<Lane> lanes_;

  std::atomic<bool> failed_ = false;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable progressed_;
  std::shared_ptr<const Failure> failure_;
};

}  // namespace tutti
