#include "graph/layout.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tutti {

std::vector<Share> even_shares(int64_t size, int devices) {
  const int used = static_cast<int>(std::min<int64_t>(size, devices));
  std::vector<Share> shares;
  int64_t begin = 0;
  for (int device = 0; device < used; ++device) {
    const int64_t end = begin + size / used + (device < size % used ? 1 : 0);
    shares.push_back({device, begin, end});
    begin = end;
  }
  return shares;
}

Layout Layout::pieces(const Cut& cut, std::vector<Share> shares) {
  return {.kind = Kind::kPieces, .cut = cut, .shares = std::move(shares)};
}

Layout Layout::partial(Reduce reduce, std::vector<Share> shares) {
  // Which rows a partial result came from no longer matters, and must not make two layouts differ.
  for (Share& share : shares) share.begin = share.end = 0;
  return {.kind = Kind::kPartial, .reduce = reduce, .shares = std::move(shares)};
}

Type Layout::part_type(const Type& whole, size_t index) const {
  return kind == Kind::kPieces ? piece_type(whole, cut, shares[index]) : whole;
}

Type piece_type(Type whole, const Cut& cut, const Share& share) {
  whole.shape[cut.dim] = cut.outer * (share.end - share.begin) * cut.inner;
  return whole;
}

std::vector<int> owners_of(const Graph& program, const std::vector<ValueId>& parts,
                           const std::vector<Layout>& layouts) {
  std::vector<int> owners(program.values.size(), -1);
  auto part = parts.begin();
  for (int owner = 0; owner < std::ssize(layouts); ++owner) {
    for (size_t i = 0; i < layouts[owner].shares.size(); ++i) owners[*part++] = owner;
  }
  return owners;
}

const char* reducer_of(Reduce reduce) {
  switch (reduce) {
    case Reduce::kSum:
      return "aten::add.Tensor";
    case Reduce::kMax:
      return "aten::maximum";
    case Reduce::kMin:
      return "aten::minimum";
    case Reduce::kMoments:
      return "tutti::merge_moments";
    case Reduce::kSame:
      break;
  }
  throw std::logic_error("tutti: equal results need no reducer");
}

}  // namespace tutti
