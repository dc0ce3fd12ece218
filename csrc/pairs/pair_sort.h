// Sorts (token, slot) pairs by expert.
#pragma once

#include <algorithm>

#include "common/thread_utils.h"
#include "metrics/token_counts.h"
#include "pairs/pairs_api.h"

namespace ep {

static_assert(kMaxLocalExperts <= kMaxBlockThreads);  // a thread for each

// The sum of `value` over all earlier threads of the block. `scratch` has a word for each wave.
EP_DEVICE int exclusive_sum(int value, int* scratch) {
  int inclusive = value;
  for (int distance = 1; distance < kWave; distance *= 2) {
    const int earlier = wave_shift_up(inclusive, distance);
    if (lane_index() >= distance) inclusive += earlier;
  }
  const int wave = threadIdx.x / kWave;
  if (lane_index() == kWave - 1) scratch[wave] = inclusive;
  block_barrier();
  for (int i = 0; i < wave; ++i) inclusive += scratch[i];
  return inclusive - value;
}

// Calls `visit(pair, local expert or -1)` for this thread's pairs from `begin` to `end`. The loads
// take no branch, so that several are in flight.
template <class Visit>
EP_DEVICE void for_each_pair(const GroupArgs& args, int begin, int end, Visit visit) {
  constexpr int kInFlight = 8;
  const int threads = blockDim.x;
  for (int first = begin + threadIdx.x; first < end; first += kInFlight * threads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) experts[i] = args.ids[min_of(first + i * threads, end - 1)];
    if (args.expert_map) {
#pragma unroll
      for (int& expert : experts) {
        const bool known = expert >= 0 && expert < args.num_global;
        expert = args.expert_map[known ? expert : 0] | (known ? 0 : -1);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool live = experts[i] >= 0 && experts[i] < args.num_local;
      if (first + i * threads < end) visit(first + i * threads, live ? experts[i] : -1);
    }
  }
}

// A counting sort, with a thread for each local expert. Each of the first `blocks` blocks counts
// all pairs and places its own share, so none waits for another. The order within an expert varies
// from run to run; no result depends on it, as a row's dot products are its own.
EP_DEVICE void sort_pairs(const GroupArgs& args, int blocks, bool counts_tiles = false) {
  EP_SHARED(uint32_t, cursors, kMaxLocalExperts);
  EP_SHARED(uint32_t, later, kMaxLocalExperts);
  EP_SHARED(int, row_scratch, kMaxLocalExperts / kWave);
  EP_SHARED(int, tile_scratch, kMaxLocalExperts / kWave);
  EP_SHARED(int, num_tiles, 1);
  const int me = threadIdx.x, share = ceil_div(args.num_pairs, blocks);
  const int begin = blockIdx.x * share, end = min_of(begin + share, args.num_pairs);

  // Count each expert's pairs, before this share and from it on.
  cursors[me] = later[me] = 0;
  block_barrier();
  for_each_pair(args, 0, args.num_pairs, [&](int pair, int expert) {
    if (expert >= 0) atomic_add(&(pair < begin ? cursors : later)[expert], 1u);
  });
  block_barrier();

  // Give each expert its rows, and cut them into tiles.
  const int rows = cursors[me] + later[me];
  const int tiles = ceil_div(rows, args.tile_rows);
  const int first_row = exclusive_sum(rows, row_scratch);
  const int first_tile = exclusive_sum(tiles, tile_scratch);
  cursors[me] += first_row;
  // Rows past a power of two cost more, so a tile has them only where that saves a tile. Even
  // tiles are shared out in the same way.
  int size = 1;
  while (2 * size <= args.tile_rows) size *= 2;
  if (size * (args.even_tiles ? 1 : tiles) < rows) {
    size = min_of(ceil_div(rows, 16 * tiles) * 16, args.tile_rows);
  }
  for (int i = blockIdx.x; i < tiles; i += blocks) {
    const int done = i * size;
    const int left = rows - done;
    const auto place = static_cast<int16_t>(i % kBand);
    const auto band = static_cast<int16_t>(min_of(tiles - i + place, kBand));
    args.tiles[first_tile + i] = {me, first_row + done, min_of(left, size), place, band};
  }
  if (threadIdx.x == blockDim.x - 1) {
    if (blockIdx.x == 0) *args.num_live = first_row + rows;
    if (blockIdx.x == 0 && counts_tiles) args.num_live[1] = first_tile + tiles;
    num_tiles[0] = first_tile + tiles;
  }
  block_barrier();
  const int unused = num_tiles[0] + blockIdx.x * blockDim.x + me;
  for (int i = unused; i < args.max_tiles; i += blocks * blockDim.x) args.tiles[i] = {};

  // Place the pairs.
  for_each_pair(args, begin, end, [&](int pair, int expert) {
    args.pair_expert[pair] = expert;
    if (expert >= 0) args.grouped_pairs[atomic_add(&cursors[expert], 1u)] = pair;
  });
}

inline int sort_blocks(const GroupArgs& args) {
  constexpr int kShare = 1024, kMaxBlocks = 32;
  return std::clamp(ceil_div(args.num_pairs, kShare), 1, kMaxBlocks);
}

inline int sort_threads(const GroupArgs& args, int most = kMaxBlockThreads) {
  constexpr int kWidestWave = 64;
  const int wanted =
      std::max({args.num_local, std::min({args.num_pairs, kMaxLocalExperts, most}), 1});
  return ceil_div(wanted, kWidestWave) * kWidestWave;
}

}  // namespace ep
