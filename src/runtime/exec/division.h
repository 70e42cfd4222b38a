// A plan as rank 0 has divided it among the machines of its pool.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "observe/step_record.h"
#include "runtime/exec/program.h"

namespace tutti {

struct Division {
  struct Machine {
    int rank = 0;
    /// For each node of its own plan, its place in the whole.
    std::vector<int> nodes{};
    /// Its encoded plan until that has been sent, and then what it is called there.
    std::string unsent{};
    at::Tensor name{};
  };

  /// Throws `Error` if a machine would refuse its plan. That would end the pool, whereas this fails only one step.
  Division(const Plan& plan, const Cluster& cluster, const std::shared_ptr<const PlanRequest>& request);

  /// Those of the whole plan's `nodes` in its last run: rank 0's own, and what the workers say of theirs. Their clocks
  /// differ, so their runs are taken to have begun when they were requested.
  std::vector<StepRecord::Span> all_spans(std::span<const StepRecord::Span> own_spans, size_t nodes,
                                          double requested_at, Workers& workers) const;

  /// What rank 0 runs itself.
  std::shared_ptr<const Program> own;
  /// Those that take part, rank 0 first.
  std::vector<Machine> machines;
  /// For each input, one of its parts that is on a worker, or -1.
  std::vector<int> remote_parts;
  /// For each output, the first and the last machine that has a part of it.
  std::vector<std::pair<int, int>> output_ranks;
  /// For each device, in one run.
  Ints bytes_sent;
  /// Those that the workers have.
  std::vector<Number> numbers;
};

}  // namespace tutti
