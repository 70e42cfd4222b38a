// What has gone wrong in one run, and which of its results can be trusted.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/exec/progress.h"
#include "runtime/exec/recovery.h"

namespace tutti {

/// Any thread may report. The rest is for the thread that ends the run.
class FaultLog {
 public:
  /// The programs are as in `RunState`, and may be null. All must outlive it. It is told of the nodes of this machine's
  /// program, and tells of those of the whole.
  FaultLog(const Program* whole, const Program* program, const Launch& launch, const Hardware& hardware,
           const Progress& progress);

  bool has_failed() const { return failed_; }
  /// For a failure that is another machine's to report.
  void mark_failed() { failed_ = true; }

  /// The nodes that have not begun then fail.
  void abandon() { abandoned_ = true; }
  bool is_abandoned() const { return abandoned_; }

  void fail(Fault fault);
  void fail(Failure failure, int node = -1);
  void fail_at(int node, const std::exception& error);
  /// For what another machine has found at a node of the whole plan.
  void fail_elsewhere(Failure failure, int node);
  void taint_elsewhere(int node);
  /// If it is for want of memory, adds advice about the fullest of the devices, which counts as having run out.
  Failure blaming_memory(Failure failure, std::span<const int> devices);
  void lose_device(int device, const std::exception& error);
  /// A message that is not sent or not received would leave another machine waiting, so that ends the pool.
  void lose_machines(const std::string& cause);

  /// The node was found to have failed after its results had been used.
  void taint(int node);
  /// No result can be trusted.
  void taint_all();

  /// Makes the lost devices the run's failure. With `is_followed`, a later run may be the one to blame.
  void report_losses(bool is_followed);

  /// The one that explains the others best, and its node or -1.
  const FailureRef& failure() const { return failure_; }
  int failed_node() const { return failed_node_; }
  bool has_lost_device() const { return !loss_.empty(); }
  bool ran_out(int device) const { return ran_out_[device]; }
  const std::vector<int>& tainted() const { return tainted_; }
  bool is_all_tainted() const { return all_tainted_; }
  std::vector<Fault> take_faults() { return std::move(faults_); }

  /// For each of the launch's outputs, whether it depends on a tainted node.
  std::vector<bool> tainted_outputs() const;

 private:
  int in_whole(int node) const;
  void note(Fault fault, int node);

  const Program* whole_;
  const Program* program_;
  const Launch& launch_;
  const Hardware& hardware_;
  const Progress& progress_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> abandoned_ = false;
  /// For each device, whether an allocation has failed on it.
  std::vector<std::atomic<bool>> ran_out_;
  /// It guards what follows.
  std::mutex mutex_;
  std::vector<Fault> faults_;
  FailureRef failure_;
  int failed_node_ = -1;
  /// For each device that has failed, which and where. And what the driver said of the first.
  std::vector<std::string> losses_;
  std::string loss_;
  std::vector<int> tainted_;
  bool all_tainted_ = false;
};

}  // namespace tutti
