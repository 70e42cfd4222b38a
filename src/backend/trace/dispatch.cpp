#include "backend/trace/dispatch.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "backend/device/context.h"
#include "backend/ops/tensor_ops.h"
#include "backend/ops/transfer.h"
#include "backend/trace/access.h"
#include "backend/trace/autograd_state.h"
#include "backend/trace/infer.h"
#include "observe/journal.h"
#include "runtime/boxed.h"
#include "runtime/host.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using torch::jit::Stack;

class MetadataCache {
 public:
  std::shared_ptr<const OutputMetadata> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto* known = cache_.find(key);
    return known != nullptr ? *known : nullptr;
  }

  std::shared_ptr<const OutputMetadata> insert(const Key& key, std::shared_ptr<const OutputMetadata> metadata) {
    const std::scoped_lock lock(mutex_);
    return cache_.insert(key, std::move(metadata));
  }

 private:
  std::mutex mutex_;
  LruCache<std::shared_ptr<const OutputMetadata>> cache_{size_t{1} << 14};
};

MetadataCache& metadata_cache() {
  static auto* const all = new MetadataCache;
  return *all;
}

/// The tensors that take a call's results: its targets, resized if need be, and then new ones.
class Destinations {
 public:
  Destinations(const Arguments& arguments, const OutputMetadata& metadata)
      : arguments_(arguments), metadata_(metadata) {
    for (size_t i = arguments.targets().size(); i < metadata.strides.size(); ++i) {
      const std::optional<Type>& type = metadata.call->results[i];
      fresh_.push_back(type ? blank(type->shape, metadata.strides[i], to_aten(type->dtype)) : at::Tensor());
    }
  }

  void fill(Recording& recording, std::span<ValueRef> values) {
    const size_t targets = arguments_.targets().size();
    for (size_t i = 0; i < values.size(); ++i) {
      if (!values[i]) continue;
      if (i >= targets) {
        recording.store(storage_handle_of(fresh_[i - targets].storage()), std::move(values[i]));
        continue;
      }
      const at::Tensor& target = *arguments_.targets()[i];
      if (target.sizes() != values[i]->type->shape) set_geometry(target, values[i]->type->shape, metadata_.strides[i]);
      write(recording, target, std::move(values[i]));
    }
  }

  /// `others` holds the returns that are not tensors.
  Stack returns(Stack others = {}) && {
    const c10::FunctionSchema& schema = arguments_.info().op.schema();
    others.resize(schema.returns().size());
    at::Tensor* next = fresh_.data();
    auto length = metadata_.list_lengths.begin();
    for (size_t i = 0; i < others.size(); ++i) {
      const c10::Argument& result = schema.returns()[i];
      if (result.alias_info() != nullptr) {
        others[i] = aliased_argument(*result.alias_info());
      } else if (!holds_tensors(result.type())) {
        continue;
      } else if (result.type()->kind() == c10::TypeKind::ListType) {
        const size_t count = *length++;
        others[i] = std::vector<at::Tensor>(next, next + count);
        next += count;
      } else if (next->defined() || result.type()->kind() == c10::TypeKind::TensorType) {
        others[i] = std::move(*next++);
      } else {
        ++next;
      }
    }
    return others;
  }

 private:
  const c10::IValue& aliased_argument(const c10::AliasInfo& alias) const {
    const OpInfo& info = arguments_.info();
    for (const size_t position : info.written) {
      if (*info.op.schema().arguments()[position].alias_info() == alias) return arguments_.values()[position];
    }
    throw Error(info.name + " returns a view in a way that tutti does not support. Run it on the CPU.");
  }

  const Arguments& arguments_;
  const OutputMetadata& metadata_;
  c10::SmallVector<at::Tensor, 2> fresh_;
};

Stack record(const Arguments& arguments, const OutputMetadata& metadata) {
  Destinations destinations(arguments, metadata);
  PendingOp op{.call = metadata.call, .numbers = arguments.numbers()};
  const Rule* rule = arguments.info().rule;
  op.fallible = rule != nullptr && rule->fallible;
  if ((op.fallible || rule == nullptr) && !in_backward_pass()) {
    if (std::string line = host().line(); !line.empty()) op.line = std::make_shared<const std::string>(std::move(line));
  }
  Recorder::get().record(arguments.tensors(), [&](Recording& recording) {
    for (size_t i = 0; i < metadata.call->node.inputs.size(); ++i)
      op.inputs.push_back(read(recording, *arguments.tensors()[i]));
    auto outputs = recording.append(std::move(op));
    destinations.fill(recording, {outputs.data(), outputs.size()});
  });
  return std::move(destinations).returns();
}

/// For a custom op, which may keep or write to them. Operands that share a storage share the copy of it.
std::vector<at::Tensor> private_copies(const Arguments& arguments, const Download& download) {
  const auto& operands = arguments.tensors();
  std::vector<at::Tensor> copies;
  for (size_t i = 0; i < operands.size(); ++i) {
    const at::Tensor& operand = *operands[i];
    const at::Tensor& values = download.tensors()[i];
    const auto is_alias = [&](const at::Tensor* other) { return other->numel() > 0 && other->is_alias_of(operand); };
    if (operand.numel() == 0 || std::ranges::count_if(operands, is_alias) == 1) {
      copies.push_back(values.clone());
      continue;
    }
    const size_t first = std::ranges::find_if(operands, is_alias) - operands.begin();
    const auto elements = static_cast<int64_t>(operand.storage().nbytes() / operand.itemsize());
    const at::Tensor whole =
        first < i ? copies[first]
                  : values.as_strided({elements}, {1}, values.storage_offset() - operand.storage_offset()).clone();
    copies.push_back(at::empty({0}, values.options())
                         .set_(whole.storage(), operand.storage_offset(), operand.sizes(), operand.strides()));
  }
  return copies;
}

/// What it has written to its targets, and then its own results.
std::vector<at::Tensor> call_custom(const OpInfo& info, Stack& stack) {
  std::vector<at::Tensor> results;
  for (const size_t position : info.written) {
    for_each_tensor(stack[position], [&](const at::Tensor& target) {
      if (target.defined()) results.push_back(target);
    });
  }
  std::ranges::move(call_purely(info.op, {}, stack), std::back_inserter(results));
  return results;
}

/// The call's arguments as the CPU's kernel takes them.
Stack on_host(const Arguments& arguments, const Download& download) {
  Stack stack;
  const std::vector<at::Tensor> tensors =
      arguments.info().is_builtin ? download.tensors() : private_copies(arguments, download);
  auto next = tensors.begin();
  for (size_t i = 0; i < arguments.values().size(); ++i) {
    const c10::IValue& value = arguments.values()[i];
    if (value.isDevice()) {
      stack.emplace_back(at::Device(at::kCPU));
    } else if (is_generator(arguments.info().op.schema().arguments()[i])) {
      stack.push_back(arguments.generator());
    } else {
      stack.push_back(
          map_tensors(value, [&](const at::Tensor& tensor) { return is_tutti(tensor) ? *next++ : tensor; }));
    }
  }
  return stack;
}

Stack run_at_once(const Arguments& arguments) {
  const OpInfo& info = arguments.info();
  Recorder& recorder = Recorder::get();
  const std::shared_ptr<Pool> pool = Context::get().pool();
  std::vector<std::optional<Type>> types;
  OutputMetadata metadata;
  std::vector<ValueRef> values;
  Stack stack;
  double elements = 0;
  int64_t bytes = 0;
  {
    const Download download(arguments.tensors());
    const double start = Journal::steady_seconds();
    pool->on_host([&] {
      stack = on_host(arguments, download);
      for (at::Tensor& result :
           info.is_builtin ? call_purely(info.op, info.written, stack) : call_custom(info, stack)) {
        types.emplace_back();
        metadata.strides.emplace_back();
        values.emplace_back();
        if (!result.defined()) continue;
        if (result.layout() != at::kStrided || result.is_nested() || result.is_quantized() || !result.is_cpu()) {
          throw Error(info.name + " gives a kind of tensor that tutti does not support. Run it on the CPU.");
        }
        if (!info.is_builtin) result = result.clone();
        types.back() = type_of(result);
        metadata.strides.back() = result.strides().vec();
        values.back() = value_of(DistributedBuffer::on_host(result));
        bytes += static_cast<int64_t>(result.nbytes());
        elements += static_cast<double>(result.numel());
      }
    });
    journal().fell_back(info.name, Journal::steady_seconds() - start);
  }
  pool->executor().change_stats([&](Stats& stats) {
    ++stats.unsplit_ops[info.name];
    stats.devices.front().flops += elements;
  });
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& result = info.op.schema().returns()[i];
    if (result.alias_info() == nullptr && stack[i].isList() && holds_tensors(result.type())) {
      metadata.list_lengths.push_back(stack[i].toListRef().size());
    }
  }
  metadata.call = std::make_shared<const Call>(arguments.node_for(info.op), std::move(types));
  if (info.learnable && arguments.recordable())
    metadata_cache().insert(arguments.key(), std::make_shared<const OutputMetadata>(metadata));

  recorder.before_upload(bytes);
  Destinations destinations(arguments, metadata);
  recorder.record(arguments.tensors(), [&](Recording& recording) { destinations.fill(recording, values); });
  return std::move(destinations).returns(std::move(stack));
}

/// Null if it must run at once.
std::shared_ptr<const OutputMetadata> metadata_of(const Arguments& arguments) {
  if (!arguments.info().ruled && !arguments.info().learnable) return nullptr;
  if (auto known = metadata_cache().find(arguments.key())) return known;
  std::shared_ptr<const OutputMetadata> inferred = infer(arguments);
  return inferred ? metadata_cache().insert(arguments.key(), std::move(inferred)) : nullptr;
}

/// Null if it must run at once. Other machines may lack the op, and a node's operands cannot share what it writes.
std::shared_ptr<const OutputMetadata> metadata_of_custom(const Arguments& arguments) {
  const auto is_shared = [&](const at::Tensor* target) {
    return std::ranges::count_if(arguments.tensors(), [&](const at::Tensor* x) { return x->is_alias_of(*target); }) > 1;
  };
  if (Context::get().pool()->hardware().cluster().ranks() > 1 || std::ranges::any_of(arguments.targets(), is_shared))
    return nullptr;
  // A fake kernel is asked at every call, since the scalars that the key leaves out may decide a shape.
  if (const std::shared_ptr<const OutputMetadata> metadata = infer_by_fake_kernel(arguments)) {
    Key key = arguments.key();
    for (const std::optional<Type>& type : metadata->call->results) type ? key.add_type(*type) : key.add(-1);
    for (const size_t length : metadata->list_lengths) key.add(static_cast<int64_t>(length));
    return metadata_cache().insert(key, metadata);
  }
  return arguments.info().ruled ? metadata_of(arguments) : nullptr;
}

Stack call(const OpInfo& info, std::span<c10::IValue> values) {
  const Arguments arguments(info, values);
  for (const at::Tensor* target : arguments.targets()) {
    at::assert_no_internal_overlap(*target);
    for (const at::Tensor* operand : arguments.tensors()) {
      if (info.refuses_overlap && operand->is_alias_of(*target)) at::assert_no_partial_overlap(*target, *operand);
    }
  }
  if (!arguments.recordable()) return run_at_once(arguments);
  const auto metadata = info.is_builtin ? metadata_of(arguments) : metadata_of_custom(arguments);
  return metadata ? record(arguments, *metadata) : run_at_once(arguments);
}

}  // namespace

void dispatch(const c10::OperatorHandle& op, Stack* stack) {
  translating_errors([&] {
    Recorder::get();
    const size_t count = op.schema().arguments().size();
    Stack returns = call(*info_for(op), std::span(*stack).last(count));
    torch::jit::drop(*stack, count);
    for (c10::IValue& value : returns) stack->push_back(std::move(value));
  });
}

}  // namespace tutti
