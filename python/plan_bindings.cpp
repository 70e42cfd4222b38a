#include "plan_bindings.h"

#include <pybind11/stl.h>

#include "backend/api/forecast.h"
#include "tutti/plan.h"

namespace py = pybind11;

namespace tutti {
namespace {

using PoolFigures = std::tuple<int, int64_t, double, double, double, double, double, std::string, std::string, double>;
using PredictedFigures = std::tuple<double, std::string, double, int64_t, double, double, double, double, double>;

std::vector<PredictedFigures> predict(const py::function& step, const std::vector<PoolFigures>& figures) {
  std::vector<ImaginedPool> pools;
  pools.reserve(figures.size());
  for (const PoolFigures& each : figures) pools.push_back(std::make_from_tuple<ImaginedPool>(each));
  std::vector<PredictedFigures> predictions;
  for (const auto& [seconds, plan, busy, peak, planning, forward, backward, rate, latency] :
       forecast([&] { step(); }, pools))
    predictions.emplace_back(seconds, plan, busy, peak, planning, forward, backward, rate, latency);
  return predictions;
}

/// The rows, and their table.
std::pair<py::list, std::string> plan_step(const py::function& step, const std::string& assume,
                                           const std::vector<int>& gpus, const std::optional<std::string>& report) {
  using namespace pybind11::literals;
  const std::vector<Fit> fits = plan([&] { step(); }, {assume, gpus, report});
  py::list rows;
  for (const Fit& fit : fits) {
    rows.append(py::dict("gpus"_a = fit.gpus, "fits"_a = fit.fits, "plan"_a = fit.plan, "seconds"_a = fit.seconds,
                         "peak_bytes"_a = fit.peak_bytes, "memory_bytes"_a = fit.memory_bytes,
                         "host_peak_bytes"_a = fit.host_peak_bytes, "host_memory_bytes"_a = fit.host_memory_bytes,
                         "details"_a = fit.details));
  }
  return {rows, to_text(fits)};
}

}  // namespace

void bind_plan(py::module_& module) {
  module.def("forecast", predict);
  module.def("plan", plan_step);
}

}  // namespace tutti
