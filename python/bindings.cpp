// The extension module `tutti._C`.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>
#include <unistd.h>

#include "backend/generator.h"
#include "backend/hooks.h"
#include "runtime/host.h"
#include "tutti/tutti.h"

namespace py = pybind11;

namespace {

unsigned long main_thread = 0;  // NOLINT(google-runtime-int): Python's type for it

void set_python_error(const tutti::Error& error) {
  const char* name = "Error";
  if (dynamic_cast<const tutti::OutOfMemoryError*>(&error) != nullptr) name = "OutOfMemoryError";
  if (dynamic_cast<const tutti::DeviceError*>(&error) != nullptr) name = "DeviceError";
  PyErr_SetString(py::module_::import("tutti._errors").attr(name).ptr(), error.what());
}

/// PyTorch's bindings would turn any other exception into a plain `RuntimeError`.
void throw_python_error(const tutti::Error& error) {
  const py::gil_scoped_acquire gil;
  set_python_error(error);
  throw py::error_already_set();
}

/// Before 3.14, Python unwinds a daemon thread that asks for the GIL during shutdown, which aborts the process if a
/// destructor is asking. This one stops the thread there instead, as later Pythons do.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

void wait_without_gil(c10::function_ref<void()> briefly) {
  if (PyGILState_Check() != 0) {
    const ReleasedGil released;
    briefly();
  } else {
    briefly();
  }
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

py::dict stats() {
  using namespace pybind11::literals;
  const tutti::Stats stats = tutti::stats();
  py::list devices;
  for (const tutti::DeviceStats& device : stats.devices) {
    devices.append(py::dict("name"_a = device.name, "flops"_a = device.flops, "busy_seconds"_a = device.busy_seconds,
                            "peak_bytes"_a = device.peak_bytes, "bytes_sent"_a = device.bytes_sent));
  }
  return py::dict("graphs_run"_a = stats.graphs_run, "plans_built"_a = stats.plans_built,
                  "strategies_searched"_a = stats.strategies_searched, "plan_seconds"_a = stats.plan_seconds,
                  "strategy"_a = stats.strategy.empty() ? std::nullopt : std::optional(stats.strategy),
                  "unsplit_ops"_a = stats.unsplit_ops, "devices"_a = devices);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<decltype(main_thread)>();
  tutti::host() = {wait_without_gil, throw_python_error};
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const tutti::Error& error) {
      set_python_error(error);
    }
  });

  m.def("configure",
        [](std::optional<std::string> devices, std::optional<std::string> strategy, std::optional<double> timeout) {
          tutti::configure({std::move(devices), std::move(strategy), timeout});
        });
  m.def("synchronize", tutti::synchronize);
  m.def("stats", stats);
  m.def("reset_stats", tutti::reset_stats);
  m.def("optimizer_stepped", tutti::optimizer_stepped);
  m.def("in_bad_fork", tutti::in_bad_fork);
  m.def("default_generator",
        [] { return py::reinterpret_steal<py::object>(THPGenerator_Wrap(tutti::default_generator())); });
  m.def("shut_down", [] {
    tutti::shut_down();
    // From here on the interpreter may be gone.
    tutti::host() = {};
  });
}
