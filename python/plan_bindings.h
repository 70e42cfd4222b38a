#pragma once

#include <pybind11/pybind11.h>

namespace tutti {

/// Adds `plan` and `forecast` to the extension module.
void bind_plan(pybind11::module_& module);

}  // namespace tutti
