// Whole formulas over awkward layouts.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/harness.h"
#include "kernels/program.h"

namespace tutti::kernels {
namespace {

using enum Opcode;
using Shape = std::vector<int64_t>;

class ElementwiseTest : public KernelTest {
 protected:
  void seed(unsigned value) { random_.seed(value); }
  int below(size_t bound) { return static_cast<int>(random_() % bound); }

  template <typename T>
  std::vector<T> permutation(size_t size) {
    std::vector<T> result(size);
    std::iota(result.begin(), result.end(), 0);
    std::ranges::shuffle(result, random_);
    return result;
  }

  /// Dense, with its dimensions in a random order, and values between -2 and 2.
  at::Tensor random_tensor(const Shape& shape) {
    const at::Tensor tensor = at::empty_permuted(shape, permutation<int64_t>(shape.size()), at::kDouble);
    std::uniform_real_distribution value(-2.0, 2.0);
    std::generate_n(tensor.data_ptr<double>(), tensor.numel(), [&] { return value(random_); });
    return tensor.to(dtype());
  }

  Shape random_shape() {
    constexpr std::array kSizes = {1, 1, 2, 3, 5, 8, 17, 64, 300, 1100};
    Shape shape;
    int64_t elements = 1;
    for (int dims = below(7); dims > 0; --dims) {
      const int64_t size = kSizes.at(below(kSizes.size()));
      shape.push_back(elements * size <= 40000 ? size : 1);
      elements *= shape.back();
    }
    return shape;
  }

  /// A scalar, an array that lies as `output` does, or one that is broadcast, sliced and transposed at random.
  at::Tensor random_input(const at::Tensor& output) {
    const int kind = below(4);
    if (kind == 0) return random_tensor({});
    Shape shape = output.sizes().vec();
    if (kind == 1) return at::empty_like(output).copy_(random_tensor(shape));
    for (int64_t& size : shape) size = below(3) == 0 ? 1 : size;
    if (kind == 2 || shape.empty()) return random_tensor(shape);
    const int dim = below(shape.size());
    const int64_t step = 1 + below(2);
    shape[dim] = shape[dim] * step + 1;
    return random_tensor(shape).slice(dim, 1, shape[dim], step);
  }

  Formula random_formula(int inputs, int terms) {
    Formula formula{.inputs = inputs, .terms = {}, .outputs = {}};
    for (int value = inputs; value < inputs + terms; ++value) {
      auto opcode = static_cast<Opcode>(below(kOpcodes));
      // These would soon turn every value into NaN, which hides mistakes.
      if (opcode == kSqrt || opcode == kLog || opcode == kPow) opcode = kSub;
      formula.terms.push_back({opcode, {below(value), below(value), below(value)}});
    }
    const std::vector<int> order = permutation<int>(terms);
    for (int i = below(std::min(terms, 6)); i >= 0; --i) formula.outputs.push_back(inputs + order[i]);
    return formula;
  }

  /// Checks the bits against the terms run one at a time, each over fresh contiguous arrays.
  static void check(const Formula& formula, const std::vector<at::Tensor>& inputs,
                    const std::vector<at::Tensor>& outputs) {
    const at::IntArrayRef shape = outputs.front().sizes();
    std::vector<at::Tensor> values;
    values.reserve(inputs.size() + formula.terms.size());
    for (const at::Tensor& input : inputs) values.push_back(at::empty(shape, dtype()).copy_(input));
    for (const auto& [opcode, operands] : formula.terms) {
      values.push_back(at::empty(shape, dtype()));
      run({.inputs = 3, .terms = {{opcode, {0, 1, 2}}}, .outputs = {3}},
          {values[operands[0]], values[operands[1]], values[operands[2]]}, {values.back()});
    }
    run(formula, inputs, outputs);
    for (size_t i = 0; i < outputs.size(); ++i) EXPECT_TRUE(agree(outputs[i], values[formula.outputs[i]])) << i;
  }

  void check_random_loop(const Formula& formula) {
    const at::Tensor layout = random_tensor(random_shape());
    std::vector<at::Tensor> outputs(formula.outputs.size());
    for (at::Tensor& output : outputs) output = at::empty_like(layout).copy_(random_tensor(layout.sizes().vec()));
    std::vector<at::Tensor> inputs(formula.inputs);
    for (at::Tensor& input : inputs) input = below(3) == 0 ? outputs[below(outputs.size())] : random_input(layout);
    check(formula, inputs, outputs);
  }

 private:
  std::mt19937 random_;
};

TEST_P(ElementwiseTest, RandomLoopsGiveTheBitsOfOneTermAtATime) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  for (unsigned round = 0; round < 400 && !HasFailure(); ++round) {
    SCOPED_TRACE("seed " + std::to_string(round));
    seed(round);
    const bool is_long = round % 40 == 0;
    const int inputs = is_long ? 64 : 1 + below(6);
    check_random_loop(random_formula(inputs, is_long ? 100 : 1 + below(12)));
  }
  at::set_num_threads(threads);
}

TEST_P(ElementwiseTest, MoreLiveValuesThanFitOnTheStack) {
  constexpr int kLive = 400;
  Formula formula{.inputs = 1, .terms = {}, .outputs = {2 * kLive}};
  for (int i = 0; i < kLive; ++i) formula.terms.push_back({kAdd, {0, i, 0}});
  for (int i = 0; i < kLive; ++i) formula.terms.push_back({kSub, {kLive + i, 1 + i, 0}});
  check(formula, {random_tensor({100})}, {random_tensor({100})});
}

TEST_P(ElementwiseTest, TwoArraysCanSwapInPlace) {
  for (const Shape& shape : {Shape{}, Shape{1000}}) {
    const std::vector<at::Tensor> arrays = {random_tensor(shape), random_tensor(shape)};
    check({.inputs = 2, .terms = {{kCopy, {1}}, {kCopy, {0}}}, .outputs = {2, 3}}, arrays, arrays);
  }
}

TEST_P(ElementwiseTest, ChannelValuesMatchAtenInBothLayouts) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    for (const Shape& shape : {Shape{4, 3, 40, 40}, Shape{9, 50, 2, 2}}) {
      const at::Tensor images = random_tensor(shape).contiguous(format);
      const at::Tensor scale = random_tensor({1, shape[1], 1, 1});
      const at::Tensor result = at::empty_like(images);
      run({.inputs = 2, .terms = {{kMul, {0, 1}}}, .outputs = {2}}, {images, scale}, {result});
      EXPECT_TRUE(agree(result, images.mul(scale)));
    }
  }
}

TEST_P(ElementwiseTest, AnEmptyLoopWritesNothing) {
  const at::Tensor memory = random_tensor({1, 8});
  const at::Tensor before = memory.clone();
  const Shape shape = {0, 8};
  const Shape strides = {8, 1};
  const std::array arrays = {Array{memory.data_ptr(), strides.data()}};
  run_elementwise({.inputs = 1, .terms = {{kNeg, {0}}}, .outputs = {1}},
                  {dtype() == at::kDouble, shape, arrays, arrays}, isa());
  EXPECT_TRUE(agree(memory, before));
}

INSTANTIATE_TEST_SUITE_P(Kernels, ElementwiseTest, KernelTest::variants(), KernelTest::name);

TEST(ProgramTest, AChainNeedsOneRegisterAndNoCopy) {
  std::array<float, 4> data{};
  const Shape shape = {4};
  const int64_t adjacent = 1;
  const int64_t broadcast = 0;
  float scalar = 1;
  const std::array inputs = {Array{data.data(), &adjacent}, Array{&scalar, &broadcast}};
  Formula formula{.inputs = 2, .terms = {{kNeg, {1}}, {kAdd, {0, 2}}}, .outputs = {103}};
  for (int value = 3; value < 103; ++value) formula.terms.push_back({kMul, {value, 0}});

  const Program program(formula, {false, shape, inputs, std::span(inputs).first(1)}, tile_ops(best_isa(), false));
  EXPECT_EQ(program.registers, 1);
  EXPECT_EQ(program.steps.size(), formula.terms.size() - 1);  // the uniform term is not a step
}

}  // namespace
}  // namespace tutti::kernels
