# Sets EP_BACKEND (hip, cuda or none), EP_BACKEND_REASON and the compiler.
# It looks for a toolkit and never for a GPU, since `docker build` has none.

set(EP_REQUESTED "$ENV{EP_PLUGIN_BACKEND}")
if(NOT EP_REQUESTED MATCHES "^(hip|cuda|none|)$")
  message(FATAL_ERROR "ep-plugin: EP_PLUGIN_BACKEND=${EP_REQUESTED} is not valid. "
                      "Use hip, cuda or none, or unset it to detect the toolkit.")
endif()

# A compiler or a toolkit root named in the environment is the only place looked at.
set(EP_ROCM_ROOT "$ENV{ROCM_PATH}")
if(NOT EP_ROCM_ROOT)
  find_program(EP_HIPCONFIG hipconfig NO_CACHE)
  if(EP_HIPCONFIG)
    execute_process(COMMAND "${EP_HIPCONFIG}" --rocmpath OUTPUT_VARIABLE EP_ROCM_ROOT
                    OUTPUT_STRIP_TRAILING_WHITESPACE)
  else()
    set(EP_ROCM_ROOT /opt/rocm)
  endif()
endif()
if(NOT "$ENV{HIPCXX}" STREQUAL "")
  set(EP_hip_PLACE "at HIPCXX=$ENV{HIPCXX}")
  find_program(EP_hip_COMPILER "$ENV{HIPCXX}" NO_CACHE)
else()
  set(EP_hip_PLACE "under ${EP_ROCM_ROOT}")
  find_program(EP_hip_COMPILER clang++ PATHS "${EP_ROCM_ROOT}" PATH_SUFFIXES llvm/bin lib/llvm/bin
               NO_DEFAULT_PATH NO_CACHE)
endif()
set(EP_hip_FIX "Install ROCm's HIP compiler, or set ROCM_PATH or HIPCXX to it")

if(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(EP_cuda_PLACE "at CUDACXX=$ENV{CUDACXX}")
  find_program(EP_cuda_COMPILER "$ENV{CUDACXX}" NO_CACHE)
else()
  set(EP_cuda_PLACE "under CUDA_HOME, on the PATH or in /usr/local/cuda")
  find_program(EP_cuda_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin
               NO_CACHE)
endif()
set(EP_cuda_FIX "Install the CUDA toolkit, or set CUDA_HOME or CUDACXX to its nvcc")

if(EP_REQUESTED)
  set(EP_BACKEND ${EP_REQUESTED})
  set(EP_BACKEND_REASON "set by EP_PLUGIN_BACKEND")
  if(NOT EP_BACKEND STREQUAL "none" AND NOT EP_${EP_BACKEND}_COMPILER)
    message(FATAL_ERROR "ep-plugin: EP_PLUGIN_BACKEND=${EP_BACKEND}, but there is no such compiler "
                        "${EP_${EP_BACKEND}_PLACE}. ${EP_${EP_BACKEND}_FIX}.")
  endif()
elseif(EP_hip_COMPILER)
  set(EP_BACKEND hip)
  set(EP_BACKEND_REASON "found ${EP_hip_COMPILER}")
elseif(EP_cuda_COMPILER)
  set(EP_BACKEND cuda)
  set(EP_BACKEND_REASON "found ${EP_cuda_COMPILER}")
else()
  set(EP_BACKEND none)
  set(EP_BACKEND_REASON "no HIP compiler ${EP_hip_PLACE}, and no nvcc ${EP_cuda_PLACE}")
endif()

if(EP_BACKEND STREQUAL "hip")
  set(CMAKE_HIP_COMPILER "${EP_hip_COMPILER}")
  set(CMAKE_HIP_COMPILER_ROCM_ROOT "${EP_ROCM_ROOT}")
elseif(EP_BACKEND STREQUAL "cuda")
  set(CMAKE_CUDA_COMPILER "${EP_cuda_COMPILER}")
endif()
