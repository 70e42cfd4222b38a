#include "backend/trace/arguments.h"

#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "backend/device/generator.h"
#include "backend/ops/transfer.h"
#include "runtime/boxed.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

bool is_scalar(const c10::IValue& value) { return value.isScalar() && !value.isSymInt() && !value.isSymFloat(); }
bool is_tensor_list(const c10::IValue& value) { return value.isTensorList() || value.isOptionalTensorList(); }

/// Numbers in one range fit the same narrow dtypes, so the stock kernel's check of one holds for all.
int64_t range_of(double number) {
  constexpr auto kLimits =
      std::to_array<double>({0x7F, 0xFF, 0x7FFF, 65504, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 0x1p63, 3.3895e38, FLT_MAX});
  if (!std::isfinite(number)) return 0;
  const int64_t size = std::ranges::lower_bound(kLimits, std::abs(number)) - kLimits.begin() + 1;
  return number < 0 ? -size : size;
}

/// None for a value that a node cannot hold.
std::optional<ArgValue> constant_of(const c10::IValue& value) {
  // The device is the pool's to choose.
  if (value.isNone() || value.isDevice()) return std::monostate{};
  if (value.isInt()) return value.toInt();
  if (value.isBool()) return value.toBool();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isIntList()) return value.toIntVector();
  if (value.isDoubleList()) return value.toDoubleVector();
  if (value.isBoolList()) return value.toBoolList().vec();
  return std::nullopt;
}

}  // namespace

bool is_generator(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.type();
  return type->kind() == c10::TypeKind::OptionalType && type->containedType(0)->kind() == c10::TypeKind::GeneratorType;
}

Arguments::Arguments(const OpInfo& info, std::span<c10::IValue> values) : info_(info), values_(values) {
  key_.reserve(64);
  if (info.is_builtin) {
    key_.add(reinterpret_cast<intptr_t>(&info));
  } else {
    key_.add_text(c10::toString(info.op.schema()));
    key_.add(reinterpret_cast<intptr_t>(info.rule));
  }
  key_.add(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::IValue& value = values[i];
    if (value.isTensor()) {
      add_tensor(value.toTensor(), i);
    } else if (is_tensor_list(value)) {
      add_list(i);
    } else if (info.is_slot[i] && is_scalar(value)) {
      add_number(value.toScalar());
    } else if (is_generator(info.op.schema().arguments()[i])) {
      seed_ = draw_seed(value.toOptional<at::Generator>());
      numbers_.emplace_back(seed_);
    } else {
      add_constant(value);
    }
  }
}

void Arguments::add_tensor(const at::Tensor& tensor, size_t position) {
  if (!tensor.defined()) return key_.add(-1);
  const bool written = std::ranges::count(info_.written, position) > 0;
  if (is_tutti(tensor)) {
    tensors_.push_back(&tensor);
    if (written) targets_.push_back(&tensor);
    key_.add(static_cast<int64_t>(tensor.scalar_type()));
    key_.add_list(span_of(tensor.sizes()));
    for (const int64_t stride : tensor.strides()) key_.add(stride);
  } else if (tensor.is_cpu() && tensor.dim() == 0 && !written && values_[position].isTensor()) {
    key_.add(tensor.unsafeGetTensorImpl()->is_wrapped_number() ? -2 : -3);
    key_.add(static_cast<int64_t>(tensor.scalar_type()));
    const PlainDispatch plain;
    numbers_.push_back(from_aten(tensor.item()));
  } else {
    TORCH_CHECK(info_.mixes_devices && !written,
                "Expected all tensors to be on the same device, but found at least two devices, tutti:0 and ",
                tensor.device(), "! (when checking argument '", info_.op.schema().arguments()[position].name(), "' of ",
                info_.name, ")");
    recordable_ = false;
  }
}

void Arguments::add_list(size_t position) {
  c10::IValue& list = values_[position];
  // As on any device, the indices in `x[i]` may be on the CPU.
  const auto on_host = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().is_cpu();
  };
  if (list.isOptionalTensorList() && std::ranges::any_of(list.toListRef(), on_host)) {
    list = map_tensors(list, [](const at::Tensor& index) { return index.to(at::kPrivateUse1); });
  }
  key_.add(std::ssize(list.toListRef()));
  for (const c10::IValue& element : list.toListRef()) {
    if (element.isTensor()) {
      add_tensor(element.toTensor(), position);
    } else {
      key_.add(-1);
    }
  }
}

void Arguments::add_number(const at::Scalar& scalar) {
  numbers_.push_back(from_aten(scalar));
  key_.add(-4 - static_cast<int64_t>(numbers_.back().index()));
  if (!tensors_.empty() && !scalar.isComplex()) {
    // Among the numbers that a float holds, such as a learning rate, none needs a call of its own.
    const at::ScalarType dtype = tensors_.front()->scalar_type();
    const bool fits = dtype == at::kDouble || (dtype == at::kFloat && std::abs(scalar.toDouble()) <= FLT_MAX);
    key_.add(fits ? 0 : range_of(scalar.toDouble()));
  }
  if (!info_.is_factory) return;
  const c10::complex<double> number = scalar.toComplexDouble();
  key_.add_double(number.real());
  key_.add_double(number.imag());
  if (scalar.type() == at::kLong) key_.add(scalar.toLong());
}

void Arguments::add_constant(const c10::IValue& value) {
  const std::optional<ArgValue> constant = constant_of(value);
  if (!constant) {
    recordable_ = false;
    return;
  }
  key_.add(-16 - static_cast<int64_t>(constant->index()));
  std::visit(
      [&]<typename T>(const T& held) {
        if constexpr (std::is_arithmetic_v<T>) {
          std::is_same_v<T, double> ? key_.add_double(static_cast<double>(held)) : key_.add(static_cast<int64_t>(held));
        } else if constexpr (std::is_same_v<T, std::string>) {
          key_.add_text(held);
        } else if constexpr (std::is_same_v<T, Ints>) {
          key_.add_list(held);
        } else if constexpr (std::is_same_v<T, std::vector<double>> || std::is_same_v<T, std::vector<bool>>) {
          key_.add(std::ssize(held));
          for (const auto element : held) key_.add_double(static_cast<double>(element));
        }
      },
      *constant);
}

c10::IValue Arguments::generator() const { return argument_for({.form = Slot::Form::kGenerator}, seed_); }

Node Arguments::node_for(const c10::OperatorHandle& op) const {
  Node node{name_of(op.schema())};
  int slots = 0;
  const auto operand_for = [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return Operand{-1};
    node.inputs.push_back(static_cast<ValueId>(node.inputs.size()));
    return Operand{node.inputs.back()};
  };
  for (size_t i = 0; i < op.schema().arguments().size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    const c10::IValue& value = values_[i];
    ArgValue arg;
    if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      if (is_tutti(tensor)) {
        arg = operand_for(tensor);
      } else if (tensor.defined()) {
        const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
        arg = Slot{slots++, wrapped ? Slot::Form::kWrappedNumber : Slot::Form::kHostTensor,
                   from_aten(tensor.scalar_type())};
      }
    } else if (is_tensor_list(value)) {
      Operands operands;
      for_each_tensor(value, [&](const at::Tensor& tensor) { operands.push_back(operand_for(tensor)); });
      arg = std::move(operands);
    } else if (info_.is_slot[i] && is_scalar(value)) {
      arg = Slot{slots++, Slot::Form::kScalar, from_aten(value.toScalar().type())};
    } else if (is_generator(argument)) {
      arg = Slot{slots++, Slot::Form::kGenerator};
    } else {
      arg = constant_of(value).value_or(ArgValue{});
    }
    node.args.push_back({argument.name(), std::move(arg)});
  }
  return node;
}

}  // namespace tutti
