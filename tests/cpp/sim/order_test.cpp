#include <thread>
#include <vector>

#include "sim/fixture.h"

namespace tutti::sim {
namespace {

using Order = Sim;

TEST_F(Order, AMissingWaitIsNamedStickyAndCounted) {
  const Tensor x = filled(1, 1);
  const c10::Stream side = another(1);
  try {
    on(side, [&] { x.neg(); });
    FAIL();
  } catch (const c10::Error& error) {
    EXPECT_TRUE(error.msg().starts_with("sim: unordered read by aten::neg on stream " + std::to_string(side.id()) +
                                        " of sim:1: it does not wait for the write by aten::fill_.Scalar on stream 0"))
        << error.msg();
  }
  EXPECT_TRUE(throws("sim: unordered", [&] { filled(1, 0); }));
  EXPECT_TRUE(holds(filled(0, 2), 2));
  EXPECT_EQ(tutti_sim_violations(), 1);
  tutti_sim_reset();
  EXPECT_TRUE(holds(x, 1));
}

TEST_F(Order, WritesConflictWithReadsAndWrites) {
  const Tensor x = filled(0, 1);
  EXPECT_TRUE(is_unordered([&] { on(another(0), [&] { x.zero_(); }); }));
  x.neg();
  EXPECT_TRUE(is_unordered([&] { on(another(0), [&] { x.zero_(); }); }));
}

TEST_F(Order, ReadsDoNotConflictButEachHoldsUpAWrite) {
  const Tensor x = filled(0, 1);
  const c10::Stream side = another(0);
  order(current(0), side);
  on(side, [&] { x.neg(); });
  x.neg();
  EXPECT_TRUE(is_unordered([&] { x.zero_(); }));
}

TEST_F(Order, AnEventOrdersOnlyWhatCameBeforeIt) {
  const Tensor early = filled(0, 1);
  const c10::Event event = event_on(current(0));
  const Tensor late = filled(0, 2);
  const c10::Stream side = another(0);
  event.block(side);
  on(side, [&] { early.neg(); });
  EXPECT_TRUE(is_unordered([&] { on(side, [&] { late.neg(); }); }));
}

TEST_F(Order, WaitsAreTransitiveAcrossDevices) {
  const Tensor x = filled(0, 1);
  const c10::Stream side = another(0);
  order(current(0), current(1));
  order(current(1), side);
  on(side, [&] { EXPECT_TRUE(holds(x.add_(1), 2)); });
}

TEST_F(Order, OnlyATrueQueryTellsTheHost) {
  const Tensor x = filled(0, 1);
  EXPECT_FALSE(event_on(current(0)).query());
  EXPECT_TRUE(is_unordered([&] { on(another(0), [&] { x.neg(); }); }));

  x.add_(1);
  const c10::Event event = event_on(current(0));
  std::thread([&] { EXPECT_TRUE(poll(event)); }).join();
  EXPECT_TRUE(event.query());
  on(another(0), [&] { EXPECT_TRUE(holds(x, 2)); });
}

TEST_F(Order, StreamsCompleteLateToo) {
  const Tensor x = filled(0, 1);
  EXPECT_FALSE(current(0).query());
  current(0).query();
  EXPECT_TRUE(current(0).query());
  const c10::Stream side = another(0);
  on(side, [&] { x.add_(1); });
  backend().synchronizeDevice(0);
  EXPECT_TRUE(side.query());
  EXPECT_TRUE(holds(x, 2));
}

TEST_F(Order, ReadingAValueOrASizeSynchronizes) {
  const Tensor x = filled(0, 1);
  x[0].item();
  EXPECT_TRUE(current(0).query());
  x.nonzero();
  EXPECT_TRUE(current(0).query());
  x.neg();
  EXPECT_FALSE(current(0).query());
}

TEST_F(Order, DisjointPartsOfABlockAreIndependent) {
  const Tensor x = filled(0, 1);
  const c10::Stream side = another(0);
  order(current(0), side);
  on(side, [&] { x.slice(0, 0, 4).zero_(); });
  x.slice(0, 4, 8).zero_();
  EXPECT_TRUE(is_unordered([&] { x.slice(0, 3, 5).neg(); }));
}

TEST_F(Order, FreshMemoryMayStillBeInUseOnItsStream) {
  filled(0, 1);
  const Tensor recycled = at::empty({8}, at::device(device(0)));
  EXPECT_TRUE(is_unordered([&] { on(another(0), [&] { recycled.zero_(); }); }));
}

/// A tensor of the current stream that `side` is reading.
Tensor in_use_on(c10::Stream side) {
  Tensor x = filled(0, 1);
  order(current(0), side);
  on(side, [&] { x.neg(); });
  return x;
}

TEST_F(Order, AnEarlyFreeIsRaisedByTheNextCall) {
  in_use_on(another(0));
  EXPECT_EQ(tutti_sim_violations(), 1);
  EXPECT_TRUE(throws("sim: unordered free of a block of 32 bytes on sim:0", [] { filled(0, 1); }));
  EXPECT_TRUE(is_unordered([] { current(0).query(); }));
}

TEST_F(Order, AFreeMayFollowAWaitAQueryOrAnAnnouncement) {
  const c10::Stream side = another(0);
  Tensor x = in_use_on(side);
  order(side, current(0));
  x = in_use_on(side);
  EXPECT_TRUE(poll(event_on(side)));
  x = in_use_on(side);
  backend().recordDataPtrOnStream(x.storage().data_ptr(), side);
  x.reset();
  EXPECT_EQ(allocated(0), 0);
  EXPECT_EQ(tutti_sim_violations(), 0);

  in_use_on(side).record_stream(another(0));
  EXPECT_TRUE(is_unordered([] { filled(0, 1); }));
}

TEST_F(Order, AnEventKeepsToOneDevice) {
  c10::Event event = event_on(current(0));
  EXPECT_TRUE(throws("cannot be recorded", [&] { event.record(current(1)); }));
}

TEST_F(Order, ThreadsPassTensorsAroundARing) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 100;
  std::vector<Tensor> totals;
  totals.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) totals.push_back(filled(i, 0, 64));
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      const NoAutograd no_autograd;
      // Each thread shares its neighbour's default stream, and has a stream of its own for the host.
      const int next = (i + 1) % kThreads;
      const c10::Stream side = another(i);
      const Tensor host = pinned(0, 64);
      for (int round = 0; round < kRounds; ++round) {
        const Tensor sent = filled(i, 1, 64).mul(2);
        totals[next].add_(sent.to(device(next), at::kFloat, true));
        order(current(i), side);
        on(side, [&] { host.copy_(sent, true); });
        EXPECT_TRUE(poll(event_on(side)));
        EXPECT_TRUE(holds(host, 2));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Tensor& total : totals) EXPECT_TRUE(holds(total, 2 * kRounds));
}

}  // namespace
}  // namespace tutti::sim
