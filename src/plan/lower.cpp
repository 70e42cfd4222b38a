#include "plan/lower.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "rules/table.h"

namespace tutti {
namespace {

using Kind = Layout::Kind;

/// Ids of the problem's graph are called values here, and ids of the program parts.
class Lowering {
 public:
  Lowering(const Problem& problem, const Analysis& analysis)
      : problem_(problem), analysis_(analysis), graph_(problem.graph), placed_(graph_.values.size()) {}

  Plan run(const Axes& axes) && {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) add_input(graph_.inputs[i], problem_.inputs[i].layout);
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (analysis_.is_view[node]) {
        place_view(node);
      } else if (keeps_partial_sums(node)) {
        add_for_each_partial(node);
      } else if (const auto& axis = axes[node]) {
        add_pieces(node, *axis);
      } else {
        add_whole(node);
      }
    }
    for (const ValueId output : graph_.outputs) {
      plan_.output_layouts.push_back(layout(output));
      for (size_t i = 0; i < layout(output).shares.size(); ++i) program().outputs.push_back(part(output, i));
    }
    for (const ValueId input : graph_.inputs) plan_.joined.push_back(placed_[input].joined);
    drop_dead_nodes(program());
    return std::move(plan_);
  }

 private:
  struct Placed {
    Layout layout;
    /// A view's parts are `kNoValue` until they are needed.
    std::vector<ValueId> parts;
    bool joined = false;
  };

  Graph& program() { return plan_.program; }
  const Layout& layout(ValueId value) const { return placed_[value].layout; }
  const Signature& signature(int node) const { return *analysis_.signatures[node]; }

  /// The view node that makes `value`, or -1.
  int view_of(ValueId value) const {
    const int node = analysis_.producer[value];
    return node >= 0 && analysis_.is_view[node] ? node : -1;
  }

  ValueId new_part(Type type, int device) {
    device_of_.push_back(device);
    return program().add_value(std::move(type));
  }

  ValueId emit(Node node, std::vector<ValueId> inputs, Type type, int device) {
    const ValueId result = new_part(std::move(type), device);
    node.inputs = std::move(inputs);
    node.outputs = {result};
    node.device = device;
    program().nodes.push_back(std::move(node));
    return result;
  }

  void add_input(ValueId value, const Layout& given) {
    placed_[value].layout = given;
    plan_.input_layouts.push_back(given);
    for (size_t i = 0; i < given.shares.size(); ++i) {
      placed_[value].parts.push_back(new_part(given.part_type(graph_.values[value], i), given.shares[i].device));
      program().inputs.push_back(placed_[value].parts.back());
    }
  }

  /// Emits `node` as part `index` of its outputs, whose layouts are set.
  void add_part(Node node, std::vector<ValueId> inputs, size_t index, int device) {
    for (ValueId& output : node.outputs) {
      if (output == kNoValue) continue;
      Placed& placed = placed_[output];
      output = new_part(placed.layout.part_type(graph_.values[output], index), device);
      if (index < placed.layout.shares.size()) placed.parts.push_back(output);
    }
    node.inputs = std::move(inputs);
    node.device = device;
    program().nodes.push_back(std::move(node));
  }

  void add_whole(int index) {
    const Node& node = graph_.nodes[index];
    std::vector<ValueId> inputs = node.inputs;
    for (ValueId& input : inputs) input = whole(input, 0);
    add_part(node, std::move(inputs), 0, 0);
  }

  bool keeps_partial_sums(int index) const {
    if (!analysis_.signatures[index] || !signature(index).linear) return false;
    const Node& node = graph_.nodes[index];
    const Layout& first = layout(node.inputs.front());
    return first.kind == Kind::kPartial && first.reduce == Reduce::kSum &&
           std::ranges::all_of(node.inputs, [&](ValueId input) { return layout(input) == first; });
  }

  void add_for_each_partial(int index) {
    const Node& node = graph_.nodes[index];
    const Layout& partial = layout(node.inputs.front());
    placed_[node.outputs.front()].layout = partial;
    for (size_t i = 0; i < partial.shares.size(); ++i) {
      std::vector<ValueId> inputs = node.inputs;
      for (ValueId& input : inputs) input = part(input, i);
      add_part(node, std::move(inputs), i, partial.shares[i].device);
    }
  }

  void add_pieces(int index, const Axis& axis) {
    const Node& node = graph_.nodes[index];
    const Signature& sig = signature(index);
    const std::vector<Share> shares = even_shares(axis.size, problem_.devices);
    bool partial = false;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] == kNoValue) continue;
      Layout& result = placed_[node.outputs[i]].layout;
      if (const auto cut = sig.cut_of(sig.results[i].dims, axis)) {
        result = Layout::pieces(*cut, shares);
      } else if (sig.results[i].reduce == Reduce::kSame) {
        result = Layout::whole(shares.front().device);
      } else {
        result = Layout::partial(sig.results[i].reduce, shares);
        partial = true;
      }
    }
    for (size_t s = 0; s < shares.size(); ++s) {
      std::vector<ValueId> inputs;
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        if (const auto cut = sig.cut_of(sig.operands[i], axis)) {
          inputs.push_back(piece(node.inputs[i], *cut, shares[s]));
        } else if (partial && s > 0 && sig.addend == i) {
          inputs.push_back(zeros(graph_.values[node.inputs[i]], shares[s].device));
        } else {
          inputs.push_back(whole(node.inputs[i], shares[s].device));
        }
      }
      add_part(localised(index, axis, shares[s]), std::move(inputs), s, shares[s].device);
    }
  }

  /// The node with the arguments of one piece.
  Node localised(int index, const Axis& axis, const Share& share) const {
    Node node = graph_.nodes[index];
    const Signature& sig = signature(index);
    if (find_rule(node.op)->positional) {
      const Cut cut = sig.cut_of(sig.results.front().dims, axis).value();
      const int64_t stride =
          cut.inner * product(std::span(graph_.values[node.outputs.front()].shape).subspan(cut.dim + 1));
      node.set("window", Ints{stride, cut.size, share.begin, share.end - share.begin});
    }
    if (!sig.size_args.empty()) {
      Signature local = sig;
      local.factors[axis.factor].size = axis.outer * (share.end - share.begin) * axis.inner;
      local.write_sizes(node);
    }
    return node;
  }

  /// The axis on which a view passes its operand's pieces on.
  std::optional<Axis> view_axis(int index) const {
    const Layout& source = layout(graph_.nodes[index].inputs.front());
    if (source.kind != Kind::kPieces) return std::nullopt;
    return signature(index).axis_of(signature(index).operands.front(), source.cut);
  }

  void place_view(int index) {
    const Layout& source = layout(graph_.nodes[index].inputs.front());
    Placed& placed = placed_[graph_.nodes[index].outputs.front()];
    if (const auto axis = view_axis(index)) {
      const Signature& sig = signature(index);
      placed.layout = Layout::pieces(sig.cut_of(sig.results.front().dims, *axis).value(), source.shares);
    } else if (source.kind != Kind::kPieces) {
      placed.layout = source;
    }
    placed.parts.assign(placed.layout.shares.size(), kNoValue);
  }

  ValueId part(ValueId value, size_t index) {
    if (placed_[value].parts[index] != kNoValue) return placed_[value].parts[index];
    const int view = view_of(value);
    const Node& node = graph_.nodes[view];
    const ValueId source = node.inputs.front();
    const Share& share = layout(value).shares[index];
    const auto axis = view_axis(view);
    const ValueId operand =
        axis || layout(source).kind != Kind::kPieces ? part(source, index) : whole(source, share.device);
    return placed_[value].parts[index] = emit(axis ? localised(view, *axis, share) : node, {operand},
                                              layout(value).part_type(graph_.values[value], index), share.device);
  }

  ValueId whole(ValueId value, int device) {
    return remembered({value, Cut{.dim = -1}, Share{.device = device}}, [&] {
      const Type& type = graph_.values[value];
      const Layout& where = layout(value);
      // Moving a view's operand costs no more than moving the view, unless it is a slice, and others may need it too.
      if (const int view = view_of(value); view >= 0) {
        const Node& node = graph_.nodes[view];
        if (type.numel() >= graph_.values[node.inputs.front()].numel()) {
          return emit(node, {whole(node.inputs.front(), device)}, type, device);
        }
      }
      std::vector<ValueId> parts(where.shares.size());
      for (size_t i = 0; i < where.shares.size(); ++i) parts[i] = transfer(part(value, i), device);
      if (where.kind != Kind::kPieces) return combine(parts, where.reduce, device);

      placed_[value].joined = true;
      Operands operands;
      for (int i = 0; i < std::ssize(parts); ++i) operands.push_back({i});
      const Cut& cut = where.cut;
      return emit({ops::kJoin, {{"pieces", operands}, {"cut", Ints{cut.dim, cut.outer, cut.size, cut.inner}}}}, parts,
                  type, device);
    });
  }

  ValueId piece(ValueId value, const Cut& cut, const Share& share) {
    return remembered({value, cut, share}, [&] {
      const Layout& where = layout(value);
      if (where.kind == Kind::kPieces && where.cut == cut) {
        const auto found = std::ranges::find(where.shares, share);
        if (found != where.shares.end()) return part(value, found - where.shares.begin());
      }
      // A piece of a broadcast is a smaller broadcast.
      if (const int view = view_of(value); view >= 0) {
        const Signature& sig = signature(view);
        const auto axis = sig.axis_of(sig.results.front().dims, cut);
        if (axis && !sig.cut_of(sig.operands.front(), *axis)) {
          return emit(localised(view, *axis, share), {whole(graph_.nodes[view].inputs.front(), share.device)},
                      piece_type(graph_.values[value], cut, share), share.device);
        }
      }
      if (where.kind == Kind::kPieces) return take(whole(value, share.device), cut, share);
      std::vector<ValueId> parts(where.shares.size());
      for (size_t i = 0; i < where.shares.size(); ++i) {
        parts[i] = transfer(take(part(value, i), cut, share), share.device);
      }
      return combine(parts, where.reduce, share.device);
    });
  }

  template <typename Make>
  ValueId remembered(const std::tuple<ValueId, Cut, Share>& key, Make make) {
    const auto found = made_.find(key);
    if (found != made_.end()) return found->second;
    const ValueId result = make();
    made_.emplace(key, result);
    return result;
  }

  ValueId take(ValueId source, const Cut& cut, const Share& share) {
    return emit({ops::kTake,
                 {{"self", Operand{0}},
                  {"cut", Ints{cut.dim, cut.outer, cut.size, cut.inner}},
                  {"begin", share.begin},
                  {"end", share.end}}},
                {source}, piece_type(program().values[source], cut, share), device_of_[source]);
  }

  ValueId transfer(ValueId source, int device) {
    const int64_t from = device_of_[source];
    if (from == device) return source;
    return emit({ops::kTransfer, {{"self", Operand{0}}, {"from", from}}}, {source}, program().values[source], device);
  }

  /// Always in the order of the devices, so that every device and every run gets the same bits.
  ValueId combine(const std::vector<ValueId>& parts, Reduce reduce, int device) {
    ValueId total = parts.front();
    for (size_t i = 1; i < parts.size(); ++i) {
      total = emit({reducer_of(reduce), {{"self", Operand{0}}, {"other", Operand{1}}}}, {total, parts[i]},
                   program().values[total], device);
    }
    return total;
  }

  ValueId zeros(const Type& type, int device) {
    return emit(
        {ops::kFull, {{"size", type.shape}, {"value", int64_t{0}}, {"dtype", static_cast<int64_t>(type.dtype)}}}, {},
        {type.dtype, type.shape}, device);
  }

  const Problem& problem_;
  const Analysis& analysis_;
  const Graph& graph_;
  Plan plan_;
  std::vector<Placed> placed_;
  std::vector<int> device_of_;
  std::map<std::tuple<ValueId, Cut, Share>, ValueId> made_;
};

}  // namespace

Plan lower(const Problem& problem, const Analysis& analysis, const Axes& axes) {
  return Lowering(problem, analysis).run(axes);
}

}  // namespace tutti
