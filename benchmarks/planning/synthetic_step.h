// A training step as the recorder would hand it to the planner, made without PyTorch or any device.
#pragma once

#include <array>
#include <vector>

#include "plan/plan.h"
#include "rules/rewriter.h"

namespace tutti {

/// Residual blocks of a layer norm and two linear layers, a squared error, and Adam. A block is 66 ops.
class SyntheticStep {
 public:
  struct Sizes {
    int blocks = 4;
    int64_t rows = 512;
    int64_t width = 1024;
  };

  /// Everything starts on the host.
  explicit SyntheticStep(const Sizes& sizes) : rows_(sizes.rows), width_(sizes.width) {
    const Value data = input({rows_, width_}, {.donated = true});
    std::vector<Block> blocks(sizes.blocks);
    Value x = data;
    for (Block& block : blocks) x = forward(block, x);
    origin().layer++;
    const Value error = pen_.binary("aten::sub.Tensor", x, data);
    problem_.graph.outputs.push_back(pen_.unary("aten::mean", pen_.binary("aten::mul.Tensor", error, error)).id);
    problem_.replaces.push_back(-1);
    origin().backward = true;
    Value gradient = pen_.divide(error, static_cast<double>(rows_ * width_));
    for (size_t i = blocks.size(); i-- > 0;) gradient = backward(blocks[i], gradient);
    origin() = {};
    for (const Weight& weight : weights_) update(weight);
    drop_dead_nodes(problem_.graph);
  }

  Problem on(Cluster cluster, Strategy strategy = Strategy::kAuto) const {
    Problem problem = problem_;
    problem.cluster = std::move(cluster);
    problem.strategy = strategy;
    return problem;
  }

 private:
  using Value = Rewriter::Value;

  struct Weight {
    Value value;
    int input;
    Value gradient{};
  };

  struct Block {
    /// The norm's scale and shift, and each linear layer's weight and bias, from here on.
    size_t weights;
    int64_t layer;
    Value x, mean, deviation, normed, hidden;
  };

  Origin& origin() { return template_.origin; }

  Value input(Shape shape, Problem::Input facts) {
    facts.sharding = Sharding::whole(kHost);
    problem_.inputs.push_back(facts);
    return {problem_.graph.inputs.emplace_back(problem_.graph.add_value({DType::kFloat, std::move(shape)}))};
  }

  Value weight(const Block& block, size_t index) const { return weights_[block.weights + index].value; }

  Value transposed(Value matrix) {
    const Value view = pen_.call(OpKind::kPermute, {{"self", matrix}, {"dims", Ints{1, 0}}});
    problem_.graph.values[view.id].order = {1, 0};
    return view;
  }

  Value times(Value a, Value b) { return pen_.call("aten::mm", {{"self", a}, {"mat2", b}}); }

  Value forward(Block& block, Value x) {
    block.weights = weights_.size();
    const int64_t inner = 4 * width_;
    for (const Shape& shape :
         std::array<Shape, 6>{{{width_}, {width_}, {inner, width_}, {inner}, {width_, inner}, {width_}}}) {
      const int index = static_cast<int>(problem_.inputs.size());
      weights_.push_back({input(shape, {.donated = true, .parameter = true}), index});
    }
    const auto linear = [&](Value in, size_t first) {
      origin().layer++;
      return pen_.call("aten::addmm",
                       {{"self", weight(block, first + 1)}, {"mat1", in}, {"mat2", transposed(weight(block, first))}});
    };
    block.layer = ++origin().layer;
    const auto norm = pen_.call_all(
        "aten::native_layer_norm",
        {{"input", x}, {"normalized_shape", Ints{width_}}, {"weight", weight(block, 0)}, {"bias", weight(block, 1)}});
    block.x = x;
    block.normed = norm[0];
    block.mean = norm[1];
    block.deviation = norm[2];
    block.hidden = pen_.unary("aten::relu", linear(block.normed, 2));
    return pen_.binary("aten::add.Tensor", x, linear(block.hidden, 4));
  }

  Value backward(const Block& block, Value gradient) {
    const auto linear = [&](Value out, Value in, size_t first) {
      origin().layer = block.layer + static_cast<int64_t>(first) / 2;
      const Value result = times(out, weight(block, first));
      weights_[block.weights + first].gradient = times(transposed(out), in);
      weights_[block.weights + first + 1].gradient =
          pen_.call("aten::sum.dim_IntList", {{"self", out}, {"dim", Ints{0}}});
      return result;
    };
    const Value hidden = linear(gradient, block.hidden, 4);
    origin().layer--;
    const Value active =
        pen_.call("aten::threshold_backward", {{"grad_output", hidden}, {"self", block.hidden}, {"threshold", 0.0}});
    const Value normed = linear(active, block.normed, 2);
    origin().layer = block.layer;
    const auto norm =
        pen_.call_all("aten::native_layer_norm_backward", {{"grad_out", normed},
                                                           {"input", block.x},
                                                           {"normalized_shape", Ints{width_}},
                                                           {"mean", block.mean},
                                                           {"rstd", block.deviation},
                                                           {"weight", weight(block, 0)},
                                                           {"output_mask", std::vector{true, true, true}}});
    weights_[block.weights].gradient = norm[1];
    weights_[block.weights + 1].gradient = norm[2];
    return pen_.binary("aten::add.Tensor", gradient, norm[0]);
  }

  void update(const Weight& weight) {
    const Shape shape = pen_.type_of(weight.value).shape;
    const int first = static_cast<int>(problem_.inputs.size());
    const Value mean = input(shape, {.donated = true});
    const Value square = input(shape, {.donated = true});
    const auto with = [&](const char* op, Value self, double number) {
      return pen_.call(op, {{"self", self}, {"other", number}});
    };
    const auto add_to = [&](const char* op, Value self, Value a, Value b) {
      return pen_.call(op, {{"self", self}, {"tensor1", a}, {"tensor2", b}, {"value", 1e-3}});
    };
    const Value new_mean = pen_.call("aten::lerp.Scalar", {{"self", mean}, {"end", weight.gradient}, {"weight", 0.1}});
    const Value new_square =
        add_to("aten::addcmul", with("aten::mul.Scalar", square, 0.999), weight.gradient, weight.gradient);
    const Value scale = with("aten::add.Scalar", pen_.divide(pen_.unary("aten::sqrt", new_square), 0.5), 1e-8);
    const Value decayed = with("aten::mul.Scalar", weight.value, 0.9999);
    const Value moved = add_to("aten::addcdiv", decayed, new_mean, scale);
    problem_.graph.outputs.insert(problem_.graph.outputs.end(),
                                  {weight.gradient.id, new_mean.id, new_square.id, moved.id});
    problem_.replaces.insert(problem_.replaces.end(), {-1, first, first + 1, weight.input});
  }

  int64_t rows_;
  int64_t width_;
  Problem problem_;
  /// New nodes get its origin.
  Node template_;
  Rewriter pen_{problem_.graph, template_, {}};
  std::vector<Weight> weights_;
};

/// Accelerators with about the float32 speed of an A100, joined by PCIe 4.
inline Cluster imagined_gpus(int count, int64_t memory = int64_t{40} << 30) {
  const Speeds speeds{.matmul = 1.9e13,
                      .convolution = 1.9e13,
                      .attention = 1e13,
                      .pass = 1e13,
                      .cache = 1.5e12,
                      .memory = 1.5e12,
                      .op_seconds = 6e-6};
  return Cluster::uniform(count, {.name = "gpu", .memory = memory, .speeds = speeds, .accelerator = true},
                          {2.4e10, 1e-5});
}

}  // namespace tutti
