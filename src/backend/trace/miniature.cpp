#include "backend/trace/miniature.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "plan/resize/size_sites.h"
#include "rules/table.h"

namespace tutti {
namespace {

/// A kernel takes about as long to call as to run on this many elements.
constexpr int64_t kSmall = 1 << 14;
/// A dimension stays at least this long, which is more than windows and their padding are.
constexpr int64_t kShortest = 24;
/// It keeps its remainder by this, and so whether it is even.
constexpr int64_t kPeriod = 8;

bool is_small(const Signature& signature) {
  const auto small = [&](const Dims& dims) { return product(signature.shape_of(dims)) <= kSmall; };
  return std::ranges::all_of(signature.operands, small) &&
         std::ranges::all_of(signature.results, small, &Signature::Result::dims);
}

/// By their place counted from the last dimension: the factors that cannot be split, and the arguments that state
/// sizes.
std::map<size_t, std::vector<int64_t*>> long_sizes(Node& node, Signature& signature) {
  std::map<size_t, std::vector<int64_t*>> sizes;
  const auto add = [&](size_t place, int64_t& size) {
    if (size >= kShortest + kPeriod) sizes[place].push_back(&size);
  };
  std::vector<bool> seen(signature.factors.size());
  for (const Dims& dims : signature.operands) {
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      if (dims[dim].size() != 1 || seen[dims[dim].front()]) continue;
      seen[dims[dim].front()] = true;
      Factor& factor = signature.factors[dims[dim].front()];
      if (factor.split == Splittable::kNever) add(dims.size() - dim, factor.size);
    }
  }
  for (Arg& arg : node.args) {
    auto* list = std::get_if<Ints>(&arg.value);
    if (list == nullptr || !states_sizes(node.op, arg.name)) continue;
    for (size_t dim = 0; dim < list->size(); ++dim) add(list->size() - dim, (*list)[dim]);
  }
  return sizes;
}

}  // namespace

Miniature smallest_shard(Node node, Signature signature) {
  for (Factor& factor : signature.factors) {
    if (factor.split != Splittable::kNever) factor.size = 2;
  }
  signature.write_sizes(node);
  return {std::move(node), std::move(signature)};
}

std::optional<Miniature> shortened(Node node, Signature signature, std::span<const Type> operands) {
  Miniature small = smallest_shard(std::move(node), std::move(signature));
  if (is_small(small.signature)) return std::nullopt;
  for (const std::vector<int64_t*>& sizes : long_sizes(small.node, small.signature) | std::views::values) {
    const int64_t least = **std::ranges::min_element(sizes, {}, [](const int64_t* size) { return *size; });
    const int64_t cut = (least - kShortest) / kPeriod * kPeriod;
    // An image may be a little less than a multiple of the one that it is strided to.
    for (int64_t* size : sizes) *size -= (*size + kPeriod) / least * cut;
  }
  std::vector<Type> types(operands.begin(), operands.end());
  for (size_t i = 0; i < types.size(); ++i) types[i].shape = small.signature.shape_of(small.signature.operands[i]);
  std::optional<Signature> shorter = signature_of(small.node, types);
  if (!shorter) return std::nullopt;
  return Miniature{std::move(small.node), std::move(*shorter)};
}

}  // namespace tutti
