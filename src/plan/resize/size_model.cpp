// A column's growth from the first sample to each other is a vector of exponents of primes. Multiplying sizes adds
// those vectors, so Gaussian elimination finds the powers.
#include "plan/resize/size_model.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <utility>

namespace tutti {
namespace {

using Vector = std::vector<long double>;

constexpr long double kNoExponent = 1e-9;
constexpr long double kNoFraction = 1e-5;
/// Rounding errors stay far below `kNoFraction` up to here.
constexpr long double kLargestSize = 0x1p44;

/// The sizes of the first sample and of another, without their common factors.
std::pair<int64_t, int64_t> growth(const Ints& sizes, size_t sample) {
  const int64_t common = std::gcd(sizes.front(), sizes[sample]);
  return {sizes.front() / common, sizes[sample] / common};
}

void add_prime_factors(int64_t number, std::set<int64_t>& primes) {
  for (int64_t prime = 2; prime * prime <= number; ++prime) {
    for (; number % prime == 0; number /= prime) primes.insert(prime);
  }
  if (number > 1) primes.insert(number);
}

/// None if the growth has another prime factor.
std::optional<Vector> exponents_of(const Ints& sizes, const std::set<int64_t>& primes) {
  Vector exponents;
  for (size_t sample = 1; sample < sizes.size(); ++sample) {
    auto [from, to] = growth(sizes, sample);
    for (const int64_t prime : primes) {
      long double& exponent = exponents.emplace_back();
      for (; from % prime == 0; from /= prime) --exponent;
      for (; to % prime == 0; to /= prime) ++exponent;
    }
    if (from != 1 || to != 1) return std::nullopt;
  }
  return exponents;
}

/// Independent vectors, kept in echelon form.
class Basis {
 public:
  /// The multiples of the basis that make the vector. With `may_join`, one that is independent joins it.
  std::optional<Vector> express(Vector vector, bool may_join) {
    Vector multiples(rows_.size());
    for (const Row& row : rows_) {
      const long double times = vector[row.pivot] / row.vector[row.pivot];
      for (size_t i = 0; i < vector.size(); ++i) vector[i] -= times * row.vector[i];
      for (size_t i = 0; i < row.multiples.size(); ++i) multiples[i] += times * row.multiples[i];
    }
    const auto pivot = std::ranges::max_element(vector, {}, [](long double x) { return std::abs(x); });
    if (pivot == vector.end() || std::abs(*pivot) < kNoExponent) return multiples;
    if (!may_join) return std::nullopt;
    for (long double& multiple : multiples) multiple = -multiple;
    multiples.push_back(1);
    const auto place = static_cast<size_t>(pivot - vector.begin());
    rows_.push_back({std::move(vector), place, std::move(multiples)});
    Vector itself(rows_.size());
    itself.back() = 1;
    return itself;
  }

  size_t size() const { return rows_.size(); }

 private:
  struct Row {
    Vector vector;
    size_t pivot;
    Vector multiples;
  };

  std::vector<Row> rows_;
};

}  // namespace

void SizeModel::add(std::span<const int64_t> known, std::span<const int64_t> wanted) {
  known_ = known.size();
  columns_of_.resize(known.size() + wanted.size());
  const std::vector<History> before = std::exchange(columns_, {});
  std::map<std::pair<Column, int64_t>, Column> refined;
  for (size_t place = 0; place < columns_of_.size(); ++place) {
    const int64_t size = place < known_ ? known[place] : wanted[place - known_];
    const auto [entry, is_new] = refined.try_emplace({columns_of_[place], size}, columns_.size());
    if (is_new) {
      History& history = columns_.emplace_back(before.empty() ? History{} : before[columns_of_[place]]);
      history.sizes.push_back(size);
      history.is_constant = history.is_constant && size == history.sizes.front();
    }
    columns_of_[place] = entry->second;
  }
  fit();
}

void SizeModel::fit() {
  // Passes treat sizes of 0 and 1 as special cases.
  const auto scales = [](const History& history) {
    return !history.is_constant && std::ranges::min(history.sizes) > 1;
  };
  // Columns are numbered as they first occur, so those of the known sizes come first.
  std::vector<size_t> first_places;
  for (size_t place = 0; place < known_; ++place) {
    if (columns_of_[place] == first_places.size()) first_places.push_back(place);
  }
  std::set<int64_t> primes;
  for (const History& history : std::span(columns_).first(first_places.size())) {
    for (size_t sample = 1; sample < history.sizes.size() && scales(history); ++sample) {
      const auto [from, to] = growth(history.sizes, sample);
      add_prime_factors(from, primes);
      add_prime_factors(to, primes);
    }
  }
  Basis basis;
  free_.clear();
  for (size_t column = 0; column < columns_.size(); ++column) {
    History& history = columns_[column];
    history.powers = history.is_constant ? std::optional(Vector()) : std::nullopt;
    if (const auto exponents = scales(history) ? exponents_of(history.sizes, primes) : std::nullopt)
      history.powers = basis.express(*exponents, column < first_places.size());
    if (basis.size() > free_.size()) free_.push_back(first_places[column]);
  }
}

bool SizeModel::are_proportional(Column a, Column b) const {
  if (is_constant(a) || is_constant(b)) return is_constant(a) && is_constant(b);
  if (!explains(a) || !explains(b)) return false;
  for (size_t sample = 1; sample < columns_[a].sizes.size(); ++sample) {
    if (growth(columns_[a].sizes, sample) != growth(columns_[b].sizes, sample)) return false;
  }
  return true;
}

std::optional<SizeModel::Prediction> SizeModel::predict(std::span<const int64_t> known) const {
  Vector logs;
  for (const size_t place : free_) {
    if (known[place] < 2) return std::nullopt;
    logs.push_back(std::log(static_cast<long double>(known[place]) / first(columns_of_[place])));
  }
  Prediction prediction(columns_.size());
  for (size_t column = 0; column < columns_.size(); ++column) {
    const auto& [sizes, is_constant, powers] = columns_[column];
    if (is_constant) {
      prediction[column] = sizes.front();
    } else if (powers) {
      const long double size =
          sizes.front() * std::exp(std::inner_product(powers->begin(), powers->end(), logs.begin(), 0.0L));
      if (size > 1.5 && size < kLargestSize && std::abs(size - std::round(size)) < kNoFraction)
        prediction[column] = std::llround(size);
    }
  }
  for (size_t place = 0; place < known_; ++place) {
    if (prediction[columns_of_[place]] != known[place]) return std::nullopt;
  }
  return prediction;
}

}  // namespace tutti
