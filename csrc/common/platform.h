// Everything that differs between CUDA and HIP. Kernels use only the names defined here, so the
// tests can also compile them for a CPU, against another implementation of the same names.
#pragma once

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "abi.h"  // the build writes it from ep_plugin/abi.py

#ifdef EP_PLATFORM_OVERRIDE
#include EP_PLATFORM_OVERRIDE
#else

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define EP_GPU(name) hip##name
#define EP_IN_PLACE
#define EP_BOUNDED_KERNEL(threads, resident_blocks) __global__ __launch_bounds__(threads)
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define EP_GPU(name) cuda##name
#define EP_IN_PLACE __grid_constant__  // of a kernel's argument, whose address then needs no copy
#define EP_BOUNDED_KERNEL(threads, resident_blocks) \
  __global__ __launch_bounds__(threads, resident_blocks)
#endif

#define EP_KERNEL __global__ __launch_bounds__(ep::kMaxBlockThreads, 1)
#define EP_ANYWHERE __host__ __device__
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

// A team is 32 consecutive threads: a wave, or half of one. Its threads stay together.
constexpr int kTeam = 32;

#ifdef __HIP__

// A struct would be copied through scratch memory.
using Bytes16 = uint32_t __attribute__((ext_vector_type(4)));
using Bytes8 = uint32_t __attribute__((ext_vector_type(2)));

EP_DEVICE int team_read(int value, int lane) { return __shfl(value, lane, kTeam); }
// Tells the compiler that the team's threads hold the same value, which saves registers.
EP_DEVICE int team_uniform(int value) {
  return kWave == kTeam ? __builtin_amdgcn_readfirstlane(value) : value;
}
EP_DEVICE void team_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// `sum` plus the dot product of four signed bytes with four others.
EP_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4) && defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  for (int i = 0; i < 32; i += 8) sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
  return sum;
#endif
}

EP_DEVICE uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  return (where_set & mask) | (elsewhere & ~mask);
}

// `sum` plus a part of the word times a factor under 256. On NVIDIA that is one instruction, and
// not of the units that shifts and masks keep busy.
EP_DEVICE uint32_t byte_times(uint32_t word, int index, uint32_t factor, uint32_t sum) {
  return sum + (word >> 8 * index & 0xFF) * factor;
}
EP_DEVICE uint32_t half_times(uint32_t word, int index, uint32_t factor, uint32_t sum) {
  return sum + (word >> 16 * index & 0xFFFF) * factor;
}

// Each of the four lowest digits of `places` is under 8, and names a byte of `low` or of `high`.
EP_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t places) {
  const uint32_t spread = __builtin_amdgcn_perm(0, places, 0x0C010C00);
  return __builtin_amdgcn_perm(high, low, (spread << 4 | spread) & 0x07070707);
}

// For constant data that no other thread will read soon.
template <class Bytes>
EP_DEVICE Bytes load_once(const Bytes* source) {
  return __builtin_nontemporal_load(source);
}

// See launch_early().
EP_DEVICE void let_next_kernel_start() {}
EP_DEVICE void wait_for_last_kernel() {}
EP_DEVICE void see_ended_kernels() {}

// Right to about one place, with none of the branches of an exact quotient or root.
EP_DEVICE float quick_inverse(float value) { return __builtin_amdgcn_rcpf(value); }
EP_DEVICE float quick_root(float value) { return __builtin_amdgcn_sqrtf(value); }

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
EP_DEVICE uint64_t load_acquire(const uint64_t* word) {
  return __hip_atomic_load(word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}
EP_DEVICE void fence_system() { __threadfence_system(); }

// After this, one thread's fence covers the global writes of its whole block. On AMD a barrier
// alone does not wait for them. On CDNA a fence would also write L2 back for each wave, and a
// block's waves share an L2, so there they only wait for their stores, as RCCL's do
// (ROCm/rccl#1830).
EP_DEVICE void barrier_after_writes() {
#ifdef __GFX9__
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)" ::: "memory");
#else
  fence_system();
#endif
  __syncthreads();
}

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
#ifdef __gfx942__
constexpr Encoding kNativeFp8 = Encoding::float8_e4m3fnuz;
#else
constexpr Encoding kNativeFp8 = Encoding::float8_e4m3fn;
#endif
EP_DEVICE uint32_t native_fp8x4(float a, float b, float c, float d) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false),
                                         true);
}
EP_DEVICE void widen_native_fp8x4(float* values, uint32_t codes) {
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(codes, false);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(codes, true);
  values[0] = low[0], values[1] = low[1], values[2] = high[0], values[3] = high[1];
}
#else
constexpr Encoding kNativeFp8 = Encoding::plain;
EP_DEVICE uint32_t native_fp8x4(float, float, float, float) { __builtin_unreachable(); }
EP_DEVICE void widen_native_fp8x4(float*, uint32_t) { __builtin_unreachable(); }
#endif

EP_DEVICE float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
EP_DEVICE uint16_t float_to_half(float value) {
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}

#else

using Bytes16 = uint4;
using Bytes8 = uint2;

EP_DEVICE int team_read(int value, int lane) { return __shfl_sync(~0u, value, lane); }
EP_DEVICE int team_uniform(int value) { return team_read(value, 0); }
EP_DEVICE void team_barrier() { __syncwarp(); }

EP_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}

EP_DEVICE uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(where_set), "r"(elsewhere), "r"(mask));
  return bits;
}

EP_DEVICE uint32_t byte_times(uint32_t word, int index, uint32_t factor, uint32_t sum) {
  return __dp4a(word, factor << 8 * index, sum);
}
EP_DEVICE uint32_t half_times(uint32_t word, int index, uint32_t factor, uint32_t sum) {
  return __dp2a_lo(word, factor << 8 * index, sum);
}

// __byte_perm() would spend an instruction on masking `places`.
EP_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t places) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(places));
  return bytes;
}

EP_DEVICE uint32_t load_once(const uint32_t* source) {
  uint32_t v;
  asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v) : "l"(source));
  return v;
}
EP_DEVICE Bytes16 load_once(const Bytes16* source) {
  Bytes16 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}
EP_DEVICE Bytes8 load_once(const Bytes8* source) {
  Bytes8 v;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "l"(source));
  return v;
}

#if __CUDA_ARCH__ >= 900
EP_DEVICE void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
EP_DEVICE void wait_for_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
EP_DEVICE void see_ended_kernels() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
#else
EP_DEVICE void let_next_kernel_start() {}
EP_DEVICE void wait_for_last_kernel() {}
EP_DEVICE void see_ended_kernels() {}
#endif

EP_DEVICE float quick_inverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
EP_DEVICE float quick_root(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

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
EP_DEVICE uint64_t load_acquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
EP_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
EP_DEVICE void barrier_after_writes() { __syncthreads(); }

#if __CUDA_ARCH__ >= 890
constexpr Encoding kNativeFp8 = Encoding::float8_e4m3fn;
EP_DEVICE uint32_t native_fp8x4(float a, float b, float c, float d) {
  uint16_t low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
  return uint32_t{high} << 16 | low;
}
EP_DEVICE void widen_native_fp8x4(float* values, uint32_t codes) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm("{ .reg .b32 both; .reg .b16 low, high;"
        "cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values[i]), "=f"(values[i + 1])
        : "h"(static_cast<uint16_t>(codes >> 8 * i)));
  }
}
#else
constexpr Encoding kNativeFp8 = Encoding::plain;
EP_DEVICE uint32_t native_fp8x4(float, float, float, float) { __builtin_unreachable(); }
EP_DEVICE void widen_native_fp8x4(float*, uint32_t) { __builtin_unreachable(); }
#endif

EP_DEVICE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
EP_DEVICE uint16_t float_to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }

#endif

#if !defined(__HIP__) && __CUDA_ARCH__ >= 800
EP_DEVICE int team_max(int value) { return __reduce_max_sync(~0u, value); }
EP_DEVICE int team_sum(int value) { return __reduce_add_sync(~0u, value); }
#else
EP_DEVICE int team_max(int value) {
  for (int mask = 1; mask < kTeam; mask *= 2) {
    const int other = team_read(value, threadIdx.x % kTeam ^ mask);
    value = other > value ? other : value;
  }
  return value;
}
EP_DEVICE int team_sum(int value) {
  for (int mask = 1; mask < kTeam; mask *= 2) value += team_read(value, threadIdx.x % kTeam ^ mask);
  return value;
}
#endif

EP_DEVICE void block_barrier() { __syncthreads(); }

// The shared memory that the launch asked for.
EP_DEVICE char* block_memory() {
  extern __shared__ __align__(128) char launch_memory[];
  return launch_memory;
}

// Only for this device's own, cached memory: some remote atomics do nothing on AMD.
EP_DEVICE uint32_t atomic_add(uint32_t* word, uint32_t value) { return atomicAdd(word, value); }
EP_DEVICE uint64_t atomic_add(uint64_t* word, uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

EP_DEVICE float bits_to_float(uint32_t bits) { return __uint_as_float(bits); }
EP_DEVICE uint32_t float_to_bits(float value) { return __float_as_uint(value); }
EP_DEVICE int bit_length(uint32_t value) { return 32 - __clz(static_cast<int>(value)); }
EP_DEVICE int count_bits(uint64_t mask) { return static_cast<int>(__popcll(mask)); }

// Host side

inline void check(EP_GPU(Error_t) status, const char* what) {
  if (status == EP_GPU(Success)) return;
  static_cast<void>(EP_GPU(GetLastError)());  // or the next launch would report it again
  throw std::runtime_error(std::string(what) + ": " + EP_GPU(GetErrorString)(status));
}

template <class Args>
void launch(void (*kernel)(Args), int blocks, int threads, uintptr_t stream, Args args,
            size_t shared_bytes = 0) {
  void* parameters[] = {&args};
  check(EP_GPU(LaunchKernel)(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                             parameters, shared_bytes, reinterpret_cast<EP_GPU(Stream_t)>(stream)),
        "launching an ep-plugin kernel");
}

// The compute capability that the kernel's source was compiled for, times ten. Zero on AMD.
template <class Args>
int ptx_version(void (*kernel)(Args)) {
#ifdef __HIP__
  return 0;
#else
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading an ep-plugin kernel");
  return attributes.ptxVersion;
#endif
}

// From Hopper on, the kernel may start while the last one in the stream still runs, once all blocks
// of that have called let_next_kernel_start(). Each of its blocks must call wait_for_last_kernel(),
// before it reads what that kernel writes, or writes global memory other than by adding to a count.
// Until then, see_ended_kernels() drops from L1 what kernels that have ended may have overwritten.
template <class Args>
void launch_early(void (*kernel)(Args), int blocks, int threads, uintptr_t stream, Args args,
                  size_t shared_bytes = 0) {
#if !defined(__HIP__) && CUDART_VERSION >= 12030  // from which a graph can capture this
  if (ptx_version(kernel) >= 90) {
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads),
                                    shared_bytes, reinterpret_cast<cudaStream_t>(stream),
                                    &early,       1};
    return check(cudaLaunchKernelEx(&config, kernel, args), "launching an ep-plugin kernel");
  }
#endif
  launch(kernel, blocks, threads, stream, args, shared_bytes);
}

// An NVIDIA GPU divides a unit's memory between L1 and the blocks only while the unit is idle. This
// gives the blocks the most, so that kernels which start early fit beside one another. A launch
// may then ask for up to `most_bytes`.
template <class Args>
void share_units_with_large_blocks(void (*kernel)(Args), int most_bytes = 0) {
#ifndef __HIP__
  constexpr const char* kWhat = "loading an ep-plugin kernel";
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        kWhat);
  if (most_bytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes),
          kWhat);
#endif
}

// Lazy loading waits for running kernels, so it must be over before any kernel spins.
template <class Args>
void preload(void (*kernel)(Args)) {
  EP_GPU(FuncAttributes) attributes;
  check(EP_GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading an ep-plugin kernel");
}

#ifdef __HIP__

constexpr auto kComputeUnitsAttribute = hipDeviceAttributeMultiprocessorCount;
constexpr const char* kBackend = "hip";
constexpr int kRuntimeMajor = HIP_VERSION_MAJOR;

// Uncached, because system-scope accesses to ordinary device memory fall to device scope.
inline hipError_t malloc_for_ipc(void** memory, size_t bytes) {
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

constexpr auto kComputeUnitsAttribute = cudaDevAttrMultiProcessorCount;
constexpr const char* kBackend = "cuda";
constexpr int kRuntimeMajor = CUDART_VERSION / 1000;

inline cudaError_t malloc_for_ipc(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }
inline cudaError_t malloc_pinned(void** memory, size_t bytes) {
  return cudaHostAlloc(memory, bytes, cudaHostAllocMapped);
}
inline cudaError_t free_pinned_memory(void* memory) { return cudaFreeHost(memory); }
inline int clock_rate_khz(int) { return 1000000; }
constexpr auto kWaveSizeAttribute = cudaDevAttrWarpSize;

#endif

// How many blocks of the kernel the current GPU holds at once.
template <class Args>
int resident_blocks(void (*kernel)(Args), int threads) {
  constexpr const char* kWhat = "asking how many blocks fit";
  int device = 0, units = 0, each = 0;
  check(EP_GPU(GetDevice)(&device), kWhat);
  check(EP_GPU(DeviceGetAttribute)(&units, kComputeUnitsAttribute, device), kWhat);
  check(EP_GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(
            &each, reinterpret_cast<const void*>(kernel), threads, 0),
        kWhat);
  return units * each;
}

}  // namespace ep

#endif  // EP_PLATFORM_OVERRIDE
