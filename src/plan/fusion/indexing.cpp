#include "plan/fusion/indexing.h"

#include <algorithm>

namespace tutti {
namespace {

void split_dim(Loop& loop, size_t dim, int64_t inner) {
  const auto after = static_cast<std::ptrdiff_t>(dim) + 1;
  loop.sizes[dim] /= inner;
  loop.sizes.insert(loop.sizes.begin() + after, inner);
  loop.for_each_access([&](Access& access) {
    access.strides.insert(access.strides.begin() + after, int64_t{access.strides[dim]});
    access.strides[dim] *= inner;
  });
}

/// Until no dimension has steps both shorter and longer than `step` elements.
bool split_at(Loop& loop, const Access& access, int64_t step) {
  for (size_t dim = 0; dim < loop.sizes.size(); ++dim) {
    const int64_t stride = access.strides[dim];
    if (stride == 0 || step <= stride || step >= stride * loop.sizes[dim]) continue;
    if (step % stride != 0 || loop.sizes[dim] % (step / stride) != 0) return false;
    split_dim(loop, dim, step / stride);
  }
  return true;
}

bool split_at_all(Loop& loop, const Access& access, const Ints& steps) {
  return std::ranges::all_of(steps, [&](int64_t step) { return split_at(loop, access, step); });
}

}  // namespace

bool fit_to_shape(Loop& loop, const Access& access, const Shape& shape) {
  return split_at_all(loop, access, dense_strides(shape, {}));
}

bool is_transparent_view(const Node& node) {
  return node.op == OpKind::kReshape || node.op == OpKind::kPermute || node.op == OpKind::kExpand;
}

bool look_through(Loop& loop, TypedTerm& load, const Graph& program, const Node& view) {
  const ValueId source = view.inputs.front();
  const Shape& from = program.values[source].shape;
  if (load.access.offset != 0) return false;
  if (view.op == OpKind::kReshape) {
    if (!fit_to_shape(loop, load.access, from)) return false;
  } else {
    const Shape& to = program.values[load.index].shape;
    const Ints source_strides = dense_strides(from, {});
    Ints strides(to.size());
    for (size_t dim = 0; dim < to.size(); ++dim) {
      const int64_t own = view.op == OpKind::kPermute
                              ? (std::get<Ints>(*view.find("dims"))[dim] + std::ssize(from)) % std::ssize(from)
                              : static_cast<int64_t>(dim) - (std::ssize(to) - std::ssize(from));
      if (own >= 0 && from[own] != 1) strides[dim] = source_strides[own];
    }
    load.access = in_strides(load.access, to, strides);
  }
  load.index = source;
  return true;
}

std::optional<std::vector<int>> align(Loop& host, const Access& in_host, Loop& guest, const Access& in_guest) {
  if (in_host.offset != in_guest.offset || !split_at_all(host, in_host, Ints(in_guest.strides)) ||
      !split_at_all(guest, in_guest, Ints(in_host.strides))) {
    return std::nullopt;
  }
  std::vector<int> dims(host.sizes.size(), -1);
  size_t matched = 0;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (in_host.strides[dim] == 0) continue;
    const auto theirs = std::ranges::find(in_guest.strides, in_host.strides[dim]) - in_guest.strides.begin();
    if (theirs == std::ssize(guest.sizes) || guest.sizes[theirs] != host.sizes[dim]) return std::nullopt;
    dims[dim] = static_cast<int>(theirs);
    ++matched;
  }
  return matched == guest.sizes.size() ? std::optional(std::move(dims)) : std::nullopt;
}

std::vector<Store> graft(Loop& host, Loop guest, const std::vector<int>& dims) {
  guest.for_each_access([&](Access& access) {
    Ints strides(dims.size());
    for (size_t dim = 0; dim < dims.size(); ++dim) strides[dim] = dims[dim] < 0 ? 0 : access.strides[dims[dim]];
    access.strides = std::move(strides);
  });
  const int first = static_cast<int>(host.terms.size());
  for (TypedTerm& term : guest.terms) {
    for (int i = 0; i < arity(term.opcode); ++i) term.operands[i] += first;
    host.terms.push_back(std::move(term));
  }
  for (Store& store : guest.stores) store.term += first;
  return std::move(guest.stores);
}

}  // namespace tutti
