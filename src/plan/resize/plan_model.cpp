#include "plan/resize/plan_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

namespace tutti {
namespace {

/// How a constant follows from a count. Any other constant's form is its own bits.
enum Form : int8_t { kCount = 1, kNegatedCount, kTwoOverCount };

constexpr double kLargestCount = 0x1p52;
/// Arithmetic is counted only for forecasts and stats, so a count that nothing explains stays as it is.
constexpr double kLargestFlops = 0x1p62;

/// Its form, its count, and one more: an unbiased variance divides by a count less one.
std::array<int64_t, 3> as_counts(double constant) {
  const auto with = [](Form form, double count) {
    return std::array<int64_t, 3>{form, static_cast<int64_t>(count), static_cast<int64_t>(count) + 1};
  };
  const double size = std::abs(constant);
  if (size >= 1 && size < kLargestCount && size == std::round(size))
    return with(constant > 0 ? kCount : kNegatedCount, size);
  if (constant > 1 / kLargestCount && constant < 1 && constant == 2 / std::round(2 / constant))
    return with(kTwoOverCount, std::round(2 / constant));
  return {std::bit_cast<int64_t>(constant), 0, 0};
}

Ints joined(std::span<const int64_t> recorded, const Ints& ranges) {
  Ints known(recorded.begin(), recorded.end());
  known.insert(known.end(), ranges.begin(), ranges.end());
  return known;
}

}  // namespace

PlanModel::Sample::Sample(const Plan& plan, const SizeSites& sites)
    : partitions(plan.partitions),
      sizes(sites.sizes.size()),
      constants(sites.constants.size()),
      proportional(sites.proportional),
      fixed(sites.fixed) {
  for (const int64_t* size : sites.sizes) wanted.push_back(*size);
  for (const double* constant : sites.constants) std::ranges::copy(as_counts(*constant), std::back_inserter(wanted));
  for (const Node& node : plan.program.nodes) wanted.push_back(std::llround(std::min(node.flops, kLargestFlops)));
}

PlanModel::Constant PlanModel::constant_at(size_t place) const {
  const size_t first = sizes_ + 3 * place;
  return {model_.column_of(first), model_.column_of(first + 1), model_.column_of(first + 2)};
}

bool PlanModel::add(std::span<const int64_t> recorded, const Sample& sample) {
  if (!partitions_.add(recorded, sample.partitions)) return false;
  sizes_ = sample.sizes;
  constants_ = sample.constants;
  model_.add(joined(recorded, PartitionModel::ranges_of(sample.partitions)), sample.wanted);

  std::set<SizeModel::Column> columns;
  for (size_t place = 0; place < sizes_; ++place) {
    if (!model_.is_constant(model_.column_of(place))) columns.insert(model_.column_of(place));
  }
  size_columns_.assign(columns.begin(), columns.end());
  std::set<Constant> constants;
  for (size_t place = 0; place < constants_; ++place) {
    const Constant constant = constant_at(place);
    if (!model_.is_constant(constant.form) || !(model_.explains(constant.count) || model_.explains(constant.one_more)))
      return false;
    if (!model_.is_constant(constant.count)) constants.insert(constant);
  }
  varying_constants_.assign(constants.begin(), constants.end());

  const auto grow_alike = [&](const std::vector<size_t>& places) {
    return std::ranges::all_of(places, [&](size_t place) {
      return model_.are_proportional(model_.column_of(place), model_.column_of(places.front()));
    });
  };
  return std::ranges::all_of(columns, [&](SizeModel::Column column) { return model_.explains(column); }) &&
         std::ranges::all_of(sample.proportional, grow_alike) &&
         std::ranges::all_of(sample.fixed, [&](size_t place) { return model_.is_constant(model_.column_of(place)); });
}

/// Where the samples allow both readings, they must agree.
std::optional<double> PlanModel::value_of(const Constant& constant, const SizeModel::Prediction& prediction) const {
  const std::optional<int64_t> plain = prediction[constant.count];
  std::optional<int64_t> unbiased = prediction[constant.one_more];
  if (unbiased) --*unbiased;
  if (model_.explains(constant.count) && model_.explains(constant.one_more) && plain != unbiased) return std::nullopt;
  const std::optional<int64_t> count = plain ? plain : unbiased;
  if (!count) return std::nullopt;
  const int64_t form = model_.first(constant.form);
  return form == kTwoOverCount ? 2 / static_cast<double>(*count)
                               : static_cast<double>(form == kCount ? *count : -*count);
}

std::optional<SizeModel::Prediction> PlanModel::predict(std::span<const int64_t> recorded) const {
  const std::optional<Ints> ranges = partitions_.predict(recorded);
  if (!ranges) return std::nullopt;
  std::optional<SizeModel::Prediction> prediction = model_.predict(joined(recorded, *ranges));
  if (!prediction) return std::nullopt;
  const auto has_size = [&](SizeModel::Column column) { return (*prediction)[column].has_value(); };
  const auto has_value = [&](const Constant& constant) { return value_of(constant, *prediction).has_value(); };
  if (!std::ranges::all_of(size_columns_, has_size) || !std::ranges::all_of(varying_constants_, has_value))
    return std::nullopt;
  return prediction;
}

PlanModel::Binding PlanModel::binding_for(Plan& plan, const SizeSites& sites) const {
  Binding binding;
  // For each site, how many before it vary.
  std::vector<size_t> sizes_before{0};
  for (size_t place = 0; place < sizes_; ++place) {
    const SizeModel::Column column = model_.column_of(place);
    if (!model_.is_constant(column)) binding.sizes_.emplace_back(sites.sizes[place], column);
    sizes_before.push_back(binding.sizes_.size());
  }
  std::vector<size_t> constants_before{0};
  for (size_t place = 0; place < constants_; ++place) {
    if (!model_.is_constant(constant_at(place).count)) binding.constants_.emplace_back(sites.constants[place], place);
    constants_before.push_back(binding.constants_.size());
  }
  const auto any_of = [](const std::vector<size_t>& before, const std::vector<size_t>& starts, size_t index) {
    return before[starts[index + 1]] > before[starts[index]];
  };
  const auto varies = [&](ValueId value) { return value != kNoValue && any_of(sizes_before, sites.of_values, value); };
  for (size_t n = 0; n < plan.program.nodes.size(); ++n) {
    Node& node = plan.program.nodes[n];
    binding.has_new_arguments.push_back(any_of(sizes_before, sites.of_nodes, n) ||
                                        any_of(constants_before, sites.constants_of_nodes, n));
    binding.has_new_types.push_back(std::ranges::any_of(node.inputs, varies) ||
                                    std::ranges::any_of(node.outputs, varies));
    const SizeModel::Column flops = model_.column_of(sizes_ + 3 * constants_ + n);
    if (!model_.is_constant(flops)) binding.flops_.emplace_back(&node.flops, flops);
  }
  return binding;
}

void PlanModel::apply(const SizeModel::Prediction& prediction, const Binding& binding) const {
  for (const auto& [site, column] : binding.sizes_) *site = prediction[column].value();
  for (const auto& [site, place] : binding.constants_) *site = value_of(constant_at(place), prediction).value();
  for (const auto& [site, column] : binding.flops_)
    *site = static_cast<double>(prediction[column].value_or(model_.first(column)));
}

}  // namespace tutti
