#include "ir/view.h"

#include <gtest/gtest.h>

#include <random>

namespace tutti {
namespace {

/// The storage positions of a strided view's elements, in logical order.
Ints positions(const Ints& sizes, const Ints& strides, int64_t offset) {
  Ints result{offset};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    Ints longer;
    for (const int64_t outer : result) {
      for (int64_t i = 0; i < sizes[dim]; ++i) longer.push_back(outer + i * strides[dim]);
    }
    result = longer;
  }
  return result;
}

/// The same, by following a path.
Ints positions(const ViewPath& path, const Ints& sizes) {
  Ints strides = dense_strides(path.base, {});
  int64_t offset = 0;
  int64_t start = path.window.start;
  for (size_t i = path.window.dims.size(); i-- > 0;) {
    const int64_t dim = path.window.dims[i];
    offset += start % path.base[dim] * strides[dim];
    start /= path.base[dim];
    strides[dim] *= path.window.steps[i];
  }
  const Ints window = positions(windowed(path.base, path.window), strides, offset);

  Ints packed_strides = dense_strides(path.packed, {});
  for (size_t dim = 0; dim < sizes.size(); ++dim) packed_strides[dim] *= path.packed[dim] > 1 ? 1 : 0;
  Ints result = positions(sizes, permuted(packed_strides, inverse(path.order)), 0);
  for (int64_t& position : result) position = window.at(position);
  return result;
}

TEST(DecodeView, APathReachesExactlyTheViewsElements) {
  std::mt19937 random(1);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  int decoded = 0;
  for (int round = 0; round < 20000; ++round) {
    Ints sizes(below(4));
    Ints strides(sizes.size());
    for (int64_t& size : sizes) size = 1 + below(4);
    for (int64_t& stride : strides) stride = below(3) * (1 + below(12));
    const int64_t offset = below(12);
    const Ints expected = positions(sizes, strides, offset);
    const int64_t numel = (expected.back() / 24 + 1 + below(2)) * 24;
    const auto path = decode_view(numel, sizes, strides, offset);
    if (!path) continue;
    ++decoded;
    ASSERT_EQ(product(path->base), numel);
    ASSERT_EQ(positions(*path, sizes), expected) << to_text(sizes) << to_text(strides) << offset;
  }
  EXPECT_GT(decoded, 10000);
}

TEST(DecodeView, ATransposeNeedsNoSlice) {
  const ViewPath path = decode_view(6, Ints{3, 2}, Ints{1, 3}, 0).value_or(ViewPath{});
  EXPECT_TRUE(path.window.dims.empty());
  EXPECT_EQ(path.packed, (Ints{2, 3}));
  EXPECT_EQ(path.order, (Ints{1, 0}));
}

TEST(DecodeView, AnIndexLeavesTheDimensionsAfterItWhole) {
  // qkv[1] of [3, 8, 5]
  const ViewPath path = decode_view(120, Ints{8, 5}, Ints{5, 1}, 40).value_or(ViewPath{});
  EXPECT_EQ(path.base, (Ints{3, 40}));
  EXPECT_EQ(path.window.dims, Ints{0});
  EXPECT_EQ(path.window.start, 1);
}

TEST(DecodeView, ASliceThatWasReshapedDecodes) {
  // x[:, 1:].view(8, 4, 4, 6) of [8, 17, 6]
  const ViewPath path = decode_view(816, Ints{8, 4, 4, 6}, Ints{102, 24, 6, 1}, 6).value_or(ViewPath{});
  EXPECT_EQ(path.base, (Ints{8, 17, 6}));
  EXPECT_EQ(path.window.lengths, Ints{16});
}

TEST(DecodeView, OverlappingWindowsDoNotDecode) { EXPECT_FALSE(decode_view(6, Ints{4, 3}, Ints{1, 1}, 0)); }

}  // namespace
}  // namespace tutti
