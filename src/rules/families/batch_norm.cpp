// BatchNorm, with the statistics of the whole batch however that is split.
#include "rules/families.h"
#include "rules/families/shapes.h"

namespace tutti {
namespace {

using Value = Rewriter::Value;

/// Returns the input's dimensions. All but the channels get `split`.
Dims normalised(RuleBuilder& s, Splittable split) {
  require(s.rank("input") >= 2);
  const Dims input = s.take("input");
  s.limit(Dims{input[0]} + part(input, 2, s.rank("input")), split);
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) s.match(name, {input[1]});
  s.flops(6 * s.numel_of(input));
  return input;
}

double count_per_channel(const Rewriter& r) {
  const int64_t count = r.type("input").numel() / r.shape("input")[1];
  return static_cast<double>(count);
}

/// A value for each channel, in a shape that broadcasts over the input.
Value over_channels(Rewriter& r, Value value) {
  Shape shape(r.rank("input"), 1);
  shape[1] = r.shape("input")[1];
  return r.reshape(value, shape);
}

Value times(Rewriter& r, Value a, Value b) { return r.binary("aten::mul.Tensor", a, b); }

/// `base + factor * a * b`
Value add_product(Rewriter& r, Value base, Value a, Value b, double factor = 1) {
  Rewriter::Args args{{"self", base}, {"tensor1", a}, {"tensor2", b}};
  if (factor != 1) args.emplace_back("value", factor);
  return r.call("aten::addcmul", args);
}

/// The recorder gives `native_batch_norm` only calls that use the running statistics.
void evaluate(RuleBuilder& s) {
  require(!s.flag("training"));
  s.result(normalised(s, Splittable::kAny));
  s.result({s.fixed(0)}, Reduce::kSame);
  s.result({s.fixed(0)}, Reduce::kSame);
}

void train(RuleBuilder& s) {
  const Dims input = normalised(s, Splittable::kRewritten);
  s.result(input);
  s.result({input[1]});
  s.result({input[1]});
  s.result_if(s.has("running_mean"), {input[1]});
  s.result_if(s.has("running_var"), {input[1]});
}

void rewrite_train(Rewriter& r) {
  Ints dims{0};
  for (int dim = 2; dim < r.rank("input"); ++dim) dims.push_back(dim);
  const Value moments = r.call("tutti::moments", {{"self", r.input("input")}, {"dim", dims}}, DType::kDouble);
  const std::vector<Value> whole = r.call_all("tutti::mean_and_m2", {{"self", moments}});
  const Value mean = whole[0];
  const Value variance = r.divide(whole[1], count_per_channel(r));

  const Value invstd =
      r.unary("aten::rsqrt", r.call("aten::add.Scalar", {{"self", variance}, {"other", r.arg("eps")}}));

  const DType dtype = r.result_type(1).dtype;
  const Value saved_mean = r.convert(mean, dtype);
  const Value saved_invstd = r.convert(invstd, dtype);
  r.replace(1, saved_mean);
  r.replace(2, saved_invstd);
  if (widened(r.type("input").dtype) == r.type("input").dtype) {
    // The steps of ATen's CPU kernel, as an elementwise op that fuses with an activation.
    const Value scale = r.has("weight") ? times(r, saved_invstd, r.input("weight")) : saved_invstd;
    const Value shift = r.has("bias") ? add_product(r, r.input("bias"), saved_mean, scale, -1)
                                      : r.unary("aten::neg", times(r, saved_mean, scale));
    r.replace(0, add_product(r, over_channels(r, shift), r.input("input"), over_channels(r, scale)));
  } else {
    r.replace(0, r.call("aten::native_batch_norm", {{"input", r.input("input")},
                                                    {"weight", r.input("weight")},
                                                    {"bias", r.input("bias")},
                                                    {"running_mean", saved_mean},
                                                    {"running_var", r.convert(variance, dtype)},
                                                    {"training", false},
                                                    {"momentum", 0.0},
                                                    {"eps", r.arg("eps")}}));
  }

  const auto update = [&](int result, const char* name, Value now) {
    if (!r.wants(result)) return;
    const Value before = r.convert(r.input(name), DType::kDouble);
    r.replace(result, r.call("aten::lerp.Scalar", {{"self", before}, {"end", now}, {"weight", r.arg("momentum")}}));
  };
  update(3, "running_mean", mean);
  update(4, "running_var", r.divide(whole[1], count_per_channel(r) - 1));
}

void backward(RuleBuilder& s) {
  const std::vector<bool> wanted = output_mask(s, 3);
  const Dims input = normalised(s, s.flag("train") && wanted[0] ? Splittable::kRewritten : Splittable::kAny);
  s.match("grad_out", input);
  for (const char* name : {"save_mean", "save_invstd"}) {
    // In evaluation they are empty on the CPU.
    if (s.has(name) && (s.flag("train") || s.type(name).numel() > 0)) s.match(name, {input[1]});
  }
  s.result_if(wanted[0], input);
  s.result_if(wanted[1], {input[1]});
  s.result_if(wanted[2], {input[1]});
}

/// The gradients of the weight and the bias are the two sums that the input's gradient needs:
/// dx = (dy - dbias / n - (x - mean) * invstd * dweight / n) * invstd * weight
void rewrite_backward(Rewriter& r) {
  const DType dtype = widened(r.type("input").dtype);
  const auto wide = [&](Value value) { return r.convert(value, dtype); };
  // The kernel gives the sums in the dtype of the parameters, and 16 bits might not hold them.
  Rewriter::Args changes{{"output_mask", std::vector{false, true, true}}};
  for (const char* name : {"weight", "running_mean", "running_var", "save_mean", "save_invstd"}) {
    changes.emplace_back(name, wide(r.input(name)));
  }
  const auto sums = r.call_again(changes, dtype);
  r.replace(1, sums[1]);
  r.replace(2, sums[2]);

  const Value invstd = wide(r.input("save_invstd"));
  const Value scale = r.has("weight") ? times(r, invstd, wide(r.input("weight"))) : invstd;
  const Value per_element = r.divide(scale, -count_per_channel(r));
  const Value offset = over_channels(r, times(r, sums[2], per_element));
  const Value slope = over_channels(r, times(r, times(r, sums[1], invstd), per_element));
  const Value centred =
      r.binary("aten::sub.Tensor", wide(r.input("input")), over_channels(r, wide(r.input("save_mean"))));
  r.replace(0,
            add_product(r, add_product(r, offset, centred, slope), wide(r.input("grad_out")), over_channels(r, scale)));
}

}  // namespace

void add_batch_norm_rules(RuleTable& table) {
  table.add("native_batch_norm _native_batch_norm_legit_no_training", {.describe = evaluate, .channels_last = true});
  table.add("tutti::batch_norm",
            {.describe = train, .rewrite = rewrite_train, .channels_last = true, .rewrite_fuses = true});
  table.add("native_batch_norm_backward",
            {.describe = backward, .rewrite = rewrite_backward, .channels_last = true, .rewrite_fuses = true});
}

}  // namespace tutti
