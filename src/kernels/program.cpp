#include "kernels/program.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <utility>

namespace tutti::kernels {
namespace {

using Kind = Place::Kind;

/// One pass over the terms, in order, that gives each result a place and takes registers back at their last use.
class Builder {
 public:
  Builder(const Formula& formula, const Loop& loop, const TileOps& ops, Program& program)
      : formula_(formula), loop_(loop), ops_(ops), program_(program) {}

  void build() {
    const size_t values = formula_.inputs + formula_.terms.size();
    program_.places.resize(values);
    program_.uniforms.resize(formula_.terms.size());
    uses_.resize(values);
    find_last_readers();
    place_inputs();
    gather_patterns();
    place_outputs();
    for (int value = formula_.inputs; std::cmp_less(value, values); ++value) add_term(value);
    store_other_outputs();
  }

 private:
  static constexpr int kEnd = INT_MAX;

  struct Use {
    /// The last value that is computed from it, or `kEnd` if it is stored after them all.
    int last_reader = -1;
    /// For an input that is yet to be gathered, its walk.
    int walk = -1;
    /// For a term, the output that it may be computed into.
    void* output = nullptr;
  };

  void find_last_readers() {
    int value = formula_.inputs;
    for (const Term& term : formula_.terms) {
      for (int i = 0; i < arity(term.opcode); ++i) uses_[term.operands[i]].last_reader = value;
      ++value;
    }
  }

  void place_inputs() {
    const DimOrder order = memory_order(loop_);
    for (int input = 0; input < formula_.inputs; ++input) {
      Walk walk(loop_, order, loop_.inputs[input]);
      if (walk.is_uniform() || walk.is_contiguous()) {
        program_.places[input] = {walk.is_uniform() ? Kind::kUniform : Kind::kStream, 0, loop_.inputs[input].data};
      } else {
        uses_[input].walk = static_cast<int>(program_.walks.size());
        program_.walks.push_back(std::move(walk));
      }
    }
  }

  void gather_patterns() {
    constexpr int64_t kLongestPeriod = 512;
    constexpr int kMostPatterns = 4;
    for (int input = 0; input < formula_.inputs && program_.pattern_steps < kMostPatterns; ++input) {
      if (uses_[input].walk < 0) continue;
      const int64_t own = program_.walks[uses_[input].walk].period();
      if (own > kLongestPeriod || std::lcm(program_.period, own) > kLongestPeriod) continue;
      program_.period = std::lcm(program_.period, own);
      gather_at_first_use(input);
      uses_[input].last_reader = kEnd;
      ++program_.pattern_steps;
    }
  }

  /// A term is computed straight into its output unless a later term still reads what that holds now.
  void place_outputs() {
    for (size_t output = 0; output < formula_.outputs.size(); ++output) {
      const int value = formula_.outputs[output];
      void* const data = loop_.outputs[output].data;
      bool is_read_later = false;
      for (int input = 0; input < formula_.inputs; ++input) {
        is_read_later |= loop_.inputs[input].data == data && uses_[input].last_reader > value;
      }
      if (is_read_later) {
        uses_[value].last_reader = kEnd;
      } else {
        uses_[value].output = data;
      }
    }
  }

  void add_term(int value) {
    const Term& term = formula_.terms[value - formula_.inputs];
    const int count = arity(term.opcode);
    Step step{.result = value};
    unsigned uniform = 0;
    for (int i = 0; i < count; ++i) {
      step.operands[i] = term.operands[i];
      gather_at_first_use(term.operands[i]);
      if (program_.places[term.operands[i]].kind == Kind::kUniform) uniform |= 1U << i;
    }
    step.op = ops_.find(term.opcode, uniform);

    Place& place = program_.places[value];
    if (uniform == (1U << count) - 1) {
      place = {Kind::kUniform, 0, program_.uniforms[value - formula_.inputs].data()};
      const auto data = [&](int i) { return program_.places[step.operands[i]].data; };
      step.op(place.data, data(0), data(1), data(2), 1);
      return;
    }
    // Operands go first, so that the result can take the register of one.
    for (int i = 0; i < count; ++i) {
      if (uses_[term.operands[i]].last_reader == value) retire(term.operands[i]);
    }
    place = uses_[value].output != nullptr ? Place{Kind::kStream, 0, uses_[value].output} : take_register();
    program_.steps.push_back(step);
    if (uses_[value].last_reader < 0) retire(value);
  }

  void gather_at_first_use(int value) {
    if (uses_[value].walk < 0) return;
    program_.places[value] = take_register();
    program_.steps.push_back({.result = value, .operands = {std::exchange(uses_[value].walk, -1), 0, 0}});
  }

  void store_other_outputs() {
    for (size_t output = 0; output < formula_.outputs.size(); ++output) {
      const int value = formula_.outputs[output];
      const Kind kind = program_.places[value].kind;
      if (kind == Kind::kStream) continue;
      const TileOp op = kind == Kind::kUniform ? ops_.fill() : ops_.copy();
      program_.steps.push_back({op, static_cast<int>(program_.places.size()), {value, 0, 0}});
      program_.places.push_back({Kind::kStream, 0, loop_.outputs[output].data});
    }
  }

  Place take_register() {
    return {Kind::kRegister, free_registers_.empty() ? program_.registers++ : free_registers_.pop_back_val(), nullptr};
  }

  void retire(int value) {
    const Place& place = program_.places[value];
    if (place.kind == Kind::kRegister) free_registers_.push_back(place.index);
    uses_[value].last_reader = -1;  // a term may name it twice
  }

  const Formula& formula_;
  const Loop& loop_;
  const TileOps& ops_;
  Program& program_;
  c10::SmallVector<Use, kUsualValues> uses_;
  c10::SmallVector<int, kUsualValues> free_registers_;
};

}  // namespace

Program::Program(const Formula& formula, const Loop& loop, const TileOps& ops) {
  Builder(formula, loop, ops, *this).build();
}

}  // namespace tutti::kernels
