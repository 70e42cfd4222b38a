// Takes the launches of a pool of imagined hardware, in the executor's place.
#pragma once

#include <span>
#include <unordered_map>

#include "backend/trace/host_reads.h"
#include "observe/sizing.h"

namespace tutti {

/// The model is never computed, so its values are *blank*: they take no memory, and read as zeros. What decides a
/// script's branches and shapes is computed on the host: token ids, masks and small uploads.
///
/// There is one at a time, and the context's lock guards it.
class StepLogger {
 public:
  StepLogger() { living = this; }
  /// The values that it has given to tensors become errors.
  ~StepLogger();
  StepLogger(const StepLogger&) = delete;
  StepLogger& operator=(const StepLogger&) = delete;

  /// Null unless the pool is imagined.
  static StepLogger* current() { return living; }

  /// Whether an upload of this type keeps its contents. Any other gets a `blank` buffer.
  static bool keeps(const Type& type);
  std::shared_ptr<DistributedBuffer> blank(const Type& type);

  /// The results of those of the ops that are computed.
  static HostTensors compute(std::span<const PendingOp> ops);

  /// Makes the launch's outputs ready. Launches before the first that autograd tracks only set the model up.
  void add(const Key& key, const Launch& launch, bool is_tracked, const HostTensors& computed);

  /// What comes after the last optimizer's step is no part of the step.
  void optimizer_stepped() { launches_in_step_ = log_.launches.size(); }

  /// Throws `Error` if there was no backward pass.
  StepLog take_step();

 private:
  struct Known {
    std::weak_ptr<DistributedBuffer> buffer;
    int number = 0;
  };

  int number_of(const std::shared_ptr<DistributedBuffer>& buffer, bool is_computed);

  static inline StepLogger* living = nullptr;
  StepLog log_;
  size_t launches_in_step_ = 0;
  std::unordered_map<const DistributedBuffer*, Known> known_;
  std::vector<std::weak_ptr<DistributedBuffer>> given_;
};

}  // namespace tutti
