#include "bindings.h"

PYBIND11_MODULE(_C, module) { ep::bind(module); }
