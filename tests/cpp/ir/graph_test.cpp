#include "ir/graph.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "ir/key.h"
#include "ir/sharding.h"

namespace tutti {
namespace {

Graph two_negations(int64_t rows) {
  Graph graph;
  graph.values.assign(3, {DType::kFloat, {rows, 3}});
  graph.inputs = {0};
  graph.nodes = {{"aten::neg", {{"self", Operand{0}}}, {0}, {1}}, {"aten::neg", {{"self", Operand{0}}}, {1}, {2}}};
  graph.outputs = {1};
  return graph;
}

Key key_of(int64_t word) {
  Key key;
  key.add(word);
  return key;
}

TEST(Graph, PrintsWhatIsLeftWithoutItsDeadNodes) {
  Graph graph = two_negations(2);
  drop_dead_nodes(graph);
  EXPECT_EQ(to_text(graph), "inputs %0: f32[2, 3]\n@0 %1: f32[2, 3] = aten::neg(self=%0)\noutputs %1: f32[2, 3]\n");
}

TEST(Graph, TheVerifierFindsAUseBeforeItsDefinition) {
  Graph graph = two_negations(2);
  EXPECT_NO_THROW(verify(graph));
  std::swap(graph.nodes[0], graph.nodes[1]);
  EXPECT_THROW(verify(graph), std::logic_error);
}

TEST(Graph, StructureIgnoresSizesUnlessTheyCannotBeSplit) {
  EXPECT_EQ(structure_of(two_negations(2)), structure_of(two_negations(50)));
  EXPECT_NE(structure_of(two_negations(2)), structure_of(two_negations(1)));
}

TEST(Sharding, SharesAreAsEvenAsTheyGo) {
  const std::vector devices{0, 1, 2};
  const std::vector equal{1.0, 1.0, 1.0};
  EXPECT_EQ(divide(0, 11, devices, equal), (std::vector<Shard>{{0, 0, 4}, {1, 4, 8}, {2, 8, 11}}));
  EXPECT_EQ(divide(5, 7, devices, equal), (std::vector<Shard>{{0, 5, 6}, {1, 6, 7}}));
}

TEST(Sharding, SharesFollowTheirWeightsButAreNeverEmpty) {
  const std::vector devices{0, 1, 2};
  EXPECT_EQ(divide(0, 12, devices, std::vector{1.0, 3.0, 2.0}), (std::vector<Shard>{{0, 0, 2}, {1, 2, 8}, {2, 8, 12}}));
  EXPECT_EQ(divide(0, 4, devices, std::vector{100.0, 1.0, 1.0}), (std::vector<Shard>{{0, 0, 2}, {1, 2, 3}, {2, 3, 4}}));
}

TEST(Sharding, LongSharesAreMultiplesThatSuitTensorCores) {
  const std::vector devices{0, 1, 2};
  const std::vector equal{1.0, 1.0, 1.0};
  EXPECT_EQ(divide(0, 4096, devices, equal), (std::vector<Shard>{{0, 0, 1368}, {1, 1368, 2736}, {2, 2736, 4096}}));
  EXPECT_EQ(divide(0, 50257, devices, equal),
            (std::vector<Shard>{{0, 0, 16768}, {1, 16768, 33536}, {2, 33536, 50257}}));
  EXPECT_EQ(divide(0, 1001, devices, std::vector{1e6, 1.0, 1.0}),
            (std::vector<Shard>{{0, 0, 984}, {1, 984, 992}, {2, 992, 1001}}));
}

TEST(LruCache, ForgetsWhatWasUsedLongestAgo) {
  LruCache<int> cache(4);
  cache.insert(key_of(1), 10, 2);
  cache.insert(key_of(2), 20, 2);
  EXPECT_NE(cache.find(key_of(1)), nullptr);
  cache.insert(key_of(3), 30, 1);
  EXPECT_EQ(cache.find(key_of(2)), nullptr);
  EXPECT_EQ(cache.insert(key_of(1), 11), 10);
  EXPECT_EQ(cache.size(), 2);
}

}  // namespace
}  // namespace tutti
