// Reads a node's arguments by name. What rules, rewrites and formulas have in common.
#pragma once

#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace tutti {

/// Thrown by a rule that doesn't cover a call, be it invalid or just unusual. The call then runs whole, and if it is
/// invalid the stock kernel says why.
struct Declined : std::exception {};

/// Throws `Declined` unless `condition` holds.
void require(bool condition);

/// `dim` counted from the front. Declines if a tensor of this rank has no such dimension.
int wrap_dim(int64_t dim, int rank);

/// Every accessor declines if the argument is missing or of another kind. The node and the types must outlive it.
class CallView {
 public:
  /// A tensor argument by name, or an element of a list of them.
  struct Tensor {
    Tensor(const char* argument) : name(argument) {}   // NOLINT(google-explicit-constructor)
    Tensor(Operand operand) : index(operand.index) {}  // NOLINT(google-explicit-constructor)
    const char* name = nullptr;
    int index = -1;
  };

  CallView(const Node& node, std::span<const Type> operands) : node_(node), operands_(operands) {}

  const Node& node() const { return node_; }

  /// Whether the argument is given and not `None`.
  bool has(std::string_view name) const { return node_.find(name) != nullptr; }

  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  int64_t integer(std::string_view name, int64_t otherwise) const { return has(name) ? integer(name) : otherwise; }
  bool flag(std::string_view name) const { return has(name) && get<bool>(name); }
  const std::vector<bool>& flags(std::string_view name) const { return get<std::vector<bool>>(name); }
  const std::string& text(std::string_view name) const { return get<std::string>(name); }
  const Operands& tensors(std::string_view name) const { return get<Operands>(name); }

  /// An `int[]`, or an `int` as a list of one. Empty if it is not given.
  Ints integers(std::string_view name) const;

  /// An `int[]` that has `count` elements, or one that stands for all.
  Ints integers(std::string_view name, int count) const;

  /// A scalar that the rule lists among its `constants`.
  double constant(std::string_view name, double otherwise) const;

  /// The index of a tensor among the node's inputs; -1 if it is `None`.
  int index_of(Tensor tensor) const;
  const Type& type(Tensor tensor) const;
  const Shape& shape(Tensor tensor) const { return type(tensor).shape; }
  int rank(Tensor tensor) const { return type(tensor).rank(); }

 protected:
  std::span<const Type> operands() const { return operands_; }

 private:
  template <typename T>
  const T& get(std::string_view name) const {
    const T* value = std::get_if<T>(node_.find(name));
    if (value == nullptr) throw Declined{};
    return *value;
  }

  const Node& node_;
  std::span<const Type> operands_;
};

}  // namespace tutti
