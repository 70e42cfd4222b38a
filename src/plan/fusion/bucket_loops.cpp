#include "plan/fusion/bucket_loops.h"

#include <algorithm>

#include "ir/collective.h"

namespace tutti {
namespace {

/// A kernel has room for this many beside those of the ops that it is merged with.
constexpr int64_t kMostBucketLoads = 16;

}  // namespace

std::optional<Loop> loop_of_bucket(const Graph& program, const Node& node) {
  const bool packs = node.op == OpKind::kPack;
  if (!packs && node.op != OpKind::kUnpack) return std::nullopt;
  const std::vector<ValueId>& vectors = packs ? node.inputs : node.outputs;
  const Type& bucket = program.values[packs ? node.outputs.front() : node.inputs.front()];
  const Type& type = program.values[vectors.front()];
  const int64_t summands = bucket.rank() == 2 ? bucket.shape.front() : 1;
  const int64_t length = type.numel();
  const std::vector<BucketLayout::Run>& runs = body_of<BucketLayout>(node).runs;
  const auto is_alike = [&](ValueId vector) { return program.values[vector].shape == type.shape; };
  if (type.rank() != 1 || length < 2 || (type.dtype != DType::kFloat && type.dtype != DType::kDouble) ||
      runs.size() != 1 || runs.front().segments != 1 || bucket.shape.back() != std::ssize(vectors) * length ||
      summands * std::ssize(vectors) > kMostBucketLoads || !std::ranges::all_of(vectors, is_alike)) {
    return std::nullopt;
  }
  Loop loop{{length}};
  const auto load = [&](int operand, int64_t offset) {
    return loop.add({.opcode = Opcode::kLoad, .dtype = type.dtype, .index = operand, .access = {offset, {1}}});
  };
  for (int i = 0; i < std::ssize(vectors); ++i) {
    int term = packs ? load(i, 0) : load(0, i * length);
    for (int64_t summand = 1; summand < summands; ++summand) {
      const int next = load(0, summand * bucket.shape.back() + i * length);
      term = loop.add({.opcode = Opcode::kAdd, .dtype = type.dtype, .operands = {term, next}});
    }
    loop.stores.push_back(packs ? Store{term, 0, {i * length, {1}}} : Store{term, i, {0, {1}}});
  }
  return loop;
}

}  // namespace tutti
