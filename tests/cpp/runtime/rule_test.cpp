// Every rule against its op: each legal split, through the real planner and executor, gives the stock results.
#include <ATen/core/Formatting.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "plan/search/candidate.h"
#include "rules/table.h"
#include "runtime/boxed.h"
#include "runtime/exec/executor.h"
#include "runtime/rule_call.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using Tensors = std::vector<at::Tensor>;

std::vector<std::string> ruled_ops() {
  std::vector<std::string> ops;
  for (const auto& entry : rule_table().rules()) ops.push_back(entry.first);
  std::ranges::sort(ops);
  return ops;
}

/// Every whole factor that may be split, and every outer, middle and inner part of one.
std::vector<Split> axes_of(const Signature& signature) {
  std::vector<Split> splits;
  for (int factor = 0; factor < std::ssize(signature.factors); ++factor) {
    const auto [total, split] = signature.factors[factor];
    const Stencil* stencil = signature.stencil_of(factor);
    const Signature::Placed* placed = signature.placed_of(factor);
    if (stencil != nullptr && stencil->split().factor == factor) splits.push_back({.factor = factor, .size = total});
    const int64_t outers = split == Splittable::kAny || (placed != nullptr && placed->has_stripes) ? total
                           : placed != nullptr                                                     ? 2
                                                                                                   : 1;
    for (int64_t outer = 1; outer < outers; ++outer) {
      for (int64_t size = 2; outer * size <= total; ++size) {
        if (total % (outer * size) == 0) splits.push_back({factor, outer, size, total / (outer * size)});
      }
    }
  }
  return splits;
}

/// A view takes its split from its neighbours, so it is put between two copies.
void surround_with_copies(Graph& graph) {
  const auto copy = [&](ValueId source) {
    const Type type = graph.values[source];
    return Node{OpKind::kConvert,
                {{"self", Operand{0}}, {"dtype", static_cast<int64_t>(type.dtype)}, {"order", Ints{}}},
                {source},
                {graph.add_value(type)}};
  };
  Node view = graph.nodes.front();
  const Node before = copy(view.inputs.front());
  const Node after = copy(view.outputs.front());
  view.inputs = before.outputs;
  graph.nodes = {before, view, after};
  graph.outputs = after.outputs;
}

/// The call as a graph. Its results have the dtypes of `stock`, or else are doubles.
Graph graph_of(const SampleCall& call, const Signature& signature, const Tensors& stock) {
  Graph graph{.values = call.types(), .nodes = {call.node}, .inputs = call.node.inputs, .outputs = {}};
  for (size_t i = 0; i < signature.results.size(); ++i) {
    ValueId output = kNoValue;
    if (signature.results[i].present) {
      output = graph.add_value(stock.empty() ? Type{DType::kDouble, signature.shape_of(signature.results[i].dims)}
                                             : type_of(stock[i]));
      graph.outputs.push_back(output);
    }
    graph.nodes.front().outputs.push_back(output);
  }
  if (find_rule(call.node.op.name())->view) surround_with_copies(graph);
  return graph;
}

/// `node` split on `split`, and the other nodes as that leads them to be.
NodeSplits follow(const Analysis& analysis, int node, const Split& split) {
  const Signature& signature = *analysis.signatures[node];
  Propagator propagator(analysis);
  const auto spread = [&](ValueId value, const Dims& dims) {
    if (const auto shard_dim = signature.shard_dim_of(dims, split))
      propagator.commit(propagator.spread({value, *shard_dim}, Reach::kAll));
  };
  const Node& own = analysis.graph.nodes[node];
  for (size_t i = 0; i < own.inputs.size(); ++i) spread(own.inputs[i], signature.operands[i]);
  for (size_t i = 0; i < own.outputs.size(); ++i) spread(own.outputs[i], signature.results[i].dims);
  NodeSplits splits = propagator.splits();
  splits[node] = split;
  return splits;
}

/// The call that the recorder tries on the stock kernel, and its signature.
std::pair<SampleCall, Signature> smallest_shard(SampleCall call, Signature signature, int filler) {
  for (Factor& factor : signature.factors) {
    if (factor.split != Splittable::kNever) factor.size = 2;
  }
  signature.write_sizes(call.node);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    call.inputs[i] = call.inputs[i].new_full(signature.shape_of(signature.operands[i]), filler);
  }
  return {call, signature};
}

at::Tensor indices_of_maxima(const SampleCall& backward) {
  Node forward = backward.node;
  forward.op = forward.op.name().substr(0, forward.op.name().rfind('_'));
  return BoxedCall(forward)(backward.inputs, backward.numbers).back();
}

testing::AssertionResult has_shapes(const Tensors& results, const Signature& signature) {
  if (results.size() != signature.results.size()) return testing::AssertionFailure() << results.size() << " results";
  for (size_t i = 0; i < results.size(); ++i) {
    const Shape shape = signature.shape_of(signature.results[i].dims);
    if (signature.results[i].present && (!results[i].defined() || results[i].sizes() != shape)) {
      return testing::AssertionFailure() << "result " << i << " is not " << to_text(shape);
    }
  }
  return testing::AssertionSuccess();
}

/// Whether the recorder would record the call, and not run it at once.
bool is_recorded(const SampleCall& call, const Signature& signature) {
  for (const int filler : {0, 1}) {
    const auto [shard, smallest] = smallest_shard(call, signature, filler);
    if (const auto results = call_stock(shard)) return has_shapes(*results, smallest);
  }
  return false;
}

testing::AssertionResult agree(const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i].sizes() != expected[i].sizes() || actual[i].dtype() != expected[i].dtype() ||
        !actual[i].allclose(expected[i], 1e-10, 1e-12, true)) {
      return testing::AssertionFailure() << "result " << i << " is\n" << actual[i] << "\nand not\n" << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

class EveryRule : public testing::Test {
 protected:
  Tensors run(const SampleCall& call, const Analysis& analysis, const NodeSplits& splits, int devices,
              int micro_batches = 1) {
    const Graph& graph = analysis.graph;
    auto& [hardware, executor] = pools_[{kind_, devices}];
    if (!executor) {
      Config config;
      config.assumed = Assumed::kCpu;
      for (int i = 0; i < devices; ++i) config.devices.push_back({kind_, kind_ == DeviceKind::kCpu ? 0 : i});
      hardware = std::make_shared<Hardware>(config, [](const std::string&) {});
      executor = std::make_unique<Executor>(hardware);
    }
    const Problem problem{.graph = graph,
                          .inputs = std::vector<Problem::Input>(graph.inputs.size()),
                          .replaces = std::vector<int>(graph.outputs.size(), -1),
                          .cluster = hardware->cluster(),
                          .strategy = Strategy::kData};
    ByAxis<Splits> by_axis{Splits(splits.size()), Splits(splits.size())};
    by_axis[kOuter].splits = splits;
    by_axis[kOuter].roles.assign(splits.size(), Role::kBatch);
    const Candidate candidate(problem, analysis, by_axis, nullptr,
                              {ParallelConfig::Parallelism::kBatch, 1, micro_batches});
    const auto request = std::make_shared<const PlanRequest>(Key(), problem, Lineage::plain(graph));
    const auto program =
        std::make_shared<const Program>(for_each_device(candidate.finish(), problem), problem.cluster, request);
    const auto section = std::make_shared<Section>(std::make_shared<Author>());
    Launch launch{.inputs = {}, .outputs = {}, .numbers = call.numbers, .request = request, .sections = {{section}}};
    for (const at::Tensor& input : call.inputs) launch.inputs.push_back({DistributedBuffer::on_host(input)});
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      launch.outputs.push_back(
          {std::make_shared<DistributedBuffer>(graph.values[graph.outputs[i]], program->plan.output_shardings[i], 0)});
    }
    executor->submit(program, launch);
    executor->wait_until_at_most(0, 60);
    if (const auto failure = section->author->hear()) failure->raise(call.text + ": ");
    Tensors results;
    for (const Launch::Output& output : launch.outputs) results.push_back(output.buffer->whole(wait_forever));
    return results;
  }

  Tensors run_whole(const SampleCall& call, const Graph& graph) {
    return run(call, Analysis(graph), NodeSplits(graph.nodes.size()), 1);
  }

  /// Adds the number of distinct ways to split the graph to `ways`.
  void check_splits(const SampleCall& call, const Graph& graph, const Tensors& expected, int& ways) {
    const Analysis analysis(graph);
    std::vector<NodeSplits> tried;
    for (int node = 0; node < std::ssize(graph.nodes); ++node) {
      ASSERT_TRUE(analysis.signatures[node]) << to_text(graph);
      for (const Split& split : axes_of(*analysis.signatures[node])) {
        const NodeSplits splits = follow(analysis, node, split);
        if (std::ranges::count(tried, splits) > 0) continue;
        tried.push_back(splits);
        ++ways;
        // On more devices, a shard is narrower than its halo.
        const bool has_halo = analysis.signatures[node]->stencil_of(split.factor) != nullptr;
        for (const int devices : has_halo ? std::vector{2, 3, 7} : std::vector{2, 3}) {
          // On two devices, each also does two micro-batches if the factor is long enough.
          ASSERT_TRUE(agree(run(call, analysis, splits, devices, devices == 2 ? 2 : 1), expected))
              << "with factor " << split.factor << " of " << graph.nodes[node].op.name() << " split as " << split.outer
              << " x [" << split.size << "] x " << split.inner << " on " << devices << " devices";
        }
      }
    }
  }

  void check(const SampleCall& call, int& ways) {
    SCOPED_TRACE(call.text);
    const auto signature = signature_of(call.node, call.types());
    ASSERT_TRUE(signature) << "the rule declines";
    Tensors stock;
    if (!is_planners(call.node.op.name())) {
      ASSERT_NO_THROW(stock = BoxedCall(call.node)(call.inputs, call.numbers));
      ASSERT_TRUE(has_shapes(stock, *signature));
      EXPECT_TRUE(is_recorded(call, *signature));
    }
    const Graph graph = graph_of(call, *signature, stock);
    Tensors expected = stock.empty() ? run_whole(call, graph) : Tensors();
    for (size_t i = 0; i < stock.size(); ++i) {
      if (signature->results[i].present) expected.push_back(stock[i]);
    }
    // A formula takes the place of its op in any plan, so this checks it too.
    ASSERT_TRUE(agree(run_whole(call, graph), expected));
    check_splits(call, graph, expected, ways);
    if (std::ranges::count(signature->factors, Splittable::kRewritten, &Factor::split) > 0) {
      ASSERT_NE(find_rule(call.node.op.name())->rewrite, nullptr);
      check_splits(call, rewritten(graph), expected, ways);
    }
    if (find_rule(call.node.op.name())->needs_rewrite != nullptr)
      check_splits(call, rewritten(graph, {.devices = 64, .huge_bytes = 1}), expected, ways);
  }

  void use(DeviceKind kind) { kind_ = kind; }

  void check_all() {
    for (const std::string& op : ruled_ops()) {
      std::vector<SampleCall> samples = samples_of(op);
      for (SampleCall& call : samples) {
        // The CPU's kernel reads this buffer and CUDA's computes it again, so it must be what the forward pass saves.
        if (op == "aten::log_sigmoid_backward") call.inputs[2] = call.inputs[1].abs().neg_().exp_();
        // And each maximum must lie in its own window.
        if (op.ends_with("_with_indices_backward")) call.inputs[2] = indices_of_maxima(call);
      }
      EXPECT_FALSE(samples.empty()) << op << " needs an entry in rule_samples.cpp";
      int ways = 0;
      for (const SampleCall& call : samples) check(call, ways);
      const bool reduces_everything = op == "aten::prod" || op == "aten::median" || op == "aten::nanmedian";
      const bool made_whole = op == "tutti::linspace" || op == "aten::tril_indices" || op == "aten::triu_indices";
      EXPECT_EQ(ways == 0, reduces_everything || made_whole) << op << " was split in " << ways << " ways";
    }
  }

 private:
  PlainDispatch plain_;
  DeviceKind kind_ = DeviceKind::kCpu;
  std::map<std::pair<DeviceKind, int>, std::pair<std::shared_ptr<Hardware>, std::unique_ptr<Executor>>> pools_;
};

TEST_F(EveryRule, NamesAnOpThatReachesTheBackend) {
  for (const std::string& op : ruled_ops()) {
    if (is_planners(op)) continue;
    ASSERT_NO_THROW(find_op(op)) << op;
    const auto has = [&](c10::DispatchKey key) { return find_op(op).hasKernelForDispatchKey(key); };
    // The backend takes over a few ops that have both a decomposition and a kernel.
    EXPECT_TRUE(!has(c10::DispatchKey::CompositeImplicitAutograd) || has(c10::DispatchKey::PrivateUse1)) << op;
    EXPECT_FALSE(find_op(op).schema().is_mutable()) << op;
  }
}

TEST_F(EveryRule, GivesTheStockResultsHoweverItIsSplit) { check_all(); }

TEST_F(EveryRule, GivesThemOnAcceleratorsToo) {
  use(DeviceKind::kSim);
  check_all();
}

TEST_F(EveryRule, HasAFormulaThatKeepsNaNAndInfinities) {
  for (const std::string& op : ruled_ops()) {
    if (find_rule(op)->formula == nullptr) continue;
    int fused = 0;
    for (const SampleCall& call : samples_of(op, 's')) {
      const Tensors stock = call_stock(call).value();
      Graph graph = graph_of(call, signature_of(call.node, call.types()).value(), stock);
      Tensors expected;
      for (size_t i = 0; i < stock.size(); ++i) {
        if (graph.nodes.front().outputs[i] != kNoValue) expected.push_back(stock[i]);
      }
      for (const DeviceKind kind : {DeviceKind::kCpu, DeviceKind::kSim}) {
        use(kind);
        EXPECT_TRUE(agree(run_whole(call, graph), expected)) << call.text;
      }
      // A loss has its formula only behind its guard, and moments have theirs only for floats.
      graph.nodes.front().set("guarded", true);
      if (op == "tutti::moments") graph.values.front().dtype = DType::kFloat;
      fused += loop_of(graph, graph.nodes.front()) ? 1 : 0;
    }
    EXPECT_GT(fused, 0) << "no sample of " << op << " uses its formula";
  }
}

// Shrinking a factor hides a mismatch in it from the stock kernel, so the rule has to see that itself.
TEST_F(EveryRule, RecordsNoCallWhoseSizesStockRefuses) {
  for (const std::string& op : ruled_ops()) {
    if (is_planners(op)) continue;
    for (const SampleCall& valid : samples_of(op)) {
      const Signature original = signature_of(valid.node, valid.types()).value();
      const auto splits = [&](int factor) { return original.factors[factor].split != Splittable::kNever; };
      for (size_t i = 0; i < valid.inputs.size(); ++i) {
        for (int dim = 0; dim < valid.inputs[i].dim(); ++dim) {
          if (std::ranges::none_of(original.operands[i][dim], splits)) continue;
          SampleCall call = valid;
          Shape longer = call.inputs[i].sizes().vec();
          ++longer[dim];
          call.inputs[i] = call.inputs[i].new_zeros(longer);
          const auto signature = signature_of(call.node, call.types());
          if (!signature || !is_recorded(call, *signature)) continue;
          const auto stock = call_stock(call);
          EXPECT_TRUE(stock && has_shapes(*stock, *signature)) << call.text << " with " << to_text(longer);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tutti
