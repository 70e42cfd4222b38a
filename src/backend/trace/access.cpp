#include "backend/trace/access.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/trace/autograd_state.h"
#include "ir/key.h"
#include "ir/view.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// One node on the way from a storage's value to a view of it.
struct ViewStep {
  std::shared_ptr<const Call> call;
  std::optional<Number> start{};
};

ValueRef take(Recording& recording, const ViewStep& step, ValueRef value) {
  PendingOp op{.call = step.call};
  op.inputs.push_back(std::move(value));
  if (step.start) op.numbers.push_back(*step.start);
  value = std::move(recording.append(std::move(op)).front());
  value->is_view = true;
  return value;
}

/// Appends nodes to a value, leaving out those that would change nothing. Each node but the last is held back, since
/// the last one gets the exact type that the user's tensor has.
class ViewChain {
 public:
  /// `steps` may be null, and is told of each node.
  ViewChain(Recording& recording, ValueRef value, std::vector<ViewStep>* steps = nullptr)
      : recording_(recording), value_(std::move(value)), type_(*value_->type), steps_(steps) {}

  const Shape& shape() const { return type_.shape; }

  ViewChain& permute(const Ints& dims) {
    if (std::ranges::is_sorted(dims)) return *this;
    return then(OpKind::kPermute, {"dims", dims}, permuted(shape(), dims));
  }

  ViewChain& reshape(const Shape& to) { return to == shape() ? *this : then(OpKind::kReshape, {"shape", to}, to); }
  ViewChain& expand(const Shape& to) { return to == shape() ? *this : then(OpKind::kExpand, {"size", to}, to); }
  ViewChain& in_memory_order() { return permute(Ints(type_.order)); }

  ViewChain& slice(const Window& window) {
    then(OpKind::kSlice, {}, windowed(shape(), window));
    window_ = &window;
    return *this;
  }

  ValueRef end() { return end_as(type_); }

  ValueRef end_as(const Type& type) {
    if (op_ == nullptr) return value_;
    const Arg self{"self", Operand{0}};
    ViewStep step;
    if (window_ != nullptr) {
      const std::array<Arg, 5> args{
          {self, {"dims", window_->dims}, {"lengths", window_->lengths}, {"steps", window_->steps}, {"start", Slot{}}}};
      step = {own_call(op_, args, type), window_->start};
    } else {
      step = {own_call(op_, std::array{self, std::move(arg_)}, type)};
    }
    value_ = take(recording_, step, std::move(value_));
    if (steps_ != nullptr) steps_->push_back(std::move(step));
    op_ = nullptr;
    window_ = nullptr;
    return value_;
  }

 private:
  ViewChain& then(OpKind op, Arg arg, Shape result) {
    end();
    op_ = name_of(op);
    arg_ = std::move(arg);
    type_ = {.dtype = type_.dtype, .shape = std::move(result), .dense = false};
    return *this;
  }

  Recording& recording_;
  ValueRef value_;
  Type type_;
  std::vector<ViewStep>* steps_;
  const char* op_ = nullptr;
  Arg arg_;
  const Window* window_ = nullptr;
};

ValueRef flat(Recording& recording, ValueRef value) {
  const Type type{value->type->dtype, {value->type->numel()}};
  return ViewChain(recording, std::move(value)).in_memory_order().reshape(type.shape).end_as(type);
}

/// The whole storage as elements of the tensor's dtype.
ValueRef contents(Recording& recording, const at::TensorBase& tensor) {
  StorageHandle& handle = storage_handle_of(tensor.storage());
  const DType dtype = from_aten(tensor.scalar_type());
  const auto count = static_cast<int64_t>((tensor.storage().nbytes() + tensor.itemsize() - 1) / tensor.itemsize());
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  TORCH_CHECK(last < count, "a tensor of size ", tensor.sizes(), " is out of bounds for its storage of ",
              tensor.storage().nbytes(), " bytes");

  if (!handle.value) return constant(recording, {dtype, {count}}, int64_t{0});
  if (handle.value->type->dtype == dtype && handle.value->type->numel() == count) return handle.value;
  ValueRef cast =
      recording.emit(OpKind::kBitcast, {{"self", Operand{0}}, {"dtype", static_cast<int64_t>(dtype)}, {"count", count}},
                     {flat(recording, handle.value)}, {dtype, {count}});
  // Checkpoints are loaded as bytes, which need casting only once.
  if (handle.value->type->dtype == DType::kByte) {
    cast->pin = handle.pin;
    cast->predecessor = std::exchange(handle.value, cast);
  }
  return cast;
}

std::optional<ViewPath> path_to(const at::TensorBase& tensor, const Value& base) {
  return decode_view(base.type->numel(), span_of(tensor.sizes()), span_of(tensor.strides()), tensor.storage_offset());
}

/// Whether the tensor is contiguous, begins its storage and has this type. That is the usual case, and is found without
/// making the tensor's own type, which allocates.
bool is_plainly(const at::TensorBase& tensor, const Type& type) {
  return type.dense && type.order.empty() && tensor.storage_offset() == 0 && tensor.is_contiguous() &&
         tensor.scalar_type() == to_aten(type.dtype) && tensor.sizes() == type.shape && tensor.numel() > 0;
}

/// A checkpoint's tensor is uploaded as bytes. While those are on the host and nobody else's, giving them the tensor's
/// type takes no op, so the first step after it finds its state as any other step does.
void retype_upload(ValueRef& bytes, const at::TensorBase& tensor) {
  const bool is_new_upload = bytes->buffer.use_count() == 1 && !bytes->entry && bytes.use_count() == 1;
  if (!is_new_upload || bytes->buffer->recipe() || bytes->buffer->is_blank()) return;
  if (!fills_storage(tensor) || std::cmp_not_equal(bytes->type->bytes(), tensor.nbytes())) return;
  const PlainDispatch plain;
  const at::Tensor elements = bytes->buffer->whole(wait_forever)
                                  .as_strided({bytes->type->numel()}, {1})
                                  .view(tensor.scalar_type())
                                  .as_strided(tensor.sizes(), tensor.strides());
  bytes->buffer = DistributedBuffer::on_host(elements);
  bytes->type = std::make_shared<const Type>(bytes->buffer->type());
}

/// The steps of the views that have been read. The context's lock guards it.
class ViewCache {
 public:
  static ViewCache& get() {
    static auto* const cache = new ViewCache;
    return *cache;
  }

  /// Null if it is not known.
  const std::vector<ViewStep>* find(const Type& base, const at::TensorBase& tensor) {
    key_.clear();
    key_.add_type(base);
    key_.add_list(span_of(tensor.sizes()));
    key_.add_list(span_of(tensor.strides()));
    for (const int64_t word : {tensor.storage_offset(), static_cast<int64_t>(tensor.scalar_type()),
                               static_cast<int64_t>(tensor.storage().nbytes())})
      key_.add(word);
    return steps_.find(key_);
  }

  /// For the view that was last looked for.
  void keep(std::vector<ViewStep> steps) { steps_.insert(key_, std::move(steps)); }

 private:
  Key key_;
  LruCache<std::vector<ViewStep>> steps_{size_t{1} << 12};
};

ValueRef read_stored(Recording& recording, const at::TensorBase& tensor) {
  ValueRef& held = storage_handle_of(tensor.storage()).value;
  if (held && held->type->dtype == DType::kByte && tensor.scalar_type() != at::kByte) retype_upload(held, tensor);
  if (held && held->buffer) held->storage = tensor.storage().data();
  if (held && held->buffer && held->parameter == nullptr && is_parameter(tensor) && tensor.numel() > 0)
    held->parameter = tensor.storage().data();
  if (held && is_plainly(tensor, *held->type)) return held;
  if (const std::vector<ViewStep>* known = held ? ViewCache::get().find(*held->type, tensor) : nullptr) {
    ValueRef value = held;
    for (const ViewStep& step : *known) value = take(recording, step, std::move(value));
    return value;
  }
  const Type type = type_of(tensor);
  if (type.numel() == 0 || !held) {
    ValueRef zeros = constant(recording, type, int64_t{0});
    return type.dense ? zeros
                      : recording.emit(OpKind::kExpand, {{"self", Operand{0}}, {"size", type.shape}}, {zeros}, type);
  }
  if (tensor.storage_offset() == 0 && *held->type == type) return held;

  const Value* const stored = held.get();
  ValueRef base = contents(recording, tensor);
  const bool is_cast = base.get() != stored;
  const auto path = path_to(tensor, *base);
  if (!path) {
    return recording.emit(OpKind::kGatherStrided,
                          {{"self", Operand{0}},
                           {"size", type.shape},
                           {"stride", tensor.strides().vec()},
                           {"offset", tensor.storage_offset()}},
                          {flat(recording, std::move(base))}, type);
  }
  std::vector<ViewStep> steps;
  ViewChain chain(recording, std::move(base), &steps);
  chain.in_memory_order();
  if (!path->window.dims.empty()) chain.reshape(path->base).slice(path->window);
  ValueRef view = chain.reshape(path->packed).permute(inverse(path->order)).expand(type.shape).end_as(type);
  if (!is_cast) ViewCache::get().keep(std::move(steps));
  return view;
}

/// Applies the lazy conjugation and negation that the tensor carries. Each is its own inverse.
ValueRef with_bits(Recording& recording, const at::TensorBase& tensor, ValueRef value) {
  const auto apply = [&](const char* op) {
    Type type = *value->type;
    type.dense = true;
    value = recording.emit(op, {{"self", Operand{0}}}, {value}, type);
  };
  if (tensor.is_conj()) apply("aten::_conj_physical");
  if (tensor.is_neg()) apply("aten::neg");
  return value;
}

std::shared_ptr<const Type> dense_type_of(const at::TensorBase& tensor) {
  Type type = type_of(tensor);
  type.dense = true;
  return std::make_shared<const Type>(std::move(type));
}

ValueRef convert(Recording& recording, ValueRef value, const Type& to) {
  return recording.emit(OpKind::kConvert,
                        {{"self", Operand{0}}, {"dtype", static_cast<int64_t>(to.dtype)}, {"order", to.order}},
                        {std::move(value)}, to);
}

/// The storage's contents with the tensor's elements replaced.
ValueRef scattered(Recording& recording, const at::TensorBase& tensor, ValueRef value) {
  ValueRef base = contents(recording, tensor);
  const Type whole = *base->type;
  const auto path = path_to(tensor, *base);
  ValueRef result;
  if (path && product(path->packed) == tensor.numel()) {
    const Window& window = path->window;
    result = recording.emit(
        OpKind::kScatter,
        {{"self", Operand{0}},
         {"source", Operand{1}},
         {"dims", window.dims},
         {"lengths", window.lengths},
         {"steps", window.steps},
         {"start", Slot{}}},
        {ViewChain(recording, std::move(base)).in_memory_order().reshape(path->base).end(),
         ViewChain(recording, std::move(value)).permute(path->order).reshape(windowed(path->base, window)).end()},
        {whole.dtype, path->base}, window.start);
  } else {
    result = recording.emit(OpKind::kScatterStrided,
                            {{"self", Operand{0}},
                             {"source", Operand{1}},
                             {"stride", tensor.strides().vec()},
                             {"offset", tensor.storage_offset()}},
                            {flat(recording, std::move(base)), std::move(value)}, {whole.dtype, {whole.numel()}});
  }
  return ViewChain(recording, std::move(result))
      .reshape(permuted(whole.shape, whole.order))
      .permute(inverse(whole.order))
      .end_as(whole);
}

}  // namespace

ValueRef constant(Recording& recording, Type type, const Number& number) {
  type.dense = true;
  return recording.emit(OpKind::kFull,
                        {{"size", type.shape}, {"value", Slot{}}, {"dtype", static_cast<int64_t>(type.dtype)}}, {},
                        type, number);
}

bool fills_storage(const at::TensorBase& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes();
}

ValueRef read(Recording& recording, const at::TensorBase& tensor) {
  return with_bits(recording, tensor, read_stored(recording, tensor));
}

void pin(Recording& recording, const at::TensorBase& tensor, int device) {
  StorageHandle& handle = storage_handle_of(tensor.storage());
  handle.pin = device;
  if (!handle.value || handle.value->pin == device) return;
  // What makes a pending value may be pinned elsewhere, and a launched one may be another tensor's too.
  if (handle.value->buffer && handle.value.use_count() == 1) {
    handle.value->pin = device;
  } else {
    recording.store(handle, convert(recording, handle.value, Type(*handle.value->type)), false);
  }
}

void write(Recording& recording, const at::TensorBase& tensor, ValueRef value, bool computed) {
  if (tensor.numel() == 0) return;
  // Held, since `value` changes.
  const std::shared_ptr<const Type> wanted = is_plainly(tensor, *value->type) ? value->type : dense_type_of(tensor);
  const Type& type = *wanted;
  const bool whole = fills_storage(tensor);
  if (value->type->shape != type.shape) value = ViewChain(recording, std::move(value)).expand(type.shape).end();
  // Two storages may share a value, but only an op's own result can be dropped and give a storage its old value back.
  // So a copy needs one if its source may yet fail, or if it is part of a step.
  const bool has_value = storage_handle_of(tensor.storage()).value != nullptr;
  const bool must_copy = value->in_storage ? has_value || recording.in_step()
                                           : value->is_view || (value->buffer && has_value && recording.in_step());
  if (whole ? *value->type != type || must_copy : value->type->dtype != type.dtype)
    value = convert(recording, std::move(value), type);
  value = with_bits(recording, tensor, std::move(value));
  recording.store(storage_handle_of(tensor.storage()),
                  whole ? std::move(value) : scattered(recording, tensor, std::move(value)), computed);
}

}  // namespace tutti
