// Ops that read images at other positions than their pixels': upsampling and grid sampling.
#include <string>

#include "rules/families.h"
#include "rules/families/shapes.h"

namespace tutti {
namespace {

void upsample(RuleBuilder& s) {
  const Ints sizes = s.integers("output_size");
  s.result(resized(s, take_planes(s, "self", static_cast<int>(sizes.size())), sizes));
}

void upsample_backward(RuleBuilder& s) {
  const Ints sizes = s.integers("input_size");
  require(sizes.size() > 2);
  const Dims out = take_planes(s, "grad_output", static_cast<int>(sizes.size()) - 2);
  const Dims in = resized(s, out, {sizes.begin() + 2, sizes.end()});
  s.size_arg("input_size", in);
  s.result(in);
}

struct GridDims {
  Dims input;
  Dims grid;
  Dims output;
};

GridDims grid_dims(RuleBuilder& s) {
  const int spatial = s.rank("input") - 2;
  require(spatial > 0 && s.rank("grid") == spatial + 2);
  const Dims input = take_planes(s, "input", spatial);
  const Dims points = s.factors(std::span(s.shape("grid")).subspan(1, spatial));
  const Dims grid = Dims{input[0]} + points + Dims{s.fixed(spatial)};
  s.match("grid", grid);
  return {input, grid, part(input, 0, 2) + points};
}

void grid_sample_backward(RuleBuilder& s) {
  const GridDims dims = grid_dims(s);
  s.match("grad_output", dims.output);
  const std::vector<bool> wanted = output_mask(s, 2);
  s.result_if(wanted[0], dims.input);
  s.result_if(wanted[1], dims.grid);
}

}  // namespace

void add_resampling_rules(RuleTable& table) {
  for (const std::string name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact1d",
        "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "upsample_linear1d", "upsample_bilinear2d",
        "upsample_trilinear3d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    table.add(name, {.describe = upsample});
    table.add(name + "_backward", {.describe = upsample_backward});
  }
  table.add("grid_sampler_2d grid_sampler_3d", {.describe = [](RuleBuilder& s) { s.result(grid_dims(s).output); }});
  table.add("grid_sampler_2d_backward grid_sampler_3d_backward", {.describe = grid_sample_backward});
}

}  // namespace tutti
