#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  ep::bind(module);
  module.attr("ARCHITECTURES") = EP_ARCHITECTURES;  // in CMake's spelling, between spaces
}
