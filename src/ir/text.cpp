// The text form of a graph, for debugging and tests.
#include <sstream>
#include <utility>

#include "ir/collective.h"
#include "ir/loop.h"

namespace tutti {
namespace {

class ArgPrinter {
 public:
  ArgPrinter(std::ostream& out, const Node& node) : out_(out), node_(node) {}

  void operator()(std::monostate /*none*/) const { out_ << "None"; }
  void operator()(bool flag) const { out_ << (flag ? "True" : "False"); }
  void operator()(int64_t number) const { out_ << number; }
  void operator()(double number) const { out_ << number; }
  void operator()(const std::string& text) const { out_ << '"' << text << '"'; }
  void operator()(const Slot& slot) const { out_ << '$' << slot.index; }
  void operator()(const Fusion::Source& source) const { std::visit(*this, source); }

  void operator()(Operand operand) const {
    if (operand.index < 0) return (*this)(std::monostate{});
    out_ << '%' << node_.inputs[operand.index];
  }

  void operator()(const Fusion& fusion) const {
    out_ << fusion.formula.terms.size() << " terms of ";
    (*this)(fusion.sources);
  }

  void operator()(const std::shared_ptr<const Chain>& chain) const {
    for (const Chain::Link& link : chain->links) out_ << link.node.op.name() << ' ';
    out_ << "on " << chain->slots.size() << " of";
    for (const ValueId input : node_.inputs) out_ << " %" << input;
  }

  void operator()(const std::shared_ptr<const LoopTable>& table) const {
    out_ << table->loops.size() << " x " << to_text(table->loops.front()) << " of";
    for (const ValueId input : node_.inputs) out_ << " %" << input;
  }

  void operator()(const std::shared_ptr<const Pulls>& pulls) const {
    out_ << name_of(pulls->kind) << " of";
    for (const ValueId input : node_.inputs) out_ << " %" << input;
    for (const Pulls::Copy& copy : pulls->copies) {
      out_ << ", " << copy.from << '[' << copy.source << ':' << copy.source + copy.count << "] to " << copy.target;
      if (copy.repeats > 1) out_ << " x " << copy.repeats << " by " << copy.source_step << " and " << copy.target_step;
    }
  }

  void operator()(const std::shared_ptr<const BucketLayout>& /*layout*/) const {
    out_ << "bucket of";
    for (const ValueId input : node_.inputs) out_ << " %" << input;
  }

  template <typename T>
  void operator()(const std::vector<T>& list) const {
    out_ << '[';
    for (size_t i = 0; i < list.size(); ++i) {
      if (i > 0) out_ << ", ";
      (*this)(static_cast<T>(list[i]));
    }
    out_ << ']';
  }

 private:
  std::ostream& out_;
  const Node& node_;
};

void print_values(std::ostream& out, const Graph& graph, const std::vector<ValueId>& values) {
  const char* separator = "";
  for (const ValueId value : values) {
    out << separator;
    separator = ", ";
    if (value == kNoValue) {
      out << '_';
    } else {
      out << '%' << value << ": " << to_text(graph.values[value]);
    }
  }
}

}  // namespace

std::string to_text(const Graph& graph, const Node& node) {
  std::ostringstream out;
  print_values(out, graph, node.outputs);
  out << (node.outputs.empty() ? "" : " = ") << node.op.name() << '(';
  const char* separator = "";
  for (const Arg& arg : node.args) {
    if (arg.name == kVaries) continue;
    out << std::exchange(separator, ", ") << arg.name << '=';
    std::visit(ArgPrinter(out, node), arg.value);
  }
  // A release has operands, but no schema that names them.
  for (size_t i = 0; i < node.inputs.size() && node.args.empty(); ++i)
    out << std::exchange(separator, ", ") << '%' << node.inputs[i];
  out << ')';
  return out.str();
}

std::string to_text(const Graph& graph) {
  std::ostringstream out;
  out << "inputs ";
  print_values(out, graph, graph.inputs);
  out << '\n';
  for (const Node& node : graph.nodes) out << '@' << node.device << ' ' << to_text(graph, node) << '\n';
  out << "outputs ";
  print_values(out, graph, graph.outputs);
  out << '\n';
  return out.str();
}

}  // namespace tutti
