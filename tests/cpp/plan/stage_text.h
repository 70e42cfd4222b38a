// The text of one stage of planning, and the configs whose stages the tests read.
#pragma once

#include <gmock/gmock.h>

#include <stdexcept>
#include <string>

#include "plan/search/candidate_factory.h"

namespace tutti {

constexpr ParallelConfig kDataParallel{ParallelConfig::Parallelism::kBatch, 1};
constexpr ParallelConfig kTensorParallel{ParallelConfig::Parallelism::kWeights, 1};
constexpr ParallelConfig kTwoStages{ParallelConfig::Parallelism::kBatch, 2, 4};
constexpr ParallelConfig kRowsOfTwo{ParallelConfig::Parallelism::kBatch, 1, 1, 2};

/// With a newline before it, as the expected texts have.
inline std::string stage_text(std::string_view wanted, const Problem& problem, const ParallelConfig& config) {
  std::string found;
  CandidateFactory(problem).make(config)->finish([&](std::string_view stage, const std::string& text) {
    if (stage == wanted) found = '\n' + text;
  });
  return found;
}

inline auto is_refused_as(const char* fault) {
  return testing::ThrowsMessage<std::logic_error>(testing::HasSubstr(fault));
}

}  // namespace tutti
