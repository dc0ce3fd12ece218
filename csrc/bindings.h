#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace ep {

// Python passes addresses and streams as integers, so one build serves every torch.
using Address = uintptr_t;
using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind(pybind11::module_& module);
void bind_hopper(pybind11::module_& module);

}  // namespace ep
