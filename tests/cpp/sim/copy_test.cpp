#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "sim/fixture.h"

namespace tutti::sim {
namespace {

using Copy = Sim;
using namespace std::chrono_literals;

void break_link(LinkFault::Kind kind, int64_t after_graphs = 0) {
  const LinkFault fault{kind, 1, 0, after_graphs};
  driver().set_link_faults(&fault, 1);
}

TEST_F(Copy, ADownloadIsPoisonUntilTheHostKnows) {
  const Tensor x = filled(0, 3);
  const Tensor host = pinned(0);
  host.copy_(x, true);
  x.zero_();
  const c10::Event event = event_on(current(0));
  EXPECT_FALSE(event.query());
  EXPECT_TRUE(is_poison(host));
  EXPECT_TRUE(poll(event));
  EXPECT_TRUE(holds(host, 3));
}

TEST_F(Copy, BlockingAndPageableCopiesSynchronize) {
  EXPECT_TRUE(holds(pinned(0).copy_(filled(0, 3)), 3));
  EXPECT_TRUE(holds(on_host(0).copy_(filled(0, 3), true), 3));
  EXPECT_TRUE(current(0).query());
  const Tensor x = filled(0, 1).copy_(on_host(2));
  EXPECT_TRUE(current(0).query());

  x.zero_();
  const c10::Event before = event_on(current(0));
  x.copy_(on_host(4), true);
  EXPECT_TRUE(before.query());
  EXPECT_FALSE(current(0).query());
  EXPECT_TRUE(holds(x, 4));
}

TEST_F(Copy, AnUploadMayOutliveItsSourceButNotSeeItChange) {
  const Tensor x = filled(0, 0).copy_(pinned(1), true);
  const Tensor reuse = pinned(2);
  EXPECT_TRUE(holds(x, 1));

  x.copy_(reuse, true);
  current(0).synchronize();
  reuse.fill_(3);
  x.copy_(reuse, true);
  reuse[7].fill_(4);
  EXPECT_TRUE(is_unordered([] { current(0).synchronize(); }));
}

TEST_F(Copy, EventsAloneCanOrderAPassageThroughTheHost) {
  const Tensor host = pinned(0);
  const Tensor to = filled(1, 0);
  for (int round = 1; round <= 3; ++round) {
    host.copy_(filled(0, round), true);
    order(current(0), current(1));
    to.slice(0, 2).copy_(host.slice(0, 2), true);
    order(current(1), current(0));
  }
  EXPECT_TRUE(holds(to.slice(0, 2), 3));

  host.copy_(filled(0, 4), true);
  EXPECT_TRUE(is_unordered([&] { to.copy_(host, true); }));
}

TEST_F(Copy, BetweenDevicesItIsABarrierForBothCurrentStreams) {
  const Tensor from = filled(0, 1);
  const Tensor to = filled(1, 2);
  const c10::Event before = event_on(current(1));
  to.copy_(from);
  EXPECT_FALSE(current(0).query());
  current(0).synchronize();
  EXPECT_TRUE(before.query());
  to.copy_(from.add_(1));
  EXPECT_TRUE(holds(to, 2));
}

TEST_F(Copy, CopyStreamsNeedTheirOwnWaits) {
  const Tensor from = filled(0, 1);
  const Tensor to = filled(1, 2);
  const c10::Stream out = another(0);
  const c10::Stream in = another(1);
  const auto copy = [&] { on(out, [&] { on(in, [&] { to.copy_(from, true); }); }); };
  order(current(1), in);
  EXPECT_TRUE(is_unordered(copy));

  to.zero_();
  EXPECT_TRUE(is_unordered(copy));

  copy();
  EXPECT_TRUE(is_unordered([&] { to.neg(); }));

  order(current(0), out);
  copy();
  order(in, current(1));
  EXPECT_TRUE(holds(to, 1));
}

TEST_F(Copy, OnlyAPlainMemcpyGoesUnstaged) {
  const Tensor values = on_host(1).cumsum(0).view({2, 4});
  const Tensor x = values.to(device(0));
  const auto staged = [&](const Tensor& to, const Tensor& from, const Tensor& expected) {
    const int64_t copies = tutti_sim_copies();
    const int64_t before = tutti_sim_staged_copies();
    to.copy_(from);
    EXPECT_EQ(tutti_sim_copies(), copies + 1);
    const int64_t count = tutti_sim_staged_copies() - before;
    EXPECT_TRUE(to.cpu().equal(expected));
    return count;
  };
  for (const c10::Device target : {device(1), c10::Device(c10::kCPU)}) {
    const auto empty = [&](at::IntArrayRef sizes) { return at::empty(sizes, at::device(target)); };
    EXPECT_EQ(staged(empty({2, 4}).t(), x.t(), values.t()), 0);
    EXPECT_EQ(staged(empty({4, 2}), x.t(), values.t()), 1);
    EXPECT_EQ(staged(empty({2, 8}).slice(1, 0, 4), x, values), 1);
    EXPECT_EQ(staged(empty({2, 4}), x[0], values[0].expand({2, 4})), 1);
    EXPECT_EQ(staged(empty({2, 4}).to(at::kDouble), x, values.to(at::kDouble)), 1);
  }
  driver().set_capacity(0, allocated(0));
  EXPECT_TRUE(throws<c10::OutOfMemoryError>("sim:0", [&] { on_host(0).view({4, 2}).copy_(x.t()); }));
}

TEST_F(Copy, ALinkOfZerosHurtsOneDirectionFromItsGraphOn) {
  break_link(LinkFault::Kind::kZeros, 1);
  EXPECT_TRUE(holds(filled(1, 1).to(device(0)), 1));
  driver().count_graph();
  EXPECT_TRUE(holds(filled(1, 1).to(device(0)), 0));
  EXPECT_TRUE(holds(filled(0, 1).to(device(1)), 1));
  EXPECT_TRUE(holds(filled(1, 1).cpu().to(device(0)), 1));
}

TEST_F(Copy, APartialLinkCutsLargeCopies) {
  break_link(LinkFault::Kind::kPartial);
  EXPECT_TRUE(holds(filled(1, 1, 1024).to(device(0)), 1));
  const Tensor large = filled(0, 7, 2048).copy_(filled(1, 1, 2048));
  EXPECT_TRUE(holds(large.slice(0, 0, 1024), 1));
  EXPECT_TRUE(holds(large.slice(0, 1024), 7));
}

TEST_F(Copy, AStallHoldsAllThatFollowsItUntilAReset) {
  break_link(LinkFault::Kind::kStall);
  const Tensor from = filled(1, 1);
  const c10::Event before = event_on(current(1));
  const Tensor to = from.to(device(0));
  EXPECT_TRUE(poll(before));
  EXPECT_FALSE(poll(event_on(current(1))));
  EXPECT_FALSE(poll(event_on(current(0))));
  on(another(0), [] { EXPECT_TRUE(holds(filled(0, 2), 2)); });

  std::atomic<bool> returned = false;
  std::thread reader([&] {
    const NoAutograd no_autograd;
    EXPECT_TRUE(holds(to, 1));
    returned = true;
  });
  std::this_thread::sleep_for(50ms);
  EXPECT_FALSE(returned);
  tutti_sim_reset();
  reader.join();
}

TEST_F(Copy, AProcessExitsWithAThreadAsleepOnAStall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto stall_and_exit = [] {
    break_link(LinkFault::Kind::kStall);
    static const Tensor kStuck = filled(1, 1).to(device(0));
    std::thread([] { current(0).synchronize(); }).detach();
    std::this_thread::sleep_for(20ms);
    std::exit(3);
  };
  EXPECT_EXIT(stall_and_exit(), testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace tutti::sim
