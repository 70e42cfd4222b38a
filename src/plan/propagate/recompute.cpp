#include "plan/propagate/recompute.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tutti {
namespace {

/// A result that is this much smaller than its op's operand, such as a batch's statistics, is kept. Computing it again
/// would save little and might need the whole batch.
constexpr int64_t kSmallResult = 8;

class Recomputer {
 public:
  Recomputer(const Analysis& analysis, double fraction)
      : analysis_(analysis),
        fraction_(fraction),
        graph_(analysis.graph),
        last_forward_use_(graph_.values.size(), -1),
        saved_(graph_.values.size()),
        kept_(graph_.values.size(), true),
        again_(graph_.values.size(), kNoValue),
        result_{graph_.values, {}, graph_.inputs, graph_.outputs} {}

  Graph run() && {
    const int count = static_cast<int>(graph_.nodes.size());
    for (int n = 0; n < count; ++n) {
      if (analysis_.is_view[n]) continue;
      for (const ValueId input : graph_.nodes[n].inputs) {
        if (is_backward(n))
          saved_[analysis_.base[input]] = true;
        else
          last_forward_use_[analysis_.base[input]] = n;
      }
    }
    for (const ValueId output : graph_.outputs) last_forward_use_[analysis_.base[output]] = count;
    for (int begin = 0, n = 0; n < count; ++n) {
      if (!is_backward(n)) continue;
      if (n > begin) drop_within_segments(begin, n);
      begin = n + 1;
    }
    for (Node node : graph_.nodes) {
      for (ValueId& input : node.inputs) input = node.origin.backward ? again(input) : input;
      result_.nodes.push_back(std::move(node));
    }
    drop_dead_nodes(result_);
    return std::move(result_);
  }

 private:
  bool is_backward(int node) const { return graph_.nodes[node].origin.backward; }

  template <typename Action>
  void for_each_result(int node, Action action) const {
    for (const ValueId output : graph_.nodes[node].outputs) {
      if (output != kNoValue && !analysis_.is_view[node]) action(output, graph_.values[output].bytes());
    }
  }

  /// Of the forward pass from node `begin` up to `end`. The last segment is about to be needed, and keeps everything.
  void drop_within_segments(int begin, int end) {
    // Before each node: the bytes saved so far, and those that later forward nodes need.
    std::vector<int64_t> saved(end - begin + 1);
    std::vector<int64_t> crossing(saved.size());
    int matmuls = 0;
    for (int n = begin; n < end; ++n) {
      matmuls += analysis_.is_compute_bound(n) ? 1 : 0;
      for_each_result(n, [&](ValueId value, int64_t bytes) {
        if (saved_[value]) saved[n + 1 - begin] += bytes;
        if (last_forward_use_[value] < 0 || last_forward_use_[value] >= end) return;
        crossing[n + 1 - begin] += bytes;
        crossing[last_forward_use_[value] + 1 - begin] -= bytes;
      });
    }
    std::partial_sum(saved.begin(), saved.end(), saved.begin());
    std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
    const auto target =
        static_cast<int64_t>(static_cast<double>(saved.back()) / std::max(2.0, std::ceil(std::sqrt(matmuls))));
    const auto reaching = [&](int64_t bytes) { return std::ranges::lower_bound(saved, bytes) - saved.begin(); };
    const auto enough = static_cast<int64_t>(fraction_ * static_cast<double>(saved.back()));
    for (int64_t first = 0; target > 1 && saved[first] < enough && saved.back() - saved[first] > target * 5 / 4;) {
      const int64_t least = reaching(saved[first] + target * 3 / 4);
      const int64_t most = std::max(least + 1, reaching(saved[first] + target * 5 / 4));
      const int64_t boundary = std::min_element(crossing.begin() + least, crossing.begin() + most) - crossing.begin();
      for (int64_t n = first; n < boundary; ++n)
        drop_results(static_cast<int>(begin + n), static_cast<int>(begin + boundary));
      first = boundary;
    }
  }

  void drop_results(int node, int end_of_segment) {
    int64_t largest = 0;
    for (const ValueId input : graph_.nodes[node].inputs) largest = std::max(largest, graph_.values[input].bytes());
    for_each_result(node, [&](ValueId value, int64_t bytes) {
      const bool small = !analysis_.is_compute_bound(node) && bytes * kSmallResult <= largest;
      kept_[value] = last_forward_use_[value] >= end_of_segment || small || !analysis_.signatures[node];
    });
  }

  /// The value as the backward pass reads it.
  ValueId again(ValueId value) {
    if (kept_[analysis_.base[value]]) return value;
    if (again_[value] != kNoValue) return again_[value];
    Node node = graph_.nodes[analysis_.producer[value]];
    for (ValueId& input : node.inputs) input = again(input);
    for (ValueId& output : node.outputs) {
      if (output != kNoValue) output = again_[output] = result_.add_value(graph_.values[output]);
    }
    node.origin.backward = true;
    result_.nodes.push_back(std::move(node));
    return again_[value];
  }

  const Analysis& analysis_;
  double fraction_;
  const Graph& graph_;
  std::vector<int> last_forward_use_;
  std::vector<bool> saved_;
  std::vector<bool> kept_;
  std::vector<ValueId> again_;
  Graph result_;
};

}  // namespace

Graph with_recomputation(const Analysis& analysis, double fraction) { return Recomputer(analysis, fraction).run(); }

}  // namespace tutti
