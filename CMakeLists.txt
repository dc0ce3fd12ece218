cmake_minimum_required(VERSION 3.24)
project(ep_plugin LANGUAGES NONE)

include(cmake/commit.cmake)
include(cmake/backend.cmake)
message(STATUS "ep-plugin: back end: ${EP_BACKEND} (${EP_BACKEND_REASON})")
if(EP_BACKEND STREQUAL "none")
  message(STATUS "ep-plugin: this build runs on the CPU only, and will refuse GPU tensors")
  return()
endif()

include(cmake/architectures.cmake)
string(TOUPPER "${EP_BACKEND}" EP_LANGUAGE)
message(STATUS "ep-plugin: architectures: ${CMAKE_${EP_LANGUAGE}_ARCHITECTURES}")
enable_language(CXX)
enable_language(${EP_LANGUAGE})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# abi.h has the constants and layouts of ep_plugin/abi.py.
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_SOURCE_DIR}/cmake/abi_header.py"
                        "${CMAKE_BINARY_DIR}/abi.h" COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/abi_header.py ep_plugin/abi.py)
include_directories(csrc "${CMAKE_BINARY_DIR}")

set(EP_KERNELS
    csrc/comm/wire.cu
    csrc/comm/peer_dispatch_combine.cu
    csrc/common/device_runtime.cu
    csrc/decode/matvec_experts.cu
    csrc/gguf/gguf_matvec.cu
    csrc/gguf/gguf_mma.cu
    csrc/gguf/q8_prepare.cu
    csrc/metrics/metrics_kernels.cu
    csrc/pairs/pair_sort.cu
    csrc/pairs/pair_sum.cu
    csrc/router/choose_experts.cu
    csrc/router/gate_logits.cu)
set_source_files_properties(${EP_KERNELS} PROPERTIES LANGUAGE ${EP_LANGUAGE})
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/bindings.cpp ${EP_KERNELS})
set_target_properties(
  _C PROPERTIES CXX_STANDARD 17 ${EP_LANGUAGE}_STANDARD 17 ${EP_LANGUAGE}_VISIBILITY_PRESET hidden)

# For `ep-plugin doctor`.
list(JOIN CMAKE_${EP_LANGUAGE}_ARCHITECTURES " " EP_ARCHITECTURES)
set_source_files_properties(
  csrc/module.cpp PROPERTIES COMPILE_DEFINITIONS "EP_ARCHITECTURES=\"${EP_ARCHITECTURES}\"")

if(EP_BACKEND STREQUAL "hip")
  # A 64-lane ballot stored in 32 bits is otherwise silent.
  target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:HIP>:-Wall -Werror=shorten-64-to-32>)
  # Used only if torch has not loaded a HIP runtime of the same name already.
  set_target_properties(_C PROPERTIES INSTALL_RPATH "${EP_ROCM_ROOT}/lib" BUILD_WITH_INSTALL_RPATH ON)
else()
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endif()

# Code for sm_90a runs on no other GPU. Graphs can capture its early launches from CUDA 12.3.
if(EP_BACKEND STREQUAL "cuda" AND CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90(-real)?(;|$)"
   AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.3)
  add_library(hopper OBJECT csrc/hopper/wgmma_convert_inputs.cu csrc/hopper/wgmma_formats.cu
                            csrc/hopper/wgmma_gguf.cu)
  target_sources(hopper PRIVATE csrc/hopper/wgmma_records.cu csrc/decode/decode_experts.cu)
  set_target_properties(
    hopper PROPERTIES CUDA_ARCHITECTURES 90a-real CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                      POSITION_INDEPENDENT_CODE ON)
  target_sources(_C PRIVATE csrc/hopper/hopper_bindings.cpp csrc/hopper/wgmma_layer.cpp
                            $<TARGET_OBJECTS:hopper>)
  target_compile_definitions(_C PRIVATE EP_WITH_HOPPER)
elseif(EP_BACKEND STREQUAL "cuda")
  message(STATUS "ep-plugin: leaving out the Hopper kernels, which need 9.0 and CUDA 12.3")
endif()

install(TARGETS _C LIBRARY DESTINATION ep_plugin)
