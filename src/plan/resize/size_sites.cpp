#include "plan/resize/size_sites.h"

#include <algorithm>
#include <array>
#include <memory>

#include "ir/collective.h"
#include "ir/loop.h"

namespace tutti {
namespace {

class Finder {
 public:
  explicit Finder(SizeSites& sites) : sites_(sites) {}

  void add(int64_t& size) { sites_.sizes.push_back(&size); }

  void add(std::span<int64_t> sizes) {
    for (int64_t& size : sizes) add(size);
  }

  void add(Shards& shards) {
    for (Shard& shard : shards) {
      add(shard.begin);
      add(shard.end);
    }
  }

  void add(Sharding& sharding) {
    for (Placement& placement : sharding.axes) {
      if (placement.kind != Placement::Kind::kShard) continue;
      for (int64_t* size : {&placement.shard_dim.outer, &placement.shard_dim.size, &placement.shard_dim.inner})
        add(*size);
      add(placement.shards);
    }
  }

  void add(Node& node) {
    const size_t first = next();
    for (Arg& arg : node.args) {
      std::visit([&](auto& value) { this->add_argument(node, arg.name, value); }, arg.value);
    }
    // What becomes of an ignored label depends on whether it is among the classes.
    const auto* ignored = std::get_if<int64_t>(node.find("ignore_index"));
    if (node.op == OpKind::kGuard && ignored != nullptr && *ignored >= 0) fix_from(first);
  }

 private:
  size_t next() const { return sites_.sizes.size(); }

  void fix_from(size_t first) {
    for (size_t place = first; place < next(); ++place) sites_.fixed.push_back(place);
  }

  template <typename T>
  void add_argument(const Node& node, std::string_view name, T& value) {
    if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, Ints>) {
      if (states_sizes(node.op, name)) add(value);
    }
    if constexpr (std::is_same_v<T, Ints>) {
      // Each begins with a dimension.
      if ((name == "shard_dim" || (name == "shard" && node.op.is_builtin())) && !value.empty())
        add(std::span(value).subspan(1));
    } else if constexpr (std::is_same_v<T, double>) {
      sites_.constants.push_back(&value);
    } else if constexpr (std::is_same_v<T, Fusion>) {
      for (Fusion::Source& source : value.sources) {
        if (auto* constant = std::get_if<double>(&source)) sites_.constants.push_back(constant);
      }
    } else if constexpr (requires { value.use_count(); }) {
      const auto own = std::make_shared<std::remove_const_t<typename T::element_type>>(*value);
      value = own;
      add_body(*own);
    }
  }

  void add_body(Chain& chain) {
    for (Chain::Link& link : chain.links) add(link.node);
  }

  void add_body(LoopTable& table) {
    for (Loop& loop : table.loops) {
      add(std::span(loop.sizes).first(loop.outer));
      const size_t columns = next();
      add(std::span(loop.sizes).subspan(loop.outer));
      // Its rows must fit into a block's registers.
      if (loop.has_row_reductions() && loop.has_column_reductions()) fix_from(columns);
      loop.for_each_access([&](Access& access) {
        add(access.offset);
        add(access.strides);
      });
      for (TypedTerm& term : loop.terms) {
        if (term.opcode == Opcode::kArgument) sites_.constants.push_back(&term.value);
      }
    }
  }

  void add_body(Pulls& pulls) {
    for (Pulls::Copy& copy : pulls.copies) {
      for (int64_t* size : {&copy.source, &copy.target, &copy.count, &copy.source_step, &copy.target_step}) add(*size);
    }
  }

  /// Places in a bucket are sums over its tensors.
  void add_body(BucketLayout& layout) {
    using Slice = BucketLayout::Slice;
    for (BucketLayout::Run& run : layout.runs) {
      add(run.offset);
      for (const auto field : {&Slice::rows, &Slice::pitch, &Slice::begin, &Slice::length}) {
        std::vector<size_t>& alike = sites_.proportional.emplace_back();
        for (Slice& slice : run.slices) {
          alike.push_back(next());
          add(slice.*field);
        }
      }
    }
  }

  SizeSites& sites_;
};

}  // namespace

bool states_sizes(const Op& op, std::string_view argument) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"size", "shape", "lengths", "count", "input_size", "input_sizes", "output_size", "repeats", "N", "HxW"});
  // Another library's op may mean anything by them.
  if (!op.is_builtin()) return false;
  if (op == OpKind::kNarrow) return argument == "begin" || argument == "end";
  if (op == OpKind::kGatherStrided || op == OpKind::kScatterStrided) return true;
  return std::ranges::count(kNames, argument) > 0 || (argument == "window" && op.name().starts_with("tutti::"));
}

SizeSites::SizeSites(Plan& plan, Problem& problem) {
  Finder finder(*this);
  for (Type& type : plan.program.values) {
    of_values.push_back(sizes.size());
    finder.add(type.shape);
  }
  of_values.push_back(sizes.size());
  for (Node& node : plan.program.nodes) {
    of_nodes.push_back(sizes.size());
    constants_of_nodes.push_back(constants.size());
    finder.add(node);
  }
  of_nodes.push_back(sizes.size());
  constants_of_nodes.push_back(constants.size());

  for (Sharding& sharding : plan.input_shardings) finder.add(sharding);
  for (Sharding& sharding : plan.output_shardings) finder.add(sharding);
  for (Partition& partition : plan.partitions) finder.add(partition.shards);
  for (Type& type : problem.graph.values) finder.add(type.shape);
  for (Node& node : problem.graph.nodes) finder.add(node);
  for (Problem::Input& input : problem.inputs) finder.add(input.sharding);
}

}  // namespace tutti
