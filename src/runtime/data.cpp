#include "runtime/data.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "runtime/exec/checks.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

struct LocalData {
  std::mutex mutex;
  std::shared_ptr<const Dataset> dataset;
  /// The last batch that was loaded, by its seed, and which of its rows any field has needed.
  int64_t seed = 0;
  std::vector<bool> needed;
};

LocalData& local_data() {
  static auto* const data = new LocalData;
  return *data;
}

/// Calls `action` with each run of needed rows, and the first row of that.
void for_each_run(const wire::Recipe& recipe, const std::vector<bool>& needed,
                  c10::function_ref<void(const Samples&, int64_t)> action) {
  for (auto begin = std::ranges::find(needed, true); begin != needed.end();) {
    const auto end = std::find(begin, needed.end(), false);
    const int64_t first = begin - needed.begin();
    const auto indices = recipe.indices.begin() + first;
    action({{indices, indices + (end - begin)}, recipe.seed + first}, first);
    begin = std::find(end, needed.end(), true);
  }
}

void load_rows(const wire::Recipe& recipe, const std::vector<bool>& needed, const at::Tensor& rows) {
  LocalData& data = local_data();
  std::unique_lock lock(data.mutex);
  const std::shared_ptr<const Dataset> dataset = data.dataset;
  if (!dataset) throw Error("this machine has no dataset. Name one with: tutti run --data package.module:function");
  if (std::exchange(data.seed, recipe.seed) != recipe.seed) data.needed.clear();
  data.needed.resize(needed.size());
  for (size_t row = 0; row < needed.size(); ++row) data.needed[row] = data.needed[row] || needed[row];
  lock.unlock();
  for_each_run(recipe, needed, [&](const Samples& samples, int64_t first) {
    dataset->load(samples, recipe.field, rows.narrow(0, first, std::ssize(samples.indices)));
  });
}

/// Takes the plan's views of the batch, which has no contents yet, to see where each upload lies in it.
std::vector<bool> uploaded_rows(const Program& program, ValueId value, const at::Tensor& batch,
                                std::span<const Number> numbers) {
  std::vector<bool> needed(batch.size(0));
  std::map<ValueId, at::Tensor> views{{value, batch}};
  Checks none;
  for (int n = 0; n < std::ssize(program.kernels); ++n) {
    const Node& node = program.plan.program.nodes[n];
    const auto source = node.inputs.empty() ? views.end() : views.find(node.inputs.front());
    if (source == views.end() || source->second.numel() == 0) continue;
    at::Tensor view = source->second;
    if (node.device == kHost) {
      program.kernels[n]({nullptr, {&view, 1}, {&views[node.outputs.front()], 1}, numbers, none, n});
    } else if (view.is_alias_of(batch)) {
      const auto reach = at::detail::computeStorageNbytes(view.sizes(), view.strides(), 1, view.storage_offset());
      const int64_t row = batch.numel() / batch.size(0);
      std::fill(needed.begin() + view.storage_offset() / row,
                needed.begin() + (static_cast<int64_t>(reach) + row - 1) / row, true);
    } else {
      needed.assign(needed.size(), true);
    }
  }
  return needed;
}

}  // namespace

void set_dataset(Dataset dataset) {
  if (dataset.identity.empty() || !dataset.load) throw Error("a dataset needs an identity, and a function that loads.");
  const std::scoped_lock lock(local_data().mutex);
  if (local_data().dataset) throw Error("this process has a dataset already.");
  local_data().dataset = std::make_shared<const Dataset>(std::move(dataset));
}

std::string dataset_identity() {
  const std::scoped_lock lock(local_data().mutex);
  return local_data().dataset ? local_data().dataset->identity : "";
}

void load_all_rows(const wire::Recipe& recipe, const at::Tensor& rows) {
  load_rows(recipe, std::vector(recipe.indices.size(), true), rows);
}

at::Tensor load_uploaded_rows(const wire::Recipe& recipe, const Program& program, ValueId value,
                              std::span<const Number> numbers) {
  const Type& type = program.plan.program.values[value];
  TORCH_CHECK(type.rank() > 0 && type.shape.front() == std::ssize(recipe.indices),
              "a batch does not have a row for each sample");
  const at::Tensor batch = at::detail::empty_cpu(type.shape, to_aten(type.dtype));
  load_rows(recipe, uploaded_rows(program, value, batch, numbers), batch);
  return batch;
}

void prepare_rows(const wire::Announce& batch) {
  std::unique_lock lock(local_data().mutex);
  const std::shared_ptr<const Dataset> dataset = local_data().dataset;
  std::vector<bool> needed = local_data().needed;
  lock.unlock();
  if (!dataset || !dataset->prepare) return;
  // A shorter batch is divided in another way.
  if (needed.size() != batch.recipe.indices.size() && std::ranges::count(needed, false) > 0) return;
  needed.resize(batch.recipe.indices.size(), !needed.empty());
  for_each_run(batch.recipe, needed, [&](const Samples& samples, int64_t) { dataset->prepare(samples); });
}

}  // namespace tutti
