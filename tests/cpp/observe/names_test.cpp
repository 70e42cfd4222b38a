#include "observe/names.h"

#include <gtest/gtest.h>

#include <vector>

namespace tutti {
namespace {

using Names = std::vector<std::string>;

Names weights_and_biases(const Names& layers) {
  Names names;
  for (const std::string& layer : layers) names.insert(names.end(), {layer + ".weight", layer + ".bias"});
  return names;
}

TEST(Names, AFewAreListedInFull) { EXPECT_EQ(list_names(weights_and_biases({"a.0"}), {}), "a.0.weight, a.0.bias"); }

TEST(Names, ManyBecomeTheWidestModulesThatHoldNoOther) {
  const Names chosen = weights_and_biases({"encoder.a", "encoder.b", "encoder.c", "encoder2.a", "decoder.a"});
  EXPECT_EQ(list_names(chosen, Names{"decoder.b.weight", "encoder2.a.scale"}),
            "encoder.*, encoder2.a.weight, encoder2.a.bias, decoder.a.*");
}

TEST(Names, NumbersBecomeRuns) {
  const Names chosen = weights_and_biases({"h.0.mlp", "h.1.mlp", "h.2.mlp", "h.10.mlp", "h.4", "h.07"});
  const Names others = weights_and_biases({"h.0.ln", "h.1.ln", "h.2.ln", "h.10.ln"});
  EXPECT_EQ(list_names(chosen, others), "h.{0-2,10}.mlp.*, h.4.*, h.07.*");
}

TEST(Names, TheListHasAnEnd) {
  Names chosen;
  for (char name = 'a'; name <= 'z'; ++name) chosen.emplace_back(1, name);
  EXPECT_EQ(list_names(chosen, {}), "a, b, c, d, e, f, g, h, i, j, k, l and 14 more");
}

}  // namespace
}  // namespace tutti
