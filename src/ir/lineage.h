// What the recorder knows about a launch's ops beyond their dataflow, and which of them make up optimizers' steps.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace tutti {

/// What a thread was doing when it recorded an op.
enum class SectionKind : uint8_t {
  kOrdinary,
  kBackward,
  /// Between a backward pass and the next forward pass, where a hand-written or C++ optimizer does its work.
  kAfterBackward,
  /// Inside an optimizer that says when its step begins and ends.
  kStep,
};

/// A *section* is the ops that one thread recorded in a row, while doing one kind of thing. A *version* is a value that
/// a storage has held.
struct Lineage {
  /// For each section.
  std::vector<SectionKind> kinds;
  /// For each op.
  std::vector<int> sections;
  /// For each value, the version that it took the place of, or `kNoValue`.
  std::vector<ValueId> predecessors;
  /// For each op, a number that the ops of one autograd node share with those of its forward op, or -1. May be empty.
  std::vector<int> layers{};
  /// The graph's inputs that are of these two kinds.
  std::vector<ValueId> parameters{};
  std::vector<ValueId> gradients{};

  /// One ordinary section that changes nothing in place.
  static Lineage plain(const Graph& graph);

  /// The oldest version of the value's storage that the launch knows.
  ValueId first_version(ValueId value) const;
};

constexpr int kNoStep = -1;

/// For each op, the section whose step it belongs to, or `kNoStep`. Where no optimizer has said so, a step is the
/// writes to parameters that follow from gradients, and the writes since the backward pass that those read.
std::vector<int> steps_of(const Graph& graph, const Lineage& lineage);

/// For each input, whether a step changes its storage, and that storage outlives the launch.
std::vector<bool> updated_inputs(const Graph& graph, const Lineage& lineage);

}  // namespace tutti
