// Layers of an LSTM, a GRU or a plain RNN as one node each way.
#pragma once

#include "runtime/ops/rnn_formula.h"

namespace tutti {

/// Records the node, with a derivative of every order. The weights must suit the input and the states.
RnnResults record_rnn(const RnnOperands& operands);

}  // namespace tutti
