// Everything that differs between CUDA and HIP. Kernels use only the names defined here, so the
// tests can also compile them for a CPU, against another implementation of the same names.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef EP_PLATFORM_OVERRIDE
#include EP_PLATFORM_OVERRIDE
#else

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define EP_GPU(name) hip##name
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define EP_GPU(name) cuda##name
#endif

#define EP_KERNEL __global__ __launch_bounds__(1024, 1)
#define EP_DEVICE __device__ __forceinline__
#define EP_SHARED(type, name, count) __shared__ type name[count]

namespace ep {

// Device side

// Valid in device code only: the host asks the device (wave_size()).
#ifdef __GFX9__
constexpr int kWave = 64;
#else
constexpr int kWave = 32;
#endif

#ifdef __HIP__

// A struct would be copied through scratch memory.
using Bytes16 = uint32_t __attribute__((ext_vector_type(4)));

EP_DEVICE uint64_t wave_ballot(bool vote) { return __ballot(vote); }
EP_DEVICE int wave_shift_up(int value, int lanes) { return __shfl_up(value, lanes); }
EP_DEVICE uint64_t clock_ticks() { return wall_clock64(); }
EP_DEVICE void backoff() { __builtin_amdgcn_s_sleep(1); }
EP_DEVICE void trap() { __builtin_trap(); }

EP_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
EP_DEVICE void store_relaxed(uint64_t* word, uint64_t value) {
  __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

EP_DEVICE float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
EP_DEVICE uint16_t float_to_half(float value) {
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}

#else

using Bytes16 = uint4;

EP_DEVICE uint64_t wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }
EP_DEVICE int wave_shift_up(int value, int lanes) { return __shfl_up_sync(~0u, value, lanes); }
EP_DEVICE uint64_t clock_ticks() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}
EP_DEVICE void backoff() { __nanosleep(32); }
EP_DEVICE void trap() { __trap(); }

EP_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
EP_DEVICE void store_relaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

EP_DEVICE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
EP_DEVICE uint16_t float_to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }

#endif

// On AMD a barrier does not wait for earlier global stores: fence in every writer first.
EP_DEVICE void block_barrier() { __syncthreads(); }
EP_DEVICE void fence_device() { __threadfence(); }
EP_DEVICE void fence_system() { __threadfence_system(); }

// Only for this device's own, cached memory: some remote atomics do nothing on AMD.
EP_DEVICE uint32_t atomic_add(uint32_t* word, uint32_t value) { return atomicAdd(word, value); }
EP_DEVICE uint64_t atomic_add(uint64_t* word, uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

EP_DEVICE float bits_to_float(uint32_t bits) { return __uint_as_float(bits); }
EP_DEVICE uint32_t float_to_bits(float value) { return __float_as_uint(value); }
EP_DEVICE int count_bits(uint64_t mask) { return static_cast<int>(__popcll(mask)); }

// Host side

inline void check(EP_GPU(Error_t) status, const char* what) {
  if (status == EP_GPU(Success)) return;
  static_cast<void>(EP_GPU(GetLastError)());  // or the next launch would report it again
  throw std::runtime_error(std::string(what) + ": " + EP_GPU(GetErrorString)(status));
}

template <class Args>
void launch(void (*kernel)(Args), int blocks, int threads, uintptr_t stream, Args args) {
  void* parameters[] = {&args};
  check(EP_GPU(LaunchKernel)(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                             parameters, 0, reinterpret_cast<EP_GPU(Stream_t)>(stream)),
        "launching an ep-plugin kernel");
}

// Lazy loading waits for running kernels, so it must be over before any kernel spins.
template <class Args>
void preload(void (*kernel)(Args)) {
  EP_GPU(FuncAttributes) attributes;
  check(EP_GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading an ep-plugin kernel");
}

#ifdef __HIP__

constexpr const char* kBackend = "hip";
constexpr int kRuntimeMajor = HIP_VERSION_MAJOR;

// Uncached, because system-scope accesses to ordinary device memory fall to device scope.
inline hipError_t malloc_for_peers(void** memory, size_t bytes) {
  return hipExtMallocWithFlags(memory, bytes, hipDeviceMallocUncached);
}
inline hipError_t malloc_pinned(void** memory, size_t bytes) {
  return hipHostMalloc(memory, bytes, hipHostMallocMapped | hipHostMallocCoherent);
}
inline hipError_t free_pinned_memory(void* memory) { return hipHostFree(memory); }

// Zero where the driver does not know.
inline int clock_rate_khz(int device) {
  int khz = 0;
  if (hipDeviceGetAttribute(&khz, hipDeviceAttributeWallClockRate, device) == hipSuccess) {
    return khz;
  }
  static_cast<void>(hipGetLastError());
  return 0;
}
constexpr auto kWaveSizeAttribute = hipDeviceAttributeWarpSize;

#else

constexpr const char* kBackend = "cuda";
constexpr int kRuntimeMajor = CUDART_VERSION / 1000;

inline cudaError_t malloc_for_peers(void** memory, size_t bytes) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t malloc_pinned(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, cudaHostAllocMapped);
}
inline cudaError_t free_pinned_memory(void* memory) { return cudaFreeHost(memory); }
inline int clock_rate_khz(int) { return 1000000; }
constexpr auto kWaveSizeAttribute = cudaDevAttrWarpSize;

#endif

}  // namespace ep

#endif  // EP_PLATFORM_OVERRIDE
