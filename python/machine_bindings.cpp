#include "machine_bindings.h"

#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "tutti/machines.h"

namespace tutti {

void bind_machines(pybind11::module_& module) {
  using Released = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def(
      "join_machines",
      [](const c10::intrusive_ptr<c10d::Store>& store, const c10::intrusive_ptr<c10d::Backend>& backend,
         const std::string& type, const decltype(DeviceBackends::make)& make) {
        join_machines(store, backend, {c10::Device(type).type(), make});
      },
      Released());
  module.def("serve", serve);
  module.def("dismiss_machines", dismiss_machines);
}

}  // namespace tutti
