#include "watch_bindings.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <iostream>
#include <utility>

#include "backend/watch/watcher.h"
#include "runtime/host.h"

namespace py = pybind11;

namespace tutti {
namespace {

/// Runs on the main thread, between two lines of its Python code.
int warn_now(void* pending) {
  const std::unique_ptr<std::string> message(static_cast<std::string*>(pending));
  try {
    host().warn(*message);
    return 0;
  } catch (py::error_already_set& error) {
    error.restore();
    return -1;
  }
}

void warn_after_backward(const std::string& message) {
  auto* const pending = new std::string(message);
  if (Py_IsInitialized() != 0 && Py_AddPendingCall(warn_now, pending) == 0) return;
  delete pending;
  std::cerr << "tutti: " << message << '\n';
}

std::shared_ptr<Watcher> start(const std::vector<std::pair<std::string, at::Tensor>>& parameters) {
  std::vector<NamedParameter> named;
  named.reserve(parameters.size());
  for (const auto& [name, tensor] : parameters) named.push_back({name, &tensor});
  return Watcher::start(named, warn_after_backward);
}

}  // namespace

void bind_watch(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  // Autograd's thread may hold the watcher's lock while it waits for the GIL.
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("start_watcher", start, without_gil);
  py::class_<Watcher, std::shared_ptr<Watcher>>(module, "Watcher")
      .def_property_readonly("steps", &Watcher::steps)
      .def_property_readonly("judging", &Watcher::judging)
      .def("attach", &Watcher::attach, without_gil)
      .def(
          "layer_called",
          [](Watcher& self, std::string_view layer, const Tensors& inputs, const Tensors& outputs) {
            self.layer_called(layer, inputs, outputs);
          },
          without_gil)
      .def(
          "optimizer_stepped", [](Watcher& self, const std::vector<size_t>& held) { self.optimizer_stepped(held); },
          without_gil)
      .def("finish", &Watcher::finish, without_gil)
      .def("stop", &Watcher::stop, without_gil);
}

}  // namespace tutti
