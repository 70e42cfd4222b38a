// Ops that can fail on their data. On CUDA that is an assert which destroys the context, so each is given values that
// are clamped into range, while the true ones go to the host to be judged. The messages are those of the CPU's kernels.
#include "runtime/gpu/guards.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;

/// Up to this many values cost less to copy and read than a kernel that reduces them costs to launch.
constexpr int64_t kMostCopied = 1 << 14;

Tensor least_and_greatest(const Tensor& values) {
  const Tensor both = at::empty({2}, values.options());
  Tensor least = both[0];
  Tensor greatest = both[1];
  at::aminmax_out(least, greatest, values);
  return both;
}

/// Fails the node, later, with `complain(value)` if one is outside the range or is NaN.
template <typename T, typename Complain>
void report(const DeviceCall& call, Tensor values, Range<T> range, Complain complain) {
  if (values.numel() == 0) return;
  if (values.numel() > kMostCopied) {
    values = least_and_greatest(range.exception ? values.masked_fill(values.eq(*range.exception), 0) : values);
  }
  call.frame().check_later(values, [range, complain = std::move(complain)](const Tensor& copy) -> std::string {
    const Tensor plain = copy.to(c10::CppTypeToScalarType<T>::value).contiguous();
    for (const T value : std::span(plain.const_data_ptr<T>(), plain.numel())) {
      if (!(value >= range.least && value <= range.most) && value != range.exception) return complain(value);
    }
    return {};
  });
}

}  // namespace

Tensor harmless(const DeviceCall& call, const Tensor& indices, Range<int64_t> range, Complaint complain) {
  if (indices.numel() == 0) return indices;
  TORCH_CHECK_NOT_IMPLEMENTED(range.least <= range.most, "no index would be harmless");
  Tensor distinct = without_repeats(indices);
  // The bounds must be values of its dtype.
  if (distinct.scalar_type() != at::kLong &&
      (distinct.scalar_type() != at::kInt || range.most >= std::numeric_limits<int32_t>::max())) {
    distinct = distinct.to(at::kLong);
  }
  report(call, distinct, range, std::move(complain));
  const int64_t exception = range.exception.value_or(range.least);
  return distinct.clamp(range.least - (exception < range.least ? 1 : 0), range.most + (exception > range.most ? 1 : 0))
      .expand(indices.sizes());
}

Results run_with(DeviceCall& call, const char* indices, Range<int64_t> range, Complaint complain) {
  call.set(indices, harmless(call, call.tensor(indices), range, std::move(complain)));
  return call.run();
}

namespace {

Range<int64_t> from_either_end(int64_t size) { return {-size, size - 1}; }

const char* out_of_range(int64_t /*index*/) { return "index out of range in self"; }

std::string bad_label(int64_t label) { return c10::str("Target ", label, " is out of bounds."); }

Complaint out_of_bounds(int64_t dim, int64_t size) {
  return [=](int64_t index) {
    return c10::str("index ", index, " is out of bounds for dimension ", dim, " with size ", size);
  };
}

/// The dimension of `self` that `dim` names.
struct IndexedDim {
  explicit IndexedDim(const DeviceCall& call) {
    const Tensor self = call.tensor("self");
    dim = c10::maybe_wrap_dim(call["dim"].toInt(), self.dim());
    if (self.dim() > 0) size = self.size(dim);
  }
  int64_t dim = 0;
  int64_t size = 1;
};

Results embedding(DeviceCall& call) {
  const int64_t rows = call.takes("num_weights") ? call["num_weights"].toInt() : call.tensor("weight").size(0);
  return run_with(call, "indices", below(rows), out_of_range);
}

Results by_slices(DeviceCall& call) { return run_with(call, "index", below(IndexedDim(call).size), out_of_range); }

Results by_elements(DeviceCall& call) {
  const IndexedDim axis(call);
  return run_with(call, "index", below(axis.size), out_of_bounds(axis.dim, axis.size));
}

Results take(DeviceCall& call) {
  const int64_t count = call.tensor("self").numel();
  return run_with(call, "index", from_either_end(count), [count](int64_t index) {
    return c10::str("out of range: tried to access index ", index, " on a tensor of ", count, " elements.");
  });
}

/// CUDA's own kernels wait for the device, to read the value or to count what the mask picks.
Tensor fill_where(const Tensor& self, const Tensor& mask, int64_t first_dim, const Tensor& value) {
  Ints sizes(self.dim(), 1);
  std::copy_n(mask.sizes().begin(), std::min(mask.dim(), self.dim()), sizes.begin() + first_dim);
  return at::where(mask.to(at::kBool).reshape(sizes), value.to(self.scalar_type()), self);
}

Results index_fill(DeviceCall& call) {
  const IndexedDim axis(call);
  const Tensor index =
      harmless(call, call.tensor("index"), from_either_end(axis.size), out_of_bounds(axis.dim, axis.size));
  const Tensor value = call.tensor("value");
  if (value.defined() && !value.is_cpu()) {
    const Tensor mask = at::zeros({axis.size}, value.options().dtype(at::kBool)).index_fill_(0, index, true);
    return {fill_where(call.tensor("self"), mask, axis.dim, value)};
  }
  call.set("index", index);
  return call.run();
}

/// The rules admit a mask only as the one index of a write of one value.
Results by_advanced_indices(DeviceCall& call) {
  const Tensor self = call.tensor("self");
  const std::vector<std::optional<Tensor>> given = call["indices"].toOptionalTensorVector();
  const auto picks_nothing = [](const std::optional<Tensor>& index) {
    return index && index->defined() && index->numel() == 0;
  };
  if (std::ranges::any_of(given, picks_nothing))
    return {call.takes("values") ? self.clone() : self.new_empty(call.result_type().shape)};
  c10::List<std::optional<Tensor>> indices;
  for (const std::optional<Tensor>& index : given) {
    const auto dim = static_cast<int64_t>(indices.size());
    if (!index || !index->defined()) {
      indices.push_back(std::nullopt);
    } else if (index->scalar_type() == at::kBool || index->scalar_type() == at::kByte) {
      const Tensor value = call.tensor("values").reshape({});
      return {fill_where(self, *index, dim, call["accumulate"].toBool() ? self.add(value) : value)};
    } else {
      TORCH_CHECK_NOT_IMPLEMENTED(!index->is_cpu(), "an index is on the host");
      indices.push_back(harmless(call, *index, from_either_end(self.size(dim)), out_of_bounds(dim, self.size(dim))));
    }
  }
  call.set("indices", indices);
  return call.run();
}

Results with_labels(DeviceCall& call, int64_t classes) {
  const int64_t ignored = call["ignore_index"].toInt();
  call.set("ignore_index", std::clamp<int64_t>(ignored, -1, classes));
  return run_with(call, "target", {0, classes - 1, ignored}, bad_label);
}

/// A node of its own, whose result the ops that it guards read. With `ignore_index` it has labels.
Results guard(DeviceCall& call) {
  const std::optional<int64_t> ignored = call["ignore_index"].toOptional<int64_t>();
  if (const std::optional<int64_t> dim = call["dim"].toOptional<int64_t>()) {
    const int64_t size = call["size"].toInt();
    return {harmless(call, call.tensor("self"), call["from_either_end"].toBool() ? from_either_end(size) : below(size),
                     out_of_bounds(*dim, size))};
  }
  return {harmless(call, call.tensor("self"), {0, call["size"].toInt() - 1, ignored},
                   ignored ? Complaint(bad_label) : out_of_range)};
}

Results nll_loss(DeviceCall& call) { return with_labels(call, call.tensor("self").size(1)); }

Results label_weight(DeviceCall& call) {
  const Tensor weight = call.tensor("weight");
  return weight.defined() ? with_labels(call, weight.numel()) : call.run();
}

Results multi_margin_loss(DeviceCall& call) {
  return run_with(call, "target", below(call.tensor("self").size(1)), [](int64_t) { return "target out of range"; });
}

/// A label of -1 ends a sample's list.
Results multilabel_margin_loss(DeviceCall& call) {
  return run_with(call, "target", {-1, call.tensor("self").size(-1) - 1},
                  [](int64_t) { return "argument #2 'target' is out of range"; });
}

Results max_unpool(DeviceCall& call) {
  return run_with(call, "indices", below(product(call["output_size"].toIntVector())),
                  [](int64_t index) { return c10::str("Found an invalid max index: ", index); });
}

Results binary_cross_entropy(DeviceCall& call) {
  for (const auto& [argument, name] : {std::pair("self", "input"), std::pair("target", "target")}) {
    const Tensor values = call.tensor(argument);
    report<double>(call, values, {0, 1},
                   [what = name](double) { return c10::str("all elements of ", what, " should be between 0 and 1"); });
    call.set(argument, values.nan_to_num().clamp_(0, 1));
  }
  return call.run();
}

Results checked(DeviceCall& call) {
  const Tensor self = call.tensor("self");
  report<double>(call, without_repeats(self), {0, call["most"].toDouble()},
                 [message = call["message"].toStringRef()](double) { return message; });
  return {self.clone()};
}

/// A GPU divides an integer by zero without harm, and without complaint.
Results divide(DeviceCall& call) {
  const Type& result = call.result_type();
  if (is_floating(result.dtype) || is_complex(result.dtype) || result.numel() == 0) return call.run();
  const Tensor divisor = without_repeats(call.tensor("other")).to(to_aten(result.dtype));
  const auto judge = [](const Tensor& copy) { return copy.all().item().toBool() ? "" : "ZeroDivisionError"; };
  if (divisor.is_cpu()) {
    TORCH_CHECK(*judge(divisor) == '\0', judge(divisor));
  } else {
    call.frame().check_later(divisor.numel() > kMostCopied ? divisor.all() : divisor, judge);
  }
  return call.run();
}

/// CUDA's own kernel waits for the device, to check the sorter.
Results search_sorted(DeviceCall& call) {
  if (const Tensor sorter = call.tensor("sorter"); sorter.defined()) {
    const Tensor order = harmless(call, sorter, below(sorter.size(-1)),
                                  [](int64_t) { return "torch.searchsorted(): sorter index out of range"; });
    call.set("sorted_sequence", call.tensor("sorted_sequence").gather(-1, order));
    call.set("sorter", c10::IValue());
  }
  return call.run();
}

}  // namespace

bool takes_any_integers(std::string_view op) {
  constexpr auto kOps = std::to_array<std::string_view>(
      {"aten::__ilshift__", "aten::__irshift__", "aten::__lshift__", "aten::__rshift__", "aten::_aminmax",
       "aten::_amp_update_scale_", "aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "aten::_int_mm",
       "aten::_weight_int8pack_mm", "aten::bucketize", "aten::hash_tensor", "aten::isin", "aten::nonzero_static",
       "aten::trace"});
  return std::ranges::count(kOps, op.substr(0, op.find('.'))) > 0;
}

std::vector<LoweringRow> guard_lowerings() {
  return {
      {"aten::embedding aten::embedding_dense_backward", {embedding}},
      {"aten::index_select aten::index_add aten::index_reduce", {by_slices}},
      {"aten::index_copy aten::gather aten::scatter_add aten::scatter.src aten::scatter.value aten::scatter.reduce "
       "aten::scatter.value_reduce aten::scatter_reduce.two",
       {by_elements}},
      {"aten::index_fill.int_Scalar aten::index_fill.int_Tensor", {index_fill}},
      {"aten::index.Tensor aten::index_put aten::_index_put_impl", {by_advanced_indices}},
      {name_of(OpKind::kGuard), {guard, true}},
      {"aten::take aten::put", {take}},

      {"aten::nll_loss_forward aten::nll_loss_backward aten::nll_loss2d_forward aten::nll_loss2d_backward", {nll_loss}},
      {"tutti::label_weight", {label_weight, true}},
      {"aten::multi_margin_loss aten::multi_margin_loss_backward", {multi_margin_loss}},
      {"aten::multilabel_margin_loss_forward aten::multilabel_margin_loss_backward", {multilabel_margin_loss}},
      {"aten::max_unpool2d aten::max_unpool3d", {max_unpool}},
      {"aten::binary_cross_entropy", {binary_cross_entropy}},
      {"tutti::checked", {checked, true}},
      {"aten::div.Tensor_mode aten::floor_divide aten::fmod.Tensor aten::remainder.Tensor "
       "aten::remainder.Scalar_Tensor",
       {divide, true}},
      {"aten::searchsorted.Tensor", {search_sorted}},
  };
}

}  // namespace tutti
