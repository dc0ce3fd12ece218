#pragma once

#include <pybind11/pybind11.h>

namespace ep {

void bind(pybind11::module_& module);

}  // namespace ep
