// Factors and sharded dimensions, and how rules meet calls that they don't cover.
#include <gtest/gtest.h>

#include "rules/table.h"

namespace tutti {
namespace {

struct Given {
  const char* name;
  Shape shape;
  DType dtype = DType::kFloat;
};

std::optional<Signature> describe(const Op& op, const std::vector<Given>& tensors, std::vector<Arg> args = {}) {
  Node node{op, std::move(args)};
  std::vector<Type> types;
  for (const Given& tensor : tensors) {
    if (tensor.name != nullptr) node.set(tensor.name, Operand{static_cast<int>(types.size())});
    types.push_back({tensor.dtype, tensor.shape});
  }
  return signature_of(node, types);
}

/// The sharded dimension that a reshape turns `shard_dim` into, if it can pass it on.
std::optional<ShardDim> reshaped(const Shape& from, const Shape& to, const ShardDim& shard_dim) {
  const Signature signature = describe(OpKind::kReshape, {{"self", from}}, {{"shape", to}}).value();
  const auto split = signature.split_of(signature.operands[0], shard_dim);
  return split ? signature.shard_dim_of(signature.results[0].dims, *split) : std::nullopt;
}

TEST(Reshape, KeepsTheBatchAsAFactorOfMergedRows) {
  EXPECT_EQ(reshaped({7, 4, 6}, {28, 6}, {1, 1, 4, 1}), (ShardDim{0, 7, 4, 1}));
  EXPECT_EQ(reshaped({4, 7, 6}, {28, 6}, {0, 1, 4, 1}), (ShardDim{0, 1, 4, 7}));
  EXPECT_EQ(reshaped({28, 6}, {7, 12, 2}, {0, 7, 4, 1}), (ShardDim{1, 1, 4, 3}));
}

TEST(Reshape, PassesOverDimensionsOfSizeOne) {
  EXPECT_EQ(reshaped({1, 6, 1}, {1, 1, 6}, {1, 1, 6, 1}), (ShardDim{2, 1, 6, 1}));
}

TEST(Reshape, StopsAShardedDimensionThatSpansTwoOfItsFactors) {
  EXPECT_EQ(reshaped({28, 6}, {7, 4, 6}, {0, 1, 28, 1}), std::nullopt);
  EXPECT_EQ(reshaped({12}, {3, 4}, {0, 1, 4, 3}), std::nullopt);
}

TEST(Reshape, SplitsAgainAfterDimensionsThatDoNotLineUp) {
  EXPECT_EQ(reshaped({3, 4, 5}, {2, 6, 5}, {0, 1, 3, 1}), std::nullopt);
  EXPECT_EQ(reshaped({3, 4, 5}, {2, 6, 5}, {2, 1, 5, 1}), (ShardDim{2, 1, 5, 1}));
}

TEST(Signature, FindsAShardedDimensionWithinOneFactorAndBack) {
  Signature signature;
  signature.factors = {{3}, {12}, {5, Splittable::kNever}, {2, Splittable::kRewritten}};
  const Dims dims{{3}, {0, 1, 2}};
  EXPECT_EQ(signature.split_of(dims, {1, 6, 3, 10}), (Split{1, 2, 3, 2}));
  EXPECT_EQ(signature.shard_dim_of(dims, {1, 2, 3, 2}), (ShardDim{1, 6, 3, 10}));
  EXPECT_EQ(signature.shard_dim_of({{1}}, {1, 2, 3, 2}), (ShardDim{0, 2, 3, 2}));
  EXPECT_EQ(signature.shard_dim_of({{0}}, {1, 2, 3, 2}), std::nullopt);
  EXPECT_EQ(signature.split_of(dims, {1, 36, 5, 1}), std::nullopt);
  EXPECT_EQ(signature.split_of(dims, {0, 1, 2, 1}), std::nullopt);
}

TEST(Rules, KeepSixteenBitSumsAndEmptyTensorsFromPlainSplitting) {
  EXPECT_EQ(describe("aten::sum", {{"self", {8}}})->factors[0].split, Splittable::kAny);
  EXPECT_EQ(describe("aten::sum", {{"self", {8}, DType::kHalf}})->factors[0].split, Splittable::kRewritten);
  EXPECT_EQ(describe("aten::sum", {{"self", {8, 0}}})->factors[0].split, Splittable::kNever);
}

TEST(Rules, DeclineMismatchedSizes) {
  EXPECT_TRUE(describe("aten::mm", {{"self", {4, 6}}, {"mat2", {6, 5}}}));
  EXPECT_FALSE(describe("aten::mm", {{"self", {4, 6}}, {"mat2", {7, 5}}}));
  EXPECT_FALSE(describe("aten::mm", {{"self", {4, 6}}, {"mat2", {}}}));
  EXPECT_FALSE(describe("aten::add.Tensor", {{"self", {4, 6}}, {"other", {4}}}));
  EXPECT_FALSE(describe("aten::glu", {{"self", {4, 5}}}, {{"dim", int64_t{1}}}));
  EXPECT_FALSE(describe("aten::pixel_shuffle", {{"self", {6, 3, 3}}}, {{"upscale_factor", int64_t{2}}}));
}

TEST(Rules, DeclineIndexingWhoseShapeDependsOnData) {
  const auto index = [](DType dtype) {
    return describe("aten::index.Tensor", {{"self", {4, 6}}, {nullptr, {4}, dtype}}, {{"indices", Operands{{1}}}});
  };
  EXPECT_TRUE(index(DType::kLong));
  EXPECT_FALSE(index(DType::kBool));
}

/// Gives every rule tensors of one shape, and one value for every integer, under all the names that rules read.
int count_accepted(const Shape& shape, int64_t number, size_t list_length) {
  std::vector<Given> tensors;
  for (const char* name :
       {"self",        "other",    "input",   "weight", "target",         "index", "src",    "source", "values", "grid",
        "grad_output", "grad_out", "grad_in", "output", "mat1",           "mat2",  "batch1", "batch2", "x1",     "x2",
        "v",           "saved_v",  "query",   "key",    "sorted_sequence"}) {
    tensors.push_back({name, shape});
  }
  std::vector<Arg> args{{"indices", Operands(list_length)},
                        {"tensors", Operands(list_length)},
                        {"output_mask", std::vector<bool>(list_length, true)}};
  for (const char* name : {"dim", "k", "group", "groups", "reduction", "upscale_factor", "downscale_factor"}) {
    args.push_back({name, number});
  }
  for (const char* name : {"dims", "size", "shape", "kernel_size", "stride", "padding", "output_padding", "dilation",
                           "pad", "output_size", "input_size", "input_sizes", "normalized_shape", "repeats"}) {
    args.push_back({name, Ints(list_length, number)});
  }
  int accepted = 0;
  for (const auto& [op, rule] : rule_table().rules()) {
    const auto signature = op.starts_with("aten::") ? describe(op, tensors, args) : std::nullopt;
    if (!signature) continue;
    ++accepted;
    for (size_t i = 0; i < tensors.size(); ++i) EXPECT_EQ(signature->shape_of(signature->operands[i]), shape) << op;
  }
  return accepted;
}

TEST(Rules, SurviveArgumentsOfAnyRankSignAndLength) {
  for (const Shape& shape : {Shape{}, Shape{0}, Shape{2, 2}, Shape{2, 0, 2}, Shape{2, 2, 2, 2}}) {
    for (const auto& [number, length] : {std::pair{0, 0}, {0, 2}, {-1, 1}, {1, 3}, {2, 2}, {-9, 2}, {9, 6}}) {
      EXPECT_GT(count_accepted(shape, number, length), 0);
    }
  }
}

}  // namespace
}  // namespace tutti
