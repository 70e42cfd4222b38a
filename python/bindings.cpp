// The extension module `tutti._C`.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>

#include <torch/csrc/utils/pybind.h>
#include "backend/api/hooks.h"
#include "backend/device/generator.h"
#include "backend/device/storage_slices.h"
#include "machine_bindings.h"
#include "optimizer_bindings.h"
#include "plan_bindings.h"
#include "python_host.h"
#include "tutti/tutti.h"
#include "watch_bindings.h"

namespace py = pybind11;

namespace {

py::dict stats() {
  using namespace pybind11::literals;
  const tutti::Stats stats = tutti::stats();
  py::list devices;
  for (const tutti::DeviceStats& device : stats.devices) {
    devices.append(py::dict("name"_a = device.name, "flops"_a = device.flops, "busy_seconds"_a = device.busy_seconds,
                            "peak_bytes"_a = device.peak_bytes, "bytes_sent"_a = device.bytes_sent,
                            "memory_bytes"_a = device.memory_bytes, "bytes_offloaded"_a = device.bytes_offloaded,
                            "bytes_fetched"_a = device.bytes_fetched));
  }
  return py::dict("graphs_run"_a = stats.graphs_run, "graphs_replayed"_a = stats.graphs_replayed,
                  "plans_built"_a = stats.plans_built, "strategies_searched"_a = stats.strategies_searched,
                  "plan_seconds"_a = stats.plan_seconds,
                  "strategy"_a = stats.strategy.empty() ? std::nullopt : std::optional(stats.strategy),
                  "unsplit_ops"_a = stats.unsplit_ops, "devices"_a = devices,
                  "host_peak_bytes"_a = stats.host_peak_bytes, "host_memory_bytes"_a = stats.host_memory_bytes,
                  "control_seconds"_a = stats.control_seconds, "control_bytes"_a = stats.control_bytes);
}

py::dict machine_facts() {
  using namespace pybind11::literals;
  const tutti::MachineFacts facts = tutti::machine_facts();
  py::list devices;
  for (const auto& device : facts.devices) {
    devices.append(py::dict("name"_a = device.name, "model"_a = device.model, "memory_bytes"_a = device.memory_bytes,
                            "flops_per_second"_a = device.flops_per_second));
  }
  py::list links;
  for (const auto& link : facts.links) {
    links.append(py::dict("from"_a = link.from, "to"_a = link.to,
                          "verdict"_a = link.verdict.empty() ? std::nullopt : std::optional(link.verdict),
                          "direct"_a = link.direct, "bytes_per_second"_a = link.bytes_per_second));
  }
  return py::dict("devices"_a = devices, "links"_a = links, "iommu"_a = facts.iommu);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  tutti::host() = python_host();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const tutti::Error& error) {
      set_python_error(error);
    }
  });

  m.def("configure", [](std::optional<std::string> devices, std::optional<std::string> strategy,
                        std::optional<double> timeout, std::optional<std::string> memory,
                        std::optional<std::string> host_memory) {
    tutti::configure({std::move(devices), std::move(strategy), timeout, std::move(memory), std::move(host_memory)});
  });
  m.def("synchronize", tutti::synchronize);
  m.def(
      "place", [](const at::Tensor& tensor, std::optional<int> index) { return tutti::place(tensor, index); },
      py::call_guard<py::gil_scoped_release>());
  m.def("register_rule", tutti::register_rule);
  m.def("explain", tutti::explain);
  m.def("report", [](const std::string& path) { tutti::report(path); });
  m.def("report_html", [] { return tutti::report_html(); });
  m.def("trace", [](const std::string& path) { tutti::trace(path); });
  m.def("machine_facts", machine_facts);
  m.def("device_names", tutti::device_names);
  m.def("stats", stats);
  m.def("reset_stats", tutti::reset_stats);
  m.def("optimizer_stepped", tutti::optimizer_stepped);
  m.def("thread_ends", tutti::thread_ends);
  m.def("before_flags_change", tutti::before_flags_change);
  m.def("slice_of", tutti::slice_of);
  m.def("has_launched", tutti::has_launched);
  m.def("in_bad_fork", tutti::in_bad_fork);
  m.def("default_generator",
        [] { return py::reinterpret_steal<py::object>(THPGenerator_Wrap(tutti::default_generator())); });
  tutti::bind_optimizer_step(m);
  tutti::bind_plan(m);
  tutti::bind_watch(m);
  tutti::bind_machines(m);
  m.def("shut_down", [] {
    tutti::shut_down();
    // From here on the interpreter may be gone.
    tutti::host() = {};
  });
}
