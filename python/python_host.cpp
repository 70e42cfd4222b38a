#include "python_host.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include "backend/api/hooks.h"

namespace py = pybind11;

namespace {

unsigned long main_thread = 0;  // NOLINT(google-runtime-int): Python's type for it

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

/// Python handles a signal only on its main thread, which during `backward()` waits for autograd's. So while that one
/// waits for the pool, this notes a Ctrl-C on its way to Python's handler.
class InterruptWatch {
 public:
  InterruptWatch() {
    const std::scoped_lock lock(mutex);
    struct sigaction present{};
    sigaction(SIGINT, nullptr, &present);
    if (watchers++ > 0 || present.sa_handler == note || present.sa_handler == SIG_IGN ||
        present.sa_handler == SIG_DFL || (present.sa_flags & SA_SIGINFO) != 0) {
      return;
    }
    previous = present.sa_handler;
    present.sa_handler = note;
    sigaction(SIGINT, &present, nullptr);
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch() {
    const std::scoped_lock lock(mutex);
    struct sigaction present{};
    sigaction(SIGINT, nullptr, &present);
    // Another thread may have set a handler of its own meanwhile.
    if (--watchers > 0 || present.sa_handler != note) return;
    present.sa_handler = previous;
    sigaction(SIGINT, &present, nullptr);
  }

  static inline std::atomic<bool> interrupted = false;

 private:
  static void note(int signal) {
    interrupted = true;
    previous.load()(signal);
  }

  static inline std::atomic<void (*)(int)> previous = nullptr;
  static inline std::mutex mutex;
  static inline int watchers = 0;
};

void wait_without_gil(c10::function_ref<void()> briefly) {
  const bool on_main_thread = is_main_thread();
  {
    // It outlasts the wait for the GIL, which busy threads can make long.
    std::optional<InterruptWatch> watch;
    if (!on_main_thread && tutti::in_backward()) watch.emplace();
    std::optional<ReleasedGil> released;
    if (PyGILState_Check() != 0) released.emplace();
    briefly();
  }
  if (on_main_thread) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  } else if (tutti::in_backward() && InterruptWatch::interrupted.exchange(false)) {
    const py::gil_scoped_acquire gil;
    const py::module_ signal = py::module_::import("signal");
    // A handler of the user's own may mean to let the step finish.
    if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

/// Never dropped, since the interpreter may be gone by then.
py::handle line_function;

py::object from_package(const char* function) { return py::module_::import("tutti._host").attr(function); }

void warn(const std::string& message) {
  const py::gil_scoped_acquire gil;
  from_package("warn")(message);
}

std::string user_line() {
  if (PyGILState_GetThisThreadState() == nullptr) return {};
  const py::gil_scoped_acquire gil;
  return line_function().cast<std::string>();
}

std::vector<std::string> parameter_names(const std::vector<uintptr_t>& storages) {
  const py::gil_scoped_acquire gil;
  return from_package("parameter_names")(storages).cast<std::vector<std::string>>();
}

}  // namespace

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread; }

void set_python_error(const tutti::Error& error) {
  try {
    py::module_::import("tutti._scalers").attr("note_error")();
    py::module_::import("tutti._rewinding").attr("rewind_dropped_steps")();
  } catch (py::error_already_set& interrupt) {
    // A Ctrl-C meanwhile takes the error's place.
    return interrupt.restore();
  }
  const char* name = "Error";
  if (dynamic_cast<const tutti::OutOfMemoryError*>(&error) != nullptr) name = "OutOfMemoryError";
  if (dynamic_cast<const tutti::DeviceError*>(&error) != nullptr) name = "DeviceError";
  PyErr_SetString(py::module_::import("tutti._errors").attr(name).ptr(), error.what());
}

tutti::Host python_host() {
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<decltype(main_thread)>();
  line_function = from_package("user_line").release();
  return {wait_without_gil, throw_python_error, warn, user_line, parameter_names};
}
