#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  ep::bind(module);
#ifdef EP_WITH_HOPPER
  ep::bind_hopper(module);
#endif
  module.attr("ARCHITECTURES") = EP_ARCHITECTURES;  // in CMake's spelling, between spaces
}
