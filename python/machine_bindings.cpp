#include "machine_bindings.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "observe/long_wait.h"
#include "tutti/data.h"
#include "tutti/machines.h"

namespace tutti {

void bind_machines(pybind11::module_& module) {
  using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(const std::string&, int, int, c10::Device)>;
  using Released = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def(
      "join_machines",
      [](const c10::intrusive_ptr<c10d::Store>& store, const c10::intrusive_ptr<c10d::Backend>& backend,
         const std::string& type, const MakeBackend& make) {
        DeviceBackends direct{c10::Device(type).type()};
        if (make) {
          direct.make = [make, type = direct.type](const std::string& name, int rank, int size) {
            return make(name, rank, size, c10::impl::VirtualGuardImpl(type).getDevice());
          };
        }
        join_machines(store, backend, direct);
      },
      Released());
  module.def("showing_progress", [](const std::string& what, const pybind11::function& work) {
    const LongWait shown(what);
    work();
  });
  module.def("serve", serve);
  using Indices = std::vector<int64_t>;
  module.def("use_dataset", [](std::string identity, const std::function<void(Indices, int64_t, int, at::Tensor)>& load,
                               const std::function<void(Indices, int64_t)>& prepare) {
    use_dataset({std::move(identity),
                 [load](const Samples& samples, int field, const at::Tensor& rows) {
                   try {
                     load(samples.indices, samples.seed, field, rows);
                   } catch (const pybind11::error_already_set& error) {
                     const pybind11::gil_scoped_acquire held;
                     throw Error(pybind11::str(error.value()));
                   }
                 },
                 [prepare](const Samples& samples) { prepare(samples.indices, samples.seed); }});
  });
  module.def("load_batch", [](Indices indices, int64_t seed, int field, const at::Tensor& like) {
    return load_batch({std::move(indices), seed}, field, like.sizes(), like.scalar_type());
  });
  module.def(
      "announce_batch", [](Indices indices, int64_t seed) { announce_batch({std::move(indices), seed}); }, Released());
  module.def("dismiss_machines", dismiss_machines);
}

}  // namespace tutti
