// Makes the candidate of any parallel config for one problem, and does the work that candidates have in common once.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <tuple>

#include "plan/search/candidate.h"

namespace tutti {

/// The problem must outlive it, and it must outlive its candidates.
class CandidateFactory {
 public:
  using Rank = std::function<SplitCandidates(const Problem&, const Analysis&)>;

  explicit CandidateFactory(const Problem& problem, Rank rank = rank_candidates);

  std::unique_ptr<Candidate> make(const ParallelConfig& config);

  bool has_pins() const { return has_pins_; }

  /// At least 1.
  int layers();

  /// Whether some matmul has a weight that can be sharded.
  bool has_weights();

  /// Whether `kEither` splits some matmuls by their batch, and others by their weights.
  bool mixes_splits();

 private:
  /// The problem's graph as some configs need it, with what they all want to know about it.
  struct Form {
    explicit Form(Graph made) : graph(std::move(made)), analysis(graph) {}

    Graph graph;
    Analysis analysis;
    std::optional<SplitCandidates> candidates;
    std::optional<Layers> layers;
    std::map<std::tuple<ParallelConfig::Parallelism, int, bool, bool>, ByAxis<Splits>> splits;
  };

  Form& form_for(bool is_split, int recomputed);
  const Layers& layers_of(Form& form);
  const SplitCandidates& candidates_of(Form& form);
  const ByAxis<Splits>& splits_of(Form& form, const ParallelConfig& config);

  const Problem& problem_;
  Rank rank_;
  bool has_pins_;
  std::map<std::pair<bool, int>, std::unique_ptr<Form>> forms_;
};

}  // namespace tutti
