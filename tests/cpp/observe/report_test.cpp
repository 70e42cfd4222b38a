#include "observe/report/report.h"

#include <gmock/gmock.h>

#include "observe/report/markup.h"

namespace tutti {
namespace {

using testing::HasSubstr;
using testing::Not;

/// Each node reads one of 2,000 parameters with long names, and takes a microsecond. One in the middle needs 1 GiB.
Observations long_step(int nodes, int devices) {
  constexpr int kParameters = 2000;
  const Type type{.shape = {4}};
  Plan plan;
  StepRecord step;
  plan.device_nodes.resize(devices);
  plan.forecast.devices.resize(devices);
  for (int i = 0; i < kParameters; ++i) {
    plan.program.inputs.push_back(plan.program.add_value(type));
    plan.input_shardings.push_back(Sharding::whole(i % devices));
    step.parameters.push_back({i, type, nullptr, std::string(300, 'm') + std::to_string(i) + ".weight"});
  }
  for (int n = 0; n < nodes; ++n) {
    const int device = n % devices;
    Node node{
        .op = n % 5 == 0 ? Op(OpKind::kTransfer) : Op("aten::mm"), .device = device, .work = Work::kMatmul, .flops = 1};
    node.set("from", int64_t{n / devices % devices});
    node.inputs = {n % kParameters};
    node.outputs = {plan.program.add_value(type)};
    plan.program.nodes.push_back(std::move(node));
    plan.steps.emplace_back().sender = n / devices % devices;
    plan.forecast.bytes_by_node.push_back(n == nodes / 2 ? 1 << 30 : n);
    step.seconds = static_cast<double>(plan.device_nodes[device].size() + 1) * 1e-6;
    step.spans.push_back({step.seconds - 1e-6, step.seconds});
    plan.device_nodes[device].push_back(n);
  }
  step.plan = std::make_shared<const Plan>(std::move(plan));
  return {.cluster = Cluster::of_cpus(devices), .step = std::move(step)};
}

TEST(Report, StaysSmallForAHugeStepAndKeepsItsPeak) {
  for (const int devices : {4, 64}) {
    const std::string page = report_page(long_step(100'000, devices));
    EXPECT_LT(page.size(), 500'000);
    EXPECT_THAT(page, HasSubstr("100,000"));
    EXPECT_THAT(page, HasSubstr(element("span", bytes_text(1 << 30), "n")));
    EXPECT_THAT(page, HasSubstr("m1999</code>"));
  }
}

TEST(Report, WaitingForDataHasARemedyOnlyIfItMatters) {
  Observations seen = long_step(10, 2);
  seen.history = {.steps = 100, .seconds = 10, .data_seconds = 0.5};
  EXPECT_THAT(report_page(seen), Not(HasSubstr("DataLoader")));
  seen.history.data_seconds = 4;
  EXPECT_THAT(report_page(seen), HasSubstr("40% of the training time"));
  EXPECT_THAT(report_page(seen), HasSubstr("DataLoader"));
}

TEST(Markup, WhatIsNotTextIsReplaced) {
  EXPECT_EQ(html_text("<é\n\xFF\xC0\xBC\xE2\x82"), "&#60;é������");
  EXPECT_EQ(json_text("\"\\\n🙂\xED\xA0\x80"), R"("\"\\\u000a🙂���")");
}

TEST(Markup, ALongNameIsCutBetweenCharacters) {
  std::string name = "a";
  for (int i = 0; i < 100; ++i) name += "層";
  EXPECT_THAT(html_name(name + "z"), HasSubstr("層…層"));
}

}  // namespace
}  // namespace tutti
