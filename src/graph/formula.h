// A chain of elementwise arithmetic as data. Rules write formulas, the planner joins them, a kernel runs them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tutti {

/// One operation on the operands a, b and c. NaN, infinities and signed zeros behave as in ATen's CPU kernels.
enum class Opcode : uint8_t {
  kCopy,       // a
  kNeg,        // -a
  kAbs,        // |a|
  kSign,       // (0 < a) - (a < 0)
  kSqrt,       // sqrt(a)
  kExp,        // e^a
  kLog,        // ln(a)
  kTanh,       // tanh(a)
  kSigmoid,    // 1 / (1 + e^-a)
  kAdd,        // a + b
  kSub,        // a - b
  kMul,        // a * b
  kDiv,        // a / b
  kMin,        // the smaller; NaN if either is
  kMax,        // the larger; NaN if either is
  kPow,        // a^b
  kMulAdd,     // a * b + c
  kLerp,       // a + c * (b - a), as at::lerp computes it
  kKeepAbove,  // a <= b ? 0 : c
};

constexpr size_t kOpcodes = static_cast<size_t>(Opcode::kKeepAbove) + 1;

/// How many operands `opcode` takes.
constexpr int arity(Opcode opcode) { return opcode < Opcode::kAdd ? 1 : opcode < Opcode::kMulAdd ? 2 : 3; }

/// Operands are numbered: first the formula's inputs, then the results of its terms, in order.
struct Term {
  Opcode opcode = Opcode::kCopy;
  std::array<int, 3> operands{};
  bool operator==(const Term&) const = default;
};

struct Formula {
  int inputs = 0;
  std::vector<Term> terms;
  /// The operand numbers of the terms whose results are stored. No term is listed twice.
  std::vector<int> outputs;
  bool operator==(const Formula&) const = default;
};

}  // namespace tutti
