// The ops that a worker may run, and the arguments that tutti's own kernels take on trust.
#include <algorithm>
#include <array>

#include "distributed/wire/validate.h"
#include "ir/collective.h"
#include "ir/loop.h"

namespace tutti::wire {
namespace {

constexpr int kMostNumbers = 1 << 28;
/// The planner stays far below this.
constexpr size_t kLongestFormula = 4096;

using ChainRef = std::shared_ptr<const Chain>;
using TableRef = std::shared_ptr<const LoopTable>;

bool broadcasts(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(), [](int64_t a, int64_t b) { return a == b || a == 1; });
}

class NodeCheck {
 public:
  NodeCheck(const Node& node, bool is_on_worker) : node_(node), is_on_worker_(is_on_worker) {}

  /// What holds for any node, be it a link of a chain.
  int check_arguments() {
    if (is_on_worker_ && !may_run_on_worker(node_.op.name())) fail("may not run on another machine");
    require(node_.work <= Work::kAttention, "does no known kind of work");
    for (const Arg& arg : node_.args) {
      std::visit([this](const auto& held) { this->check(held); }, arg.value);
      require(node_.op == OpKind::kChain || !std::holds_alternative<ChainRef>(arg.value), "has a chain");
    }
    return numbers_;
  }

  void check_own_op(const Graph& program) const {
    size_t operands = 1;
    switch (node_.op.kind()) {
      case OpKind::kRelease:
        return require(node_.outputs.empty(), "has results");
      case OpKind::kCommit:
        return require(node_.outputs.empty() && node_.device != kHost, "commits on no device");
      case OpKind::kFused:
        return check_fused(program);
      case OpKind::kChain:
        return check_members();
      case OpKind::kGenerated:
        return validate_loops(program, node_, *arg<TableRef>("body"));
      case OpKind::kOffload:
      case OpKind::kFetch:
        fail("is only for the accelerators of one machine");
      case OpKind::kCollective:
        return check_pulls(program);
      case OpKind::kPack:
        return check_bucket(program, node_.inputs, node_.outputs);
      case OpKind::kUnpack:
        return check_bucket(program, node_.outputs, node_.inputs);
      case OpKind::kOperator:
      case OpKind::kGatherStrided:
      case OpKind::kScatterStrided:
      case OpKind::kBitcast:
      case OpKind::kConvert:
      case OpKind::kFull:
      case OpKind::kGuard:
        return require(node_.device != kHost, "computes on the host");
      case OpKind::kConcat:
        operands = std::max<size_t>(node_.inputs.size(), 1);
        break;
      case OpKind::kScatter:
        operands = 2;
        break;
      case OpKind::kTransfer:
      case OpKind::kSend:
      case OpKind::kPermute:
      case OpKind::kReshape:
      case OpKind::kExpand:
      case OpKind::kNarrow:
      case OpKind::kSlice:
        break;
    }
    require(node_.outputs.size() == 1 && node_.outputs.front() != kNoValue, "does not have one result");
    if (node_.op == OpKind::kTransfer && node_.inputs.empty()) return;
    require(node_.inputs.size() == operands, "lacks operands");
    const Type& from = program.values[node_.inputs.front()];
    const Type& result = program.values[node_.outputs.front()];
    require(from.dtype == result.dtype && shape_made(program, from.shape) == result.shape, "gives another type");
  }

 private:
  [[noreturn]] void fail(const std::string& fault) const {
    constexpr size_t kLongestName = 80;
    refuse(node_.op.name().substr(0, kLongestName) + " " + fault);
  }

  void require(bool holds, const char* fault) const {
    if (!holds) fail(fault);
  }

  template <typename T>
  const T& arg(const char* name) const {
    const T* held = std::get_if<T>(node_.find(name));
    if (held == nullptr) fail(std::string("lacks its argument ") + name);
    return *held;
  }

  void check(const auto& /*constant*/) {}

  void check(const Operand& operand) { require(is_index(operand.index, node_.inputs.size()), "names no operand"); }

  void check(const Operands& operands) {
    for (const Operand& operand : operands) {
      if (operand.index != -1) check(operand);
    }
  }

  void need_number(int index) {
    require(is_index(index, kMostNumbers), "names no number");
    numbers_ = std::max(numbers_, index + 1);
  }

  void check(const Slot& slot) {
    require(slot.form <= Slot::Form::kGenerator, "takes a number in no known form");
    validate(Type{slot.dtype});
    need_number(slot.index);
  }

  void check(const Fusion& fusion) {
    const Formula& formula = fusion.formula;
    size_t known = fusion.sources.size();
    require(formula.inputs == std::ssize(fusion.sources) && known + formula.terms.size() <= kLongestFormula,
            "has a formula of the wrong size");
    for (const Fusion::Source& source : fusion.sources)
      std::visit([this](const auto& held) { this->check(held); }, source);
    for (const Term& term : formula.terms) {
      require(static_cast<size_t>(term.opcode) < kOpcodes, "has an unknown term");
      for (const int operand : term.operands) require(is_index(operand, known), "has a term that reads a later one");
      ++known;
    }
    std::vector<bool> stored(known);
    for (const int output : formula.outputs) {
      require(output >= formula.inputs && is_index(output, known) && !stored[output], "stores no term of its own");
      stored[output] = true;
    }
  }

  void check(const ChainRef& body) {
    const Chain& chain = *body;
    require(is_index(chain.inputs, node_.inputs.size() + 1) && !chain.links.empty() && !chain.slots.empty() &&
                !chain.outputs.empty() && chain.overwritten.size() == chain.outputs.size(),
            "has an incomplete chain");
    size_t known = chain.inputs;
    int slots = 0;
    for (const Chain::Link& link : chain.links) {
      require(link.node.op != OpKind::kChain && link.node.op != OpKind::kGenerated, "has a chain within a chain");
      slots = std::max(slots, NodeCheck(link.node, is_on_worker_).check_arguments());
      for (const int input : link.node.inputs) require(is_index(input, known), "has a link that reads a later one");
      if (link.may_overwrite) NodeCheck(link.node, is_on_worker_).arg<Operand>("self");
      ++known;
    }
    for (const int output : chain.outputs) require(is_index(output, known), "stores no link");
    for (const int input : chain.overwritten) require(input >= -1 && input < chain.inputs, "overwrites no operand");
    for (const std::vector<int>& member : chain.slots) {
      require(std::ssize(member) >= slots, "lacks numbers");
      for (const int index : member) need_number(index);
    }
  }

  void check(const TableRef& table) {
    require(node_.op == OpKind::kGenerated && !table->loops.empty(), "has a table of loops that it cannot run");
    for (const Loop& loop : table->loops) {
      for (const TypedTerm& term : loop.terms) {
        if (term.opcode == Opcode::kNumber) need_number(term.index);
      }
    }
  }

  void check_members() const {
    const Chain& chain = *arg<ChainRef>("body");
    require(node_.inputs.size() == chain.slots.size() * chain.inputs &&
                node_.outputs.size() == chain.slots.size() * chain.outputs.size(),
            "does not match its members");
  }

  /// Its copies read and write bare memory.
  void check_pulls(const Graph& program) const {
    constexpr int64_t kMostRepeats = kMostDevices;
    const Pulls& pulls = *arg<std::shared_ptr<const Pulls>>("body");
    require(node_.outputs.size() == 1 && node_.outputs.front() != kNoValue, "does not have one result");
    require(pulls.kind <= CollectiveKind::kAllReduce && pulls.copies.size() == node_.inputs.size(),
            "does not match its copies");
    const Type& result = program.values[node_.outputs.front()];
    auto input = node_.inputs.begin();
    for (const Pulls::Copy& copy : pulls.copies) {
      const Type& source = program.values[*input++];
      const auto lies_in = [&](const Type& type, int64_t first, int64_t step) {
        return is_range(first, copy.count, type.numel()) && is_range(0, step, type.numel()) &&
               is_range(first + (copy.repeats - 1) * step, copy.count, type.numel());
      };
      require(copy.from != kHost && source.dtype == result.dtype && copy.repeats > 0 && copy.repeats <= kMostRepeats &&
                  lies_in(source, copy.source, copy.source_step) && lies_in(result, copy.target, copy.target_step),
              "reaches outside its tensors");
    }
  }

  /// ATen keeps the views that it takes within their tensors.
  void check_bucket(const Graph& program, const std::vector<ValueId>& tensors,
                    const std::vector<ValueId>& bucket) const {
    require(bucket.size() == 1 && node_.device != kHost && std::ranges::count(node_.outputs, kNoValue) == 0,
            "has no bucket");
    const int64_t size = program.values[bucket.front()].numel();
    for (const BucketLayout::Run& run : arg<std::shared_ptr<const BucketLayout>>("body")->runs) {
      require(run.slices.size() == tensors.size() && is_range(run.offset, 0, size), "does not match its tensors");
      for (const auto [rows, pitch, begin, length] : run.slices) {
        validate(Type{.shape = {run.segments, rows, length}});
        validate(Type{.shape = {rows, pitch}});
        require(is_range(begin, length, pitch) && rows * length <= size, "reaches outside its tensors");
      }
    }
  }

  /// Its loop reads and writes bare memory.
  void check_fused(const Graph& program) const {
    require(!node_.outputs.empty() && node_.outputs.size() == arg<Fusion>("body").formula.outputs.size() &&
                std::ranges::count(node_.outputs, kNoValue) == 0,
            "does not match its formula");
    const Type& first = program.values[node_.outputs.front()];
    require(first.dtype == DType::kFloat || first.dtype == DType::kDouble, "has no loop for its dtype");
    for (const Type& type : program.types_of(node_.outputs))
      require(type.dtype == first.dtype && type.shape == first.shape, "has unlike results");
    for (const Type& type : program.types_of(node_.inputs))
      require(type.dtype == first.dtype && broadcasts(type.shape, first.shape), "has an operand unlike its results");
  }

  ShardDim checked_shard_dim(const Shape& shape) const {
    const Ints& shard_dim = arg<Ints>("shard_dim");
    require(shard_dim.size() == 4 && is_index(shard_dim[0], shape.size()), "shards no dimension");
    validate(Type{.shape = {shard_dim[1], shard_dim[2], shard_dim[3]}});
    require(shard_dim[1] > 0, "shards an empty factor");
    return shard_dim_of(node_);
  }

  Shape window_shape(Shape shape) const {
    const Ints& dims = arg<Ints>("dims");
    const Ints& lengths = arg<Ints>("lengths");
    arg<Slot>("start");
    require(lengths.size() == dims.size() && arg<Ints>("steps").size() == dims.size(), "has an incomplete window");
    for (size_t i = dims.size(); i-- > 0;) {
      require(is_index(dims[i], shape.size()) && shape[dims[i]] > 0, "has a window on no dimension");
      shape[dims[i]] = lengths[i];
    }
    return shape;
  }

  /// These ops' results are not checked as they run, yet later loops rely on their shapes.
  Shape shape_made(const Graph& program, Shape shape) const {
    const Op& op = node_.op;
    if (op == OpKind::kReshape) return arg<Ints>("shape");
    if (op == OpKind::kExpand) return arg<Ints>("size");
    if (op == OpKind::kSlice) return window_shape(shape);
    if (op == OpKind::kScatter) window_shape(shape);
    if (op == OpKind::kPermute) {
      Shape permuted;
      for (const int64_t dim : arg<Ints>("dims")) permuted.push_back(is_index(dim, shape.size()) ? shape[dim] : -1);
      return permuted;
    }
    if (op == OpKind::kNarrow) {
      const ShardDim shard_dim = checked_shard_dim(shape);
      const int64_t begin = arg<int64_t>("begin");
      const int64_t end = arg<int64_t>("end");
      require(begin >= 0 && begin <= end && end <= shard_dim.size, "takes what is not there");
      shape[shard_dim.dim] = shard_dim.outer * (end - begin) * shard_dim.inner;
    }
    if (op == OpKind::kConcat) {
      const int dim = checked_shard_dim(shape).dim;
      const Type& first = program.values[node_.inputs.front()];
      shape[dim] = 0;
      for (const ValueId input : node_.inputs) {
        const Type& shard = program.values[input];
        require(shard.rank() == first.rank() && shard.dtype == first.dtype, "concatenates unlike shards");
        shape[dim] += shard.shape[dim];
        validate(Type{.shape = {shape[dim]}});
      }
    }
    return shape;
  }

  const Node& node_;
  bool is_on_worker_;
  int numbers_ = 0;
};

}  // namespace

bool may_run_on_worker(std::string_view op) {
  constexpr std::array<std::string_view, 4> kRefused{"file", "save", "load", "print"};
  if (!op.starts_with("aten::") && !op.starts_with("tutti::")) return false;
  const std::string name = "_" + std::string(op.substr(op.find("::") + 2, op.find('.') - op.find("::") - 2)) + "_";
  return std::ranges::none_of(
      kRefused, [&](std::string_view word) { return name.find("_" + std::string(word) + "_") != std::string::npos; });
}

int validate_node(const Graph& program, const Node& node, bool is_on_worker) {
  NodeCheck check(node, is_on_worker);
  const int numbers = check.check_arguments();
  check.check_own_op(program);
  return numbers;
}

}  // namespace tutti::wire
