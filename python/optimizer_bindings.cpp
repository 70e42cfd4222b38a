// A Python optimizer's step, as a context manager. It is in C++ so that no interrupt can come between its parts.
#include "optimizer_bindings.h"

#include <algorithm>
#include <csignal>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "backend/api/hooks.h"
#include "python_host.h"

namespace py = pybind11;

namespace tutti {
namespace {

/// Puts off the script's own signal handlers, since one that saves a checkpoint would find a step half recorded.
/// Python's handler for Ctrl-C only raises, which drops the step whole.
class HeldSignals {
 public:
  void hold() {
    if (!is_main_thread()) return;
    for (int number = 1; number < NSIG; ++number) {
      py::object handler = handler_of(number);
      if (PyCallable_Check(handler.ptr()) == 0 || handler.is(module().default_handler)) continue;
      held_.emplace_back(number, std::move(handler));
      set_handler(number, py::cpp_function([came = came_](int signal, const py::object&) { came->push_back(signal); }));
    }
    rethrow();
  }

  /// Calls the handlers of the signals that have come meanwhile.
  void release() {
    const auto held = std::exchange(held_, {});
    for (const auto& [number, handler] : held) set_handler(number, handler);
    for (const int signal : std::exchange(*came_, {})) {
      const py::object& handler = std::ranges::find(held, signal, &decltype(held)::value_type::first)->second;
      keeping_errors([&] { handler(signal, py::handle(reinterpret_cast<PyObject*>(PyEval_GetFrame()))); });
    }
    rethrow();
  }

 private:
  /// The functions behind those of `signal`, which take ten times as long. They are never dropped.
  struct SignalModule {
    py::module_ module = py::module_::import("_signal");
    py::object get = module.attr("getsignal");
    py::object set = module.attr("signal");
    py::object default_handler = module.attr("default_int_handler");
  };

  static const SignalModule& module() {
    static const auto* const functions = new SignalModule;
    return *functions;
  }

  static py::object handler_of(int number) {
    return py::reinterpret_steal<py::object>(PyObject_CallOneArg(module().get.ptr(), py::int_(number).ptr()));
  }

  /// Python first runs the handlers that are due, which may raise. It also resets what C code has set for the signal.
  void set_handler(int number, const py::object& handler) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    while (!handler_of(number).is(handler)) keeping_errors([&] { module().set(number, handler); });
    sigaction(number, &action, nullptr);
  }

  void keeping_errors(const auto& call) {
    try {
      call();
    } catch (const py::error_already_set&) {
      error_ = std::current_exception();
    }
  }

  void rethrow() {
    if (!error_) return;
    if (!held_.empty()) return release();
    std::rethrow_exception(std::exchange(error_, nullptr));
  }

  std::vector<std::pair<int, py::object>> held_;
  std::shared_ptr<std::vector<int>> came_ = std::make_shared<std::vector<int>>();
  std::exception_ptr error_;
};

struct PythonStep {
  OptimizerStep step;
  HeldSignals signals;
  /// An optimizer may keep its closure, and call it later.
  bool is_over = false;

  void enter() {
    if (is_over) return;
    signals.hold();
    step.enter();
  }
};

}  // namespace

void bind_optimizer_step(py::module_& module) {
  py::class_<PythonStep>(module, "OptimizerStep", py::module_local())
      .def(py::init<>())
      .def_property_readonly("is_active", [](const PythonStep& self) { return self.step.is_active(); })
      .def_property_readonly("is_applied", [](const PythonStep& self) { return self.step.is_applied(); })
      .def_property_readonly("is_dropped", [](const PythonStep& self) { return self.step.is_dropped(); })
      .def("resume", &PythonStep::enter)
      .def("pause",
           [](PythonStep& self) {
             if (!self.is_over) self.step.leave();
             self.signals.release();
           })
      .def("__enter__", &PythonStep::enter)
      .def("__exit__", [](PythonStep& self, const py::object& type, const py::args& /*error*/) {
        self.is_over = true;
        self.step.end(type.is_none());
        self.signals.release();
      });
}

}  // namespace tutti
