// What the planner is asked, and what it answers.
#pragma once

#include <vector>

#include "config/config.h"
#include "graph/graph.h"
#include "graph/layout.h"

namespace tutti {

struct Problem {
  struct Input {
    /// Where the value is now.
    Layout layout{};
    /// Nothing outside the graph needs it any more, so its memory may be reused.
    bool donated = false;
    /// It is a leaf that requires a gradient, which is most often a weight.
    bool parameter = false;
  };

  Graph graph;
  /// One for each input of the graph.
  std::vector<Input> inputs;
  /// For each output of the graph, the input that it is the new value of, or -1. If the run fails, that takes its
  /// place.
  std::vector<int> replaces;
  int devices = 1;
  Strategy strategy = Strategy::kAuto;
};

/// How to run one node of a program.
struct Step {
  /// Wait until `device` has done `count` steps.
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
  /// Empty, or one for each output.
  std::vector<Reuse> reuses;
  /// Some other device waits for this step.
  bool awaited = false;
  double flops = 0;
  /// For a transfer, the device that it comes from.
  int sender = -1;
  /// It runs whole for lack of a rule.
  bool unsplit = false;
};

struct Plan {
  /// The pieces of the problem's nodes, each with its device, in an order in which one thread could run them.
  /// Its inputs and outputs are the parts of the problem's, one layout after another.
  Graph program;
  std::vector<Layout> input_layouts;
  std::vector<Layout> output_layouts;
  /// For each of the problem's inputs, whether it is in pieces that some device needs whole.
  std::vector<bool> joined;
  /// One for each node.
  std::vector<Step> steps;
  /// For each device, its nodes in order.
  std::vector<std::vector<int>> streams;
  /// `kData` or `kSingle`.
  Strategy strategy = Strategy::kSingle;
};

}  // namespace tutti
