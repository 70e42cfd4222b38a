#pragma once

#include <pybind11/pybind11.h>

namespace tutti {

/// Adds the functions that join several machines to the extension module.
void bind_machines(pybind11::module_& module);

}  // namespace tutti
