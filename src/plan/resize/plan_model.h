// Gives a plan the sizes of another launch, without planning.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/resize/partition_model.h"
#include "plan/resize/size_sites.h"

namespace tutti {

/// How all the numbers in a plan follow from the recorded sizes. It learns that from plans that differ in nothing else.
class PlanModel {
 public:
  /// The numbers of one plan.
  struct Sample {
    Sample(const Plan& plan, const SizeSites& sites);

    Ints wanted;
    std::vector<Partition> partitions;
    size_t sizes;
    size_t constants;
    std::vector<std::vector<size_t>> proportional;
    std::vector<size_t> fixed;
  };

  /// The sites of one plan whose numbers vary. It is valid until the model gets another sample.
  class Binding {
   public:
    /// The nodes whose arguments vary, and those whose operands or results do.
    std::vector<bool> has_new_arguments;
    std::vector<bool> has_new_types;

   private:
    friend class PlanModel;
    template <typename T>
    using Sites = std::vector<std::pair<T*, SizeModel::Column>>;

    Sites<int64_t> sizes_;
    /// With each constant's place.
    std::vector<std::pair<double*, size_t>> constants_;
    Sites<double> flops_;
  };

  /// Returns false, and is then of no more use, unless it can explain all its samples.
  bool add(std::span<const int64_t> recorded, const Sample& sample);

  /// None if the recorded sizes are unlike the samples', or would not give whole shards.
  std::optional<SizeModel::Prediction> predict(std::span<const int64_t> recorded) const;

  /// `sites` are those of `plan`, which is a copy of a sample.
  Binding binding_for(Plan& plan, const SizeSites& sites) const;

  void apply(const SizeModel::Prediction& prediction, const Binding& binding) const;

 private:
  /// The columns of a constant's form, and of the two counts that it may stand for.
  struct Constant {
    SizeModel::Column form;
    SizeModel::Column count;
    SizeModel::Column one_more;

    auto operator<=>(const Constant&) const = default;
  };

  Constant constant_at(size_t place) const;
  std::optional<double> value_of(const Constant& constant, const SizeModel::Prediction& prediction) const;

  PartitionModel partitions_;
  SizeModel model_;
  size_t sizes_ = 0;
  size_t constants_ = 0;
  /// Those that vary, each once.
  std::vector<SizeModel::Column> size_columns_;
  std::vector<Constant> varying_constants_;
};

}  // namespace tutti
