#include "machine_bindings.h"

#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "tutti/machines.h"

namespace tutti {

void bind_machines(pybind11::module_& module) {
  using Released = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def("join_machines", join_machines, Released());
  module.def("serve", serve);
  module.def("dismiss_machines", dismiss_machines);
}

}  // namespace tutti
