#pragma once

#include <pybind11/pybind11.h>

namespace tutti {

/// Adds the class `Watcher` to the extension module.
void bind_watch(pybind11::module_& module);

}  // namespace tutti
