// Small pieces of cooperation between threads and between blocks.
#pragma once

#include "common/platform.h"

namespace ep {

EP_DEVICE int lane_index() { return threadIdx.x % kWave; }
EP_DEVICE int team_lane() { return threadIdx.x % kTeam; }
EP_DEVICE int team_index() { return team_uniform(threadIdx.x / kTeam); }
EP_DEVICE int grid_wave_index() { return (blockIdx.x * blockDim.x + threadIdx.x) / kWave; }
EP_DEVICE int grid_wave_count() { return gridDim.x * blockDim.x / kWave; }

// For one thread of each block: true in the last to get here. `counter` starts and is left at zero.
EP_DEVICE bool count_block(uint32_t* counter) {
  const bool last = atomic_add(counter, 1u) == gridDim.x - 1;
  if (last) *counter = 0;
  return last;
}

template <class T>
EP_ANYWHERE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// In one order, so that all lanes get the same bits.
EP_DEVICE float team_total(float value) {
#pragma unroll
  for (int mask = 1; mask < kTeam; mask *= 2) {
    value += bits_to_float(team_read(float_to_bits(value), team_lane() ^ mask));
  }
  return value;
}

template <class Bytes>
EP_DEVICE uint32_t word_of(const Bytes& bytes, int index) {
  return reinterpret_cast<const uint32_t*>(&bytes)[index];
}

EP_DEVICE int lowest_bit(uint32_t mask) { return bit_length(mask & (0 - mask)) - 1; }
EP_DEVICE int min_of(int a, int b) { return a < b ? a : b; }
EP_DEVICE int max_of(int a, int b) { return a > b ? a : b; }

}  // namespace ep
