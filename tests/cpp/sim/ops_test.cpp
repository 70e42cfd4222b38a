#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_add_relu.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/add.h>
#include <ATen/ops/binary_cross_entropy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/tril_indices.h>
#include <ATen/ops/view_as_complex.h>
#include <torch/library.h>

#include <vector>

#include "sim/fixture.h"

namespace tutti::sim {
namespace {

using Ops = Sim;
using Errors = Sim;
using Tensors = std::vector<Tensor>;

Tensor random(at::IntArrayRef sizes) {
  static const at::Generator kGenerator = at::detail::createCPUGenerator(7);
  return at::empty(sizes).uniform_(0.1, 0.9, kGenerator);
}

Tensor index(int64_t value, c10::Device where = device(0)) {
  return at::empty({2}, at::dtype(at::kLong).device(where)).fill_(value);
}

template <class... Parts>
Tensors all(const std::tuple<Parts...>& results) {
  return std::apply([](const auto&... parts) { return Tensors{parts...}; }, results);
}

/// Compares the results, and the inputs afterwards, with the CPU's. Returns the number of launches.
int64_t compare(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& op) {
  Tensors on_sim;
  for (const Tensor& input : inputs) on_sim.push_back(input.to(device(2)));
  const int64_t before = tutti_sim_kernels();
  Tensors actual = op(on_sim);
  const int64_t launches = tutti_sim_kernels() - before;
  Tensors expected = op(inputs);
  actual.insert(actual.end(), on_sim.begin(), on_sim.end());
  expected.insert(expected.end(), inputs.begin(), inputs.end());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(actual[i].device(), device(2)) << i;
    EXPECT_EQ(actual[i].strides(), expected[i].strides()) << i;
    EXPECT_EQ(actual[i].dtype(), expected[i].dtype()) << i;
    EXPECT_TRUE(actual[i].cpu().equal(expected[i])) << i;
  }
  return launches;
}

TEST_F(Ops, MatchTheCpu) {
  compare({random({3, 4}), random({4, 3}), index(1, c10::kCPU)}, [](const Tensors& x) {
    const Tensor complex = at::view_as_complex(x[0].view({3, 2, 2}));
    return Tensors{x[1].t() + 2,
                   x[0].mm(x[1]),
                   x[0].t().abs(),
                   x[0].sum(),
                   x[0].softmax(1),
                   x[0].to(at::kHalf),
                   x[0].index({x[2]}),
                   x[0].masked_select(x[0] > 0.5),
                   std::get<1>(x[0].sort(1)),
                   at::cat({x[0], x[1].t()}),
                   complex.conj().mm(complex.t()),
                   complex.conj().resolve_conj(),
                   at::tril_indices(3, 3, 0, x[2].options()),
                   x[0].slice(0, 0, 0).exp()};
  });
}

TEST_F(Ops, WriteInPlaceAndResizeOutputs) {
  compare({random({3, 4}), random({0}), random({3}), random({3})}, [](const Tensors& x) {
    Tensor out = x[1];
    EXPECT_TRUE(at::add_out(out, x[0].t(), x[2]).is_same(x[1]));
    x[0][1].mul_(x[0][2]);
    return all(at::native_batch_norm(x[0].t(), {}, {}, x[2], x[3], true, 0.1, 1e-5));
  });
  const Tensor x = filled(0, 1);
  EXPECT_TRUE(throws("single memory location", [&] { x.slice(0, 1).add_(x.slice(0, 0, 7)); }));
}

TEST_F(Ops, ThatCudaRunsWholeAreOneLaunch) {
  const auto launches = [](const std::function<Tensors(const Tensors&)>& op) {
    return compare({random({2, 4, 5, 5}).contiguous(at::MemoryFormat::ChannelsLast), random({4, 4, 3, 3})}, op);
  };
  const std::vector<int64_t> one{1, 1};
  const std::vector<int64_t> zero{0, 0};
  EXPECT_EQ(1,
            launches([&](auto& x) { return Tensors{at::convolution(x[0], x[1], {}, one, one, one, false, zero, 1)}; }));
  EXPECT_EQ(1, launches([&](auto& x) {
              return all(
                  at::convolution_backward(x[0], x[0], x[1], {{4}}, one, one, one, false, zero, 1, {true, true, true}));
            }));
  EXPECT_EQ(1, launches([](auto& x) { return all(at::native_layer_norm(x[1], {3}, {}, {}, 1e-5)); }));
  EXPECT_EQ(1, launches([](auto& x) { return all(at::native_group_norm(x[1], {}, {}, 4, 4, 9, 2, 1e-5)); }));
  EXPECT_EQ(1, launches([](auto& x) { return at::_foreach_norm(x); }));
  EXPECT_EQ(1, launches([](auto& x) {
              at::_foreach_add_(x, x, 2);
              return Tensors{};
            }));
  EXPECT_EQ(1, launches([](auto& x) { return Tensors{x[0] + x[0]}; }));
  const std::string names = '\n' + std::string(tutti_sim_ops()) + '\n';
  for (const char* name : {"\naten::add.Tensor\n", "\naten::_foreach_add_.List\n", "\naten::empty_strided\n"}) {
    EXPECT_NE(names.find(name), std::string::npos) << name;
  }
}

TEST_F(Ops, RunningStatisticsAreWrittenThoughTheSchemaHidesIt) {
  const Tensor x = filled(0, 1).view({2, 4});
  const Tensor mean = filled(0, 0, 4);
  const Tensor variance = filled(0, 1, 4);
  const c10::Stream side = another(0);
  order(current(0), side);
  at::native_batch_norm(x, {}, {}, mean, variance, false, 0.1, 1e-5);
  on(side, [&] { mean.neg(); });
  EXPECT_TRUE(is_unordered([&] { at::native_batch_norm(x, {}, {}, mean, variance, true, 0.1, 1e-5); }));
}

TEST_F(Ops, DoNotMixDevices) {
  const Tensor x = filled(0, 1);
  const Tensor scalar = on_host(2)[0];
  EXPECT_TRUE(throws("two devices, sim:0 and sim:1", [&] { x + filled(1, 1); }));
  EXPECT_TRUE(throws("same device", [&] { x + filled(1, 1)[0]; }));
  EXPECT_TRUE(throws("same device", [&] { on_host(1) + x; }));
  EXPECT_TRUE(throws("same device", [&] { scalar.add_(x[0]); }));
  EXPECT_TRUE(throws("same device", [&] { at::cat({x, on_host(1)}); }));
  EXPECT_TRUE(throws("same device", [&] { x.index_select(0, index(0, c10::kCPU)); }));
  EXPECT_TRUE(holds(x * scalar, 2));
  EXPECT_TRUE(holds(scalar - x, 1));
  EXPECT_TRUE(holds(x.index({index(0, c10::kCPU)}), 1));
}

TEST_F(Ops, ThatCudaLacksAreRefused) {
  const Tensor x = filled(0, 1);
  EXPECT_TRUE(throws<c10::NotImplementedError>("'Long'", [] { index(1).view({1, 2}).mm(index(1).view({2, 1})); }));
  EXPECT_TRUE(holds(at::_add_relu(x, x), 2));

  // This program doesn't load CUDA's kernels, so two stand for them.
  torch::Library cuda(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  cuda.impl("empty.memory_format", torch::CppFunction::makeFallthrough());
  cuda.impl("relu", torch::CppFunction::makeFallthrough());
  EXPECT_TRUE(holds(x.relu(), 1));
  EXPECT_TRUE(throws<c10::NotImplementedError>("no CUDA kernel", [&] { at::_add_relu(x, x); }));
}

constexpr const char* kAssert = "device-side assert triggered";

TEST_F(Errors, BadValuesFailLateAndForGood) {
  const Tensor x = filled(0, 2).view({2, 4});
  const std::vector<std::function<Tensor()>> ops = {
      [&] { return x.index_select(1, index(4)); },
      [&] { return x.index({index(-3)}); },
      [&] { return x.clone().index_add_(0, index(2), x); },
      [&] { return std::get<0>(at::nll_loss_forward(x, index(4), {}, 1, -100)); },
      [&] { return at::binary_cross_entropy(x, x / 2); },
      [&] { return x.neg().multinomial(2, true); },
  };
  for (const auto& op : ops) {
    const Tensor result = op();
    EXPECT_GT(result.numel(), 0);
    EXPECT_TRUE(is_poison(result));
    EXPECT_TRUE(throws(kAssert, [] { event_on(current(0)).query(); }));
    EXPECT_TRUE(throws(kAssert, [] { on(another(0), [] { filled(0, 1); }); }));
    EXPECT_TRUE(throws(kAssert, [&] { x.cpu(); }));
    EXPECT_TRUE(holds(filled(1, 1), 1));
    tutti_sim_reset();
  }
}

TEST_F(Errors, ALateErrorReachesLaterLaunchesAndDevicesThatWait) {
  const Tensor x = filled(0, 1);
  tutti_sim_inject(kLateError, 1);
  EXPECT_TRUE(is_poison(x.add_(1)));
  const Tensor sent = x.to(device(1));
  EXPECT_TRUE(throws(kAssert, [&] { sent.cpu(); }));
  x.neg();
  EXPECT_TRUE(throws(kAssert, [&] { x.neg(); }));
}

TEST_F(Errors, BadShapesAndTypesThrowAtOnceAndDoNoHarm) {
  const Tensor x = filled(0, 1);
  EXPECT_TRUE(throws("must match", [&] { x + filled(0, 1, 3); }));
  EXPECT_TRUE(throws("Dimension out of range", [&] { x.index_select(3, index(9)); }));
  EXPECT_TRUE(throws("int", [&] { x.index_select(0, x); }));
  EXPECT_TRUE(holds(x, 1));
}

TEST_F(Errors, IntegerDivisionByZeroIsSilent) {
  const Tensor divisor = index(2);
  divisor[1].zero_();
  EXPECT_EQ(index(9).div_(divisor, "floor")[0].item<int64_t>(), 4);
  EXPECT_EQ(index(9).remainder(divisor)[0].item<int64_t>(), 1);
  EXPECT_EQ(index(9).to(at::kInt)[0].fmod(0).cpu().scalar_type(), at::kInt);
  EXPECT_TRUE(index(9).div(divisor)[1].isinf().item<bool>());
}

TEST_F(Errors, AnInjectedLaunchFailureHitsTheNthKernelOnce) {
  const Tensor x = filled(0, 1);
  tutti_sim_inject(kLaunchError, 2);
  x.add_(1).cpu();
  EXPECT_TRUE(throws("injected", [&] { x.add_(1); }));
  EXPECT_TRUE(holds(x.add_(1), 3));
}

TEST_F(Errors, AnInjectedStallCountsKernelsAndCopies) {
  const Tensor x = filled(0, 1);
  tutti_sim_inject(kStall, 2);
  EXPECT_TRUE(holds(x, 1));
  x.add_(1);
  const Tensor host = pinned(0).copy_(x, true);
  const c10::Event event = event_on(current(0));
  EXPECT_FALSE(poll(event));
  tutti_sim_inject(kLateError, 1);
  tutti_sim_reset();
  EXPECT_EQ(tutti_sim_injection_pending(), 0);
  EXPECT_TRUE(event.query());
  EXPECT_TRUE(holds(host, 2));
}

}  // namespace
}  // namespace tutti::sim
