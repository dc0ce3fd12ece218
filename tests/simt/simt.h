// csrc/common/platform.h for a CPU: one fiber for each GPU thread, at wave size SIMT_WAVE.
//
// A launch runs to its end on the calling thread, so ranks are host threads or processes. Blocks
// start in random order, only a few are resident at a time, and waves advance at different speeds.
// Caches and weak memory ordering are not modelled.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "abi.h"

#define EP_KERNEL
#define EP_BOUNDED_KERNEL(threads, resident_blocks)
#define EP_ANYWHERE
#define EP_IN_PLACE
#define EP_DEVICE inline
#define EP_SHARED(type, name, count) \
  static const char name##_key = 0;  \
  type* name = static_cast<type*>(simt::shared_memory(&name##_key, sizeof(type) * (count)))
#define threadIdx (simt::Index{simt::position().thread})
#define blockIdx (simt::Index{simt::position().block})
#define blockDim (simt::Index{simt::position().threads})
#define gridDim (simt::Index{simt::position().blocks})

namespace simt {

struct Index {
  unsigned x;
};

struct Position {
  unsigned thread, block, threads, blocks;
};

// For kernels
const Position& position();
void* shared_memory(const void* key, size_t bytes);
void yield();
void spin();
void block_barrier();
const uint64_t* wave_exchange(uint64_t value);  // every lane's value; all lanes must call it
const uint64_t* team_exchange(uint64_t value);  // likewise, among 32 lanes
void trap();
uint64_t clock_ticks();

// For the host
void launch(int blocks, int threads, std::function<void()> kernel);
void seed(unsigned value);
void freeze_clock(uint64_t ticks);  // for this thread; zero lets it run again
void begin_capture();               // launches of this thread are recorded instead of run
std::function<void()> end_capture();

constexpr int kSharedBytes = 227 << 10;  // that a launch can ask for
constexpr int kClockKhz = 100000;        // as on gfx942, so that ticks are not nanoseconds

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace simt

namespace ep {

constexpr int kWave = SIMT_WAVE;
constexpr int kTeam = 32;

using Bytes16 = uint32_t __attribute__((vector_size(16)));
using Bytes8 = uint32_t __attribute__((vector_size(8)));

using simt::block_barrier;
using simt::clock_ticks;
using simt::trap;

inline uint64_t wave_ballot(bool vote) {
  const uint64_t* votes = simt::wave_exchange(vote);
  uint64_t mask = 0;
  for (int lane = 0; lane < kWave; ++lane) mask |= votes[lane] << lane;
  return mask;
}

inline int wave_shift_up(int value, int lanes) {
  const uint64_t* values = simt::wave_exchange(value);
  const int from = static_cast<int>(threadIdx.x % kWave) - lanes;
  return from < 0 ? value : static_cast<int>(values[from]);
}

inline int team_read(int value, int lane) {
  return static_cast<int>(simt::team_exchange(value)[lane]);
}
inline int team_uniform(int value) {
  if (team_read(value, 0) != value) trap();
  return value;
}
inline int team_max(int value) {
  const uint64_t* values = simt::team_exchange(value);
  return *std::max_element(values, values + kTeam, std::less<int>());
}
inline int team_sum(int value) {
  const uint64_t* values = simt::team_exchange(value);
  return static_cast<int>(std::accumulate(values, values + kTeam, uint64_t{0}));
}
inline void team_barrier() { simt::team_exchange(0); }

inline int dot4(uint32_t a, uint32_t b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
  return sum;
}

inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  return (where_set & mask) | (elsewhere & ~mask);
}

inline uint32_t byte_times(uint32_t word, int index, uint32_t factor, uint32_t sum) {
  return sum + (word >> 8 * index & 0xFF) * factor;
}
inline uint32_t half_times(uint32_t word, int index, uint32_t factor, uint32_t sum) {
  return sum + (word >> 16 * index & 0xFFFF) * factor;
}

// GPUs differ in what a digit from 8 on means.
inline uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t places) {
  if (places & 0x8888) trap();
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) {
    bytes |= ((uint64_t{high} << 32 | low) >> (places >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  }
  return bytes;
}

inline char* block_memory() {
  EP_SHARED(char, memory, simt::kSharedBytes);
  return memory;
}

template <class Bytes>
Bytes load_once(const Bytes* source) {
  return *source;
}

inline void let_next_kernel_start() {}
inline void wait_for_last_kernel() {}
inline void see_ended_kernels() {}
inline float quick_inverse(float value) { return 1 / value; }
inline float quick_root(float value) { return std::sqrt(value); }
inline void backoff() { simt::spin(); }
inline void barrier_after_writes() { block_barrier(); }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

inline uint64_t load_relaxed(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}

inline uint64_t load_acquire(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline void store_relaxed(uint64_t* word, uint64_t value) {
  simt::yield();
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

template <class T>
T atomic_add(T* word, T value) {
  simt::yield();
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

constexpr Encoding kNativeFp8 = Encoding::plain;
inline uint32_t native_fp8x4(float, float, float, float) { __builtin_unreachable(); }
inline void widen_native_fp8x4(float*, uint32_t) { __builtin_unreachable(); }

inline float half_to_float(uint16_t bits) { return simt::bit_cast<_Float16>(bits); }
inline uint16_t float_to_half(float value) {
  return simt::bit_cast<uint16_t>(static_cast<_Float16>(value));
}
inline float bits_to_float(uint32_t bits) { return simt::bit_cast<float>(bits); }
inline uint32_t float_to_bits(float value) { return simt::bit_cast<uint32_t>(value); }
inline int bit_length(uint32_t value) { return value ? 32 - __builtin_clz(value) : 0; }
inline int count_bits(uint64_t mask) { return __builtin_popcountll(mask); }

template <class Args>
void launch(void (*kernel)(Args), int blocks, int threads, uintptr_t, Args args) {
  simt::launch(blocks, threads, [=] { kernel(args); });
}

template <class Args>
void launch_early(void (*kernel)(Args), int blocks, int threads, uintptr_t stream, Args args,
                  size_t shared_bytes = 0) {
  if (shared_bytes > simt::kSharedBytes) throw std::runtime_error("too much shared memory");
  launch(kernel, blocks, threads, stream, args);
}

template <class Args>
void share_units_with_large_blocks(void (*)(Args), int = 0) {}

template <class Args>
void preload(void (*)(Args)) {}

// As on 80 compute units of 2,048 threads.
template <class Args>
int resident_blocks(void (*)(Args), int threads) {
  return 80 * (2048 / threads);
}

}  // namespace ep

#include "mma_instructions_simt.h"
