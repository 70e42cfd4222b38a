// Layers of an LSTM, a GRU or a plain RNN over steps x batch x features, or over the rows of packed sequences.
#include "rules/families/recurrent.h"

#include "rules/families.h"

namespace tutti {
namespace {

struct RecurrentDims {
  Dims input;
  Dims output;
  Dims hidden;
  Dims cell;
  Dims reserve;
  double flops;
};

RecurrentDims recurrent_dims(RuleBuilder& s) {
  const auto mode = static_cast<RnnMode>(s.integer("mode"));
  require(mode <= RnnMode::kGru && s.has("cx") == (mode == RnnMode::kLstm));
  const Dims hidden = s.take("hx", 3);
  const Dim& batch = hidden[1];
  s.fix(Dims{hidden[0], hidden[2]});
  const Dims cell{hidden[0], batch, s.has("cx") ? s.fixed(s.size("cx", 2)) : hidden[2]};
  s.match("cx", cell);

  Dims rows{s.fixed(s.size("input", 0))};
  if (s.integers("batch_sizes").empty()) {
    rows.push_back(batch);
  } else {
    // Packed rows have no dimension for the batch.
    s.fix(batch);
  }
  const Dims input = rows + Dims{s.fixed(s.size("input", -1))};
  s.match("input", input);
  require(s.size_of(batch) > 0 && s.size("hx", 0) > 0 && std::ssize(s.tensors("weights")) % s.size("hx", 0) == 0);

  double parameters = 0;
  for (const Operand weight : s.tensors("weights")) parameters += static_cast<double>(s.type(weight).numel());
  const int64_t steps = static_cast<int64_t>(s.numel_of(rows)) / s.size_of(batch);
  const int64_t units = s.size_of(cell[0]) * s.size_of(cell[2]);
  return {.input = input,
          .output = rows + Dims{s.fixed(s.size("hx", 2) * (s.flag("bidirectional") ? 2 : 1))},
          .hidden = hidden,
          .cell = cell,
          .reserve = {batch, s.fixed(reserve_bytes(mode, steps, units, item_size(s.type("input").dtype)))},
          .flops = 2 * s.numel_of(rows) * parameters};
}

void rnn(RuleBuilder& s) {
  const RecurrentDims dims = recurrent_dims(s);
  s.result(dims.output);
  s.result(dims.hidden);
  s.result_if(s.has("cx"), dims.cell);
  s.result_if(s.flag("train"), dims.reserve);
  s.compute_bound_flops(dims.flops);
}

void rnn_backward(RuleBuilder& s) {
  const RecurrentDims dims = recurrent_dims(s);
  s.match("output", dims.output);
  s.match("grad_output", dims.output);
  s.match("grad_hy", dims.hidden);
  s.match("grad_cy", dims.cell);
  s.match("reserve", dims.reserve);
  s.result(dims.input);
  s.result(dims.hidden);
  s.result_if(s.has("cx"), dims.cell);
  for (const Operand weight : s.tensors("weights")) {
    if (s.flag("weight_grads")) s.result(s.factors(s.shape(weight), Splittable::kNever));
  }
  s.compute_bound_flops(dims.flops * (s.flag("weight_grads") ? 2 : 1));
}

}  // namespace

void add_recurrent_rules(RuleTable& table) {
  table.add("tutti::rnn", {.describe = rnn});
  table.add("tutti::rnn_backward", {.describe = rnn_backward, .wide_sums = WideSums::kRounded});
}

}  // namespace tutti
