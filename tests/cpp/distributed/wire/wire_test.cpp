// What crosses between machines: that it arrives unchanged, and that no bytes get past the checks to do harm.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>

#include "distributed/wire/samples.h"
#include "ir/collective.h"
#include "ir/loop.h"

namespace tutti::wire {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::array kStrategies{Strategy::kSingle, Strategy::kData, Strategy::kPipeline, Strategy::kTensor};

TEST(Codec, APlanArrivesAsItLeft) {
  for (const Strategy strategy : kStrategies) {
    const MachinePlan sent = sample_plan(strategy);
    const auto came = decode<MachinePlan>(encode(sent));
    EXPECT_EQ(to_text(came.plan.program), to_text(sent.plan.program));
    EXPECT_EQ(came.plan.program.values, sent.plan.program.values);
    EXPECT_EQ(came.plan.input_shardings, sent.plan.input_shardings);
    EXPECT_EQ(came.plan.device_nodes, sent.plan.device_nodes);
    EXPECT_EQ(validate(came, sample_pool(), 1), validate(sent, sample_pool(), 1));
  }
}

TEST(Codec, NumbersKeepTheirKindAndValue) {
  const std::vector<Number> numbers{true, INT64_MIN, INT64_MAX, UINT64_MAX, 1e-310, std::complex(1.5, -2.0)};
  for (const Number& number : numbers) {
    const auto came = decode<Command>(encode(Command{RunRequest{.numbers = {{0, number}}}}));
    EXPECT_EQ(std::get<RunRequest>(came.body).numbers.at(0).value, number);
  }
}

TEST(Codec, AMessageThatIsCutShortOrGoesOnIsMalformed) {
  for (const std::string& whole : sample_commands()) {
    EXPECT_EQ(fate_of(whole), Fate::kAccepted);
    EXPECT_EQ(fate_of(whole + '\0'), Fate::kMalformed);
    for (size_t length = 0; length < whole.size(); length += 1 + whole.size() / 50)
      EXPECT_EQ(fate_of(whole.substr(0, length)), Fate::kMalformed) << length;
  }
}

TEST(Codec, AShortMessageCannotAskForMuchMemory) {
  // A plan with no values and 4,096 nodes, and then a byte for each.
  const std::string bytes = std::string("\x00\x80\x40", 3) + std::string(4096, '\0');
  EXPECT_THAT([&] { decode<MachinePlan>(bytes); }, ThrowsMessage<Error>(HasSubstr("too much memory")));
}

TEST(Codec, ChainsDoNotNest) {
  Node node{OpKind::kChain};
  for (int depth = 0; depth < 2; ++depth) {
    Chain chain;
    chain.links.push_back({node});
    node.set("body", std::make_shared<const Chain>(chain));
  }
  MachinePlan own;
  own.plan.program.nodes.push_back(node);
  EXPECT_THAT([&] { decode<MachinePlan>(encode(own)); }, ThrowsMessage<Error>(HasSubstr("nested too deeply")));
}

TEST(Codec, RandomDamageIsRefusedOrHarmless) {
  const std::vector<std::string> samples = sample_commands();
  std::mt19937_64 random(1);
  std::map<Fate, int> fates;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string bytes = samples[random() % samples.size()];
    for (uint64_t edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
      const size_t at = random() % bytes.size();
      const uint64_t kind = random() % 8;
      if (kind == 0) bytes.erase(at, 1 + random() % 4);
      if (kind == 1) bytes.insert(at, 1 + random() % 10, static_cast<char>(random()));
      if (kind == 2) bytes[at] = static_cast<char>(random());
      if (kind > 2) bytes[at] = static_cast<char>(bytes[at] ^ (2 << random() % 5));
    }
    ASSERT_NO_THROW(++fates[fate_of(bytes)]) << "trial " << trial;
  }
  for (const Fate fate : {Fate::kMalformed, Fate::kRefused, Fate::kAccepted}) EXPECT_GT(fates[fate], 50);
}

/// The first node of this op that runs on a worker.
int find_node(const Plan& plan, const Op& op) {
  const auto is_it = [&](const Node& node) { return node.op == op && node.device > 0; };
  return static_cast<int>(std::ranges::find_if(plan.program.nodes, is_it) - plan.program.nodes.begin());
}

TEST(Validate, NamesWhatIsWrongWithAPlan) {
  const auto node = [](Plan& plan, const Op& op) -> Node& { return plan.program.nodes.at(find_node(plan, op)); };
  const auto step = [](Plan& plan, const Op& op) -> Step& { return plan.steps.at(find_node(plan, op)); };
  const auto body = [&](Plan& plan) -> Fusion& {
    return std::get<Fusion>(node(plan, OpKind::kFused).args.at(0).value);
  };
  const std::vector<std::pair<const char*, std::function<void(Plan&)>>> faults{
      {"may not run on another machine", [&](Plan& p) { node(p, "aten::mm").op = "aten::from_file"; }},
      {"may not run on another machine", [&](Plan& p) { node(p, "aten::mm").op = "mine::mm"; }},
      {"is unknown", [&](Plan& p) { node(p, "aten::mm").inputs[0] = 1 << 20; }},
      {"names no operand", [&](Plan& p) { node(p, "aten::mm").set("self", Operand{-2}); }},
      {"names no device", [&](Plan& p) { node(p, "aten::mm").device = 3; }},
      {"streams do not match", [&](Plan& p) { std::swap(p.device_nodes[1][0], p.device_nodes[1][1]); }},
      {"would wait for ever",
       [&](Plan& p) { step(p, OpKind::kFused).events = {static_cast<int>(p.steps.size()) - 1}; }},
      {"does not wait", [&](Plan& p) { std::ranges::for_each(p.steps, [](Step& each) { each.waits.clear(); }); }},
      {"names no link", [&](Plan& p) { step(p, OpKind::kTransfer).sender = 7; }},
      {"lacks its argument", [&](Plan& p) { node(p, OpKind::kNarrow).set("begin", 0.5); }},
      {"reads a later one", [&](Plan& p) { body(p).formula.terms[0].operands[0] = 999; }},
      {"unknown term", [&](Plan& p) { body(p).formula.terms[0].opcode = Opcode{200}; }},
      {"unlike", [&](Plan& p) { p.program.values[node(p, OpKind::kFused).outputs[0]].shape = {1000, 7}; }},
      {"out of range", [&](Plan& p) { p.program.values[0].shape = {INT64_MAX, 4}; }},
      {"no permutation", [&](Plan& p) { p.program.values[0] = {DType::kFloat, {2, 2}, {1, 1}}; }},
      {"shardings do not match", [&](Plan& p) { p.output_shardings.pop_back(); }},
  };
  const MachinePlan sound = sample_plan(Strategy::kData);
  for (const auto& [complaint, damage] : faults) {
    MachinePlan own = sound;
    damage(own.plan);
    EXPECT_THAT([&] { validate(own, sample_pool(), 1); }, ThrowsMessage<Error>(HasSubstr(complaint)));
  }
}

TEST(Validate, KeepsCopiesWithinTheirTensors) {
  const auto with_copy = [](MachinePlan& own, void (*damage)(Pulls::Copy&)) {
    Node& node = own.plan.program.nodes.at(find_node(own.plan, OpKind::kCollective));
    Pulls pulls = body_of<Pulls>(node);
    damage(pulls.copies.at(0));
    node.set("body", std::make_shared<const Pulls>(pulls));
  };
  const std::vector<std::pair<const char*, std::function<void(MachinePlan&)>>> faults{
      {"reaches outside", [&](MachinePlan& p) { with_copy(p, [](Pulls::Copy& copy) { copy.target = 1 << 20; }); }},
      {"reaches outside",
       [&](MachinePlan& p) { with_copy(p, [](Pulls::Copy& copy) { copy = {copy.from, 0, 0, 1, 999, 1, 1}; }); }},
      {"on another device", [&](MachinePlan& p) { with_copy(p, [](Pulls::Copy& copy) { copy.from = 0; }); }},
      {"reach outside", [](MachinePlan& p) { p.routes.legs.at(0).messages.at(0).bytes = 1 << 20; }},
      {"name no link", [](MachinePlan& p) { p.routes.legs.at(0).messages.at(0).peer = 3; }},
      {"name no device", [](MachinePlan& p) { p.routes.legs.at(0).device = 0; }},
      {"without a source", [](MachinePlan& p) { p.routes = {}; }},
      {"has not been sent", [](MachinePlan& p) { p.routes.releases.at(0).leg = -1; }},
  };
  const MachinePlan sound = sample_plan(Strategy::kData, sample_gpus());
  for (const auto& [complaint, damage] : faults) {
    MachinePlan own = sound;
    damage(own);
    EXPECT_THAT([&] { validate(own, sample_gpus(), 1); }, ThrowsMessage<Error>(HasSubstr(complaint)));
  }
}

TEST(Validate, KeepsAGeneratedKernelWithinItsTensors) {
  const auto first_load = [](Loop& loop) -> TypedTerm& {
    return *std::ranges::find(loop.terms, Opcode::kLoad, &TypedTerm::opcode);
  };
  const std::vector<std::pair<const char*, std::function<void(Loop&)>>> faults{
      {"reaches outside", [&](Loop& loop) { loop.sizes.back() *= 2; }},
      {"reaches outside", [&](Loop& loop) { loop.stores[0].access.strides[0] = INT64_MAX; }},
      {"starts outside", [&](Loop& loop) { first_load(loop).access.offset = -1; }},
      {"names no tensor", [&](Loop& loop) { first_load(loop).index = 99; }},
      {"names no tensor", [&](Loop& loop) { first_load(loop).dtype = DType::kDouble; }},
      {"unknown term", [&](Loop& loop) { loop.terms[0].opcode = Opcode{200}; }},
      {"reads a later one", [&](Loop& loop) { loop.terms[0].opcode = Opcode::kNeg; }},
      {"stores no term", [&](Loop& loop) { loop.stores[0].term = -1; }},
      {"wrong size", [&](Loop& loop) { loop.outer = 50; }},
  };
  const MachinePlan sound = sample_plan(Strategy::kData);
  for (const auto& [complaint, damage] : faults) {
    MachinePlan own = sound;
    Plan& plan = own.plan;
    Node& node = *std::ranges::find_if(
        plan.program.nodes, [](const Node& each) { return each.op == OpKind::kGenerated && !each.inputs.empty(); });
    LoopTable table{loops_in(node)};
    damage(table.loops.front());
    node.set("body", std::make_shared<const LoopTable>(table));
    EXPECT_THAT([&] { validate(own, sample_pool(), 1); }, ThrowsMessage<Error>(HasSubstr(complaint)));
  }
}

TEST(Validate, RefusesOpsThatTouchFilesOrAreNotPyTorchs) {
  for (const char* op : {"aten::from_file", "aten::from_file.out", "aten::save", "aten::_print", "prim::PythonOp", ""})
    EXPECT_FALSE(may_run_on_worker(op)) << op;
  for (const char* op : {"aten::add.Tensor", "aten::native_batch_norm", "aten::mm.overload_file", "tutti::fused"})
    EXPECT_TRUE(may_run_on_worker(op)) << op;
}

TEST(Validate, ARunMustBringWhatItsPlanNeeds) {
  const Plan plan = sample_plan(Strategy::kData).plan;
  const size_t inputs = plan.input_shardings.size();
  RunRequest request{.numbers = {{1, 0.5}},
                     .inputs = Ints(inputs),
                     .given = std::vector<bool>(inputs),
                     .spared = std::vector<bool>(inputs),
                     .first_output = 1};
  EXPECT_NO_THROW(validate(request, plan, 1, 2));
  EXPECT_THROW(validate(request, plan, 1, 3), Error);
  EXPECT_THROW(validate(request, plan, 0, 0), Error);
  request.inputs.pop_back();
  EXPECT_THROW(validate(request, plan, 1, 2), Error);
}

/// By tag: the sender, the receiver and the size.
std::map<int, std::tuple<int, int, int64_t>> messages_of(const Routes& routes) {
  std::map<int, std::tuple<int, int, int64_t>> found;
  for (const Routes::Leg& leg : routes.legs) {
    for (const auto [peer, sends, offset, bytes, tag] : leg.messages)
      EXPECT_TRUE(found.try_emplace(tag, sends ? leg.device : peer, sends ? peer : leg.device, bytes).second);
  }
  return found;
}

TEST(Routes, WhatOneMachineSendsTheOtherReceives) {
  for (const Cluster& cluster : {sample_pool(), sample_gpus()}) {
    for (const Strategy strategy : kStrategies) {
      const Plan plan = whole_plan(strategy, cluster);
      Divider divider(plan, cluster);
      const MachinePlan first = divider.take(0);
      const MachinePlan second = divider.take(1);
      EXPECT_EQ(messages_of(first.routes), messages_of(second.routes));
      EXPECT_EQ(first.routes.legs.empty(), strategy == Strategy::kSingle);
      EXPECT_EQ(first.routes.ranks.size(), strategy == Strategy::kSingle ? 1 : 2);
      EXPECT_EQ(first.plan.steps.size() + second.plan.steps.size(), plan.steps.size());
    }
  }
}

TEST(Routes, OnlyDevicesOnOneRailShareACollective) {
  int collectives = 0;
  for (const Routes::Leg& leg : sample_plan(Strategy::kData, sample_gpus()).routes.legs) {
    if (leg.members.empty()) continue;
    EXPECT_THAT(leg.members, testing::ElementsAre(leg.device - 2, leg.device));
    ++collectives;
  }
  EXPECT_GT(collectives, 0);
}

TEST(Routes, NoMachineVotesOnTheUpdateBeforeItsMatmulsAreDone) {
  const Plan plan = whole_plan(Strategy::kData);
  const Cluster cluster = sample_pool();
  const Routes routes = Divider(plan, cluster).take(0).routes;
  ASSERT_FALSE(routes.consensuses.empty());
  for (int device = 0; device < 3; ++device) {
    const std::vector<int>& stream = plan.device_nodes[device];
    for (size_t step = routes.consensuses.back().counts[device]; step < stream.size(); ++step)
      EXPECT_FALSE(is_compute_bound(plan.program.nodes[stream[step]].work));
  }
}

Cluster two_machines(double bytes_per_second) {
  Cluster cluster = Cluster::of_cpus(2);
  cluster.shared_memory = false;
  cluster.devices[1].rank = 1;
  for (const auto& [from, to] : {std::pair{kHost, 1}, {0, 1}, {1, 0}})
    cluster.link(from, to) = {bytes_per_second, 5e-5};
  return cluster;
}

TEST(Search, PrefersAPipelineToSendingAllGradientsOverASlowNetwork) {
  const SyntheticStep step({.blocks = 8, .rows = 1024, .width = 512});
  EXPECT_NE(Planner().plan(step.on(two_machines(1e10))).strategy, Strategy::kPipeline);
  EXPECT_EQ(Planner().plan(step.on(two_machines(3e7))).strategy, Strategy::kPipeline);
}

}  // namespace
}  // namespace tutti::wire
