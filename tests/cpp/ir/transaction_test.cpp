#include "ir/transaction.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace tutti {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using enum SectionKind;

/// A script's ops, all of whose inputs are at hand.
class Script : public testing::Test {
 protected:
  ValueId input() { return graph_.inputs.emplace_back(value(1, kNoValue)); }
  ValueId parameter() { return lineage_.parameters.emplace_back(input()); }
  void begin(SectionKind kind) { lineage_.kinds.push_back(kind); }

  ValueId op(std::vector<ValueId> inputs, int64_t size = 1, ValueId predecessor = kNoValue) {
    graph_.nodes.push_back({.op = "op", .inputs = std::move(inputs), .outputs = {value(size, predecessor)}});
    lineage_.sections.push_back(static_cast<int>(lineage_.kinds.size()) - 1);
    return graph_.nodes.back().outputs.front();
  }

  ValueId in_place(ValueId target, std::vector<ValueId> others = {}) {
    others.push_back(target);
    return op(std::move(others), 1, target);
  }

  ValueId overwrite(ValueId target, std::vector<ValueId> inputs) { return op(std::move(inputs), 1, target); }
  /// The second computes the gradient of the first.
  void pair_up(ValueId forward, ValueId backward) {
    lineage_.layers.resize(graph_.nodes.size(), -1);
    lineage_.layers[maker_of(forward)] = lineage_.layers[maker_of(backward)] = maker_of(forward);
    graph_.nodes[maker_of(backward)].origin.backward = true;
  }

  int maker_of(ValueId value) const { return producers(graph_)[value]; }

  Transaction ending_with(std::vector<ValueId> outputs) {
    graph_.outputs = std::move(outputs);
    Transaction transaction(graph_, lineage_);
    for (const ValueId each : graph_.inputs) transaction.set_at_hand(each, true);
    return transaction;
  }

  std::vector<bool> updated() const { return updated_inputs(graph_, lineage_); }

  /// Nothing larger than 100 does.
  bool fits(const Ruling& ruling) const {
    return std::ranges::all_of(
        ruling.to_run, [&](int each) { return graph_.values[graph_.nodes[each].outputs.front()].numel() <= 100; });
  }

  static std::vector<ValueId> versions(const Transaction& transaction) {
    std::vector<ValueId> found;
    for (const Ruling::Output& output : transaction.ruling().outputs) found.push_back(output.version);
    return found;
  }

 private:
  ValueId value(int64_t size, ValueId predecessor) {
    lineage_.predecessors.push_back(predecessor);
    return graph_.add_value({DType::kFloat, {size}});
  }

  Graph graph_;
  Lineage lineage_{{kOrdinary}, {}, {}};
};

TEST_F(Script, AnOpIsDroppedForWhatItReadsAndNeverForItsPlace) {
  const ValueId before = in_place(input());
  const ValueId bad = op({input()});
  const ValueId after = in_place(input());
  Transaction transaction = ending_with({before, op({bad}), after});
  transaction.fail_op(maker_of(bad), 7);
  EXPECT_THAT(versions(transaction), ElementsAre(before, kNoValue, after));
  EXPECT_THAT(transaction.ruling().ops, ElementsAre(kNoCause, 7, kNoCause, 7));
}

TEST_F(Script, AStorageEndsWithItsLastVersionThatHolds) {
  const ValueId bad = op({input()});
  const ValueId good = in_place(input());
  const ValueId tainted = in_place(in_place(good, {bad}));
  const ValueId mended = overwrite(in_place(input(), {bad}), {input()});
  Transaction transaction = ending_with({tainted, mended});
  transaction.fail_op(maker_of(bad), 0);
  EXPECT_THAT(versions(transaction), ElementsAre(good, mended));
  EXPECT_THAT(transaction.ruling().to_run, ElementsAre(maker_of(good), maker_of(mended)));
}

TEST_F(Script, WhatIsAtHandIsNotRunAgain) {
  const ValueId first = op({input()});
  const ValueId second = op({first});
  Transaction transaction = ending_with({first, second});
  transaction.set_at_hand(first, true);
  EXPECT_THAT(transaction.ruling().missing, ElementsAre(second));
  EXPECT_THAT(transaction.ruling().to_run, ElementsAre(maker_of(second)));
}

TEST_F(Script, AnOpThatFailsOnAFailedOnesResultIsNotTheCause) {
  const ValueId first = op({input()});
  const ValueId second = op({first});
  Transaction transaction = ending_with({second});
  transaction.fail_op(maker_of(second), 0);
  transaction.fail_op(maker_of(first), 1);
  EXPECT_EQ(transaction.ruling().outputs.front().cause, 1);
}

TEST_F(Script, AGradientIsDroppedWithItsForwardOpThoughItReadsNothingOfIt) {
  const ValueId bad = op({input()});
  const ValueId good = op({input()});
  begin(kBackward);
  const ValueId of_good = op({});
  const ValueId of_bad = op({});
  pair_up(bad, of_bad);
  pair_up(good, of_good);
  Transaction transaction = ending_with({of_good, of_bad});
  transaction.fail_op(maker_of(bad), 0);
  EXPECT_THAT(versions(transaction), ElementsAre(of_good, kNoValue));
}

TEST_F(Script, AStepIsDroppedWholeAndAnotherHolds) {
  const ValueId a = input();
  const ValueId b = input();
  const ValueId c = input();
  const ValueId bad = op({input()});
  begin(kStep);
  const ValueId zeros = op({});
  const ValueId state = in_place(zeros);
  const ValueId new_a = in_place(a, {state});
  const ValueId new_b = in_place(b, {bad});
  begin(kStep);
  const ValueId new_c = in_place(c);
  begin(kOrdinary);
  Transaction transaction = ending_with({state, new_a, new_b, new_c, op({new_a})});
  transaction.fail_op(maker_of(bad), 0);
  EXPECT_THAT(versions(transaction), ElementsAre(zeros, a, b, new_c, kNoValue));
  EXPECT_THAT(updated(), ElementsAre(true, true, true, false));
}

TEST_F(Script, AHandWrittenStepIsWhatLeadsFromGradientsToParameters) {
  const ValueId weight = parameter();
  const ValueId bias = parameter();
  const ValueId total = input();
  const ValueId frozen = parameter();
  begin(kBackward);
  const ValueId good = op({weight});
  const ValueId bad = op({bias});
  begin(kAfterBackward);
  const ValueId counted = in_place(total);
  const ValueId masked = in_place(frozen);
  const ValueId new_weight = in_place(in_place(weight), {good});
  const ValueId new_bias = in_place(bias, {bad});
  Transaction transaction = ending_with({counted, masked, new_weight, new_bias});
  transaction.fail_op(maker_of(bad), 0);
  EXPECT_THAT(versions(transaction), ElementsAre(counted, masked, weight, bias));
  EXPECT_THAT(updated(), ElementsAre(true, true, false, false));
}

TEST_F(Script, WhatFailsAfterAHandWrittenStepLeavesItAlone) {
  const ValueId weight = parameter();
  begin(kBackward);
  const ValueId gradient = op({weight});
  begin(kAfterBackward);
  const ValueId stepped = in_place(weight, {gradient});
  const ValueId bad = op({stepped});
  Transaction transaction = ending_with({in_place(stepped, {bad})});
  transaction.fail_op(maker_of(bad), 0);
  EXPECT_THAT(versions(transaction), ElementsAre(stepped));
}

TEST_F(Script, AStaleInputDropsItsReadersAndStaysInItsStorage) {
  const ValueId stale = input();
  Transaction transaction = ending_with({op({stale}), in_place(stale)});
  transaction.fail_input(stale, 0);
  EXPECT_THAT(versions(transaction), ElementsAre(kNoValue, stale));
}

TEST_F(Script, WhatCannotBeComputedAgainIsLostAndDropsItsStep) {
  const ValueId freed = input();
  const ValueId weight = input();
  const ValueId gradient = op({freed});
  begin(kStep);
  Transaction transaction = ending_with({gradient, in_place(weight, {gradient})});
  transaction.set_at_hand(freed, false);
  transaction.blame_for_losses(3);
  EXPECT_THAT(versions(transaction), ElementsAre(kNoValue, weight));
  EXPECT_TRUE(transaction.ruling().outputs.front().is_lost);
  EXPECT_THAT(transaction.ruling().ops, ElementsAre(3, 3));
}

TEST_F(Script, WhenNothingCanRunWhatIsUndoneIsDropped) {
  const ValueId old = input();
  const ValueId done = op({op({input()})});
  Transaction transaction = ending_with({done, in_place(old)});
  transaction.set_at_hand(done, true);
  transaction.fail_unfinished(0);
  EXPECT_THAT(versions(transaction), ElementsAre(done, old));
  EXPECT_THAT(transaction.ruling().to_run, IsEmpty());
}

TEST_F(Script, NarrowingFailsOnlyWhatNeedsTheOpThatHasNoRoom) {
  const ValueId early = in_place(input(), {op({input()}, 90)});
  const ValueId huge = op({input()}, 1000);
  const ValueId tainted = in_place(early, {op({huge})});
  const ValueId later = in_place(input());
  Transaction transaction = ending_with({tainted, later});
  transaction.narrow(0, [&](const Ruling& ruling) { return fits(ruling); });
  EXPECT_THAT(versions(transaction), ElementsAre(early, later));
  EXPECT_TRUE(fits(transaction.ruling()));
}

TEST_F(Script, ABackwardPassWithoutRoomIsDroppedWhole) {
  const ValueId weight = parameter();
  const ValueId loss = op({weight});
  begin(kBackward);
  const ValueId first = op({loss});
  const ValueId second = op({op({loss}, 1000)});
  begin(kStep);
  Transaction transaction = ending_with({loss, first, second, in_place(weight, {first})});
  transaction.narrow(0, [&](const Ruling& ruling) { return fits(ruling); });
  EXPECT_THAT(versions(transaction), ElementsAre(loss, kNoValue, kNoValue, weight));
}

}  // namespace
}  // namespace tutti
