// Sorts (token, slot) pairs by expert, in one block.
#pragma once

#include <algorithm>

#include "api.h"
#include "block.h"
#include "census.h"

namespace ep {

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

// Calls `visit(pair, local expert or -1)` for this thread's pairs, several loads at a time.
template <class Visit>
EP_DEVICE void for_each_pair(const GroupArgs& args, Visit visit) {
  constexpr int kInFlight = 4;
  const int threads = blockDim.x;
  for (int first = threadIdx.x; first < args.num_pairs; first += kInFlight * threads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) experts[i] = local_expert(args, first + i * threads);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * threads < args.num_pairs) visit(first + i * threads, experts[i]);
    }
  }
}

// A counting sort in one block, with a thread for each local expert. The order within an expert
// varies from run to run; no result depends on it, as a row's dot products are its own.
EP_DEVICE void sort_pairs(const GroupArgs& args) {
  EP_SHARED(uint32_t, cursors, kMaxLocalExperts);
  EP_SHARED(int, row_scratch, kMaxLocalExperts / kWave);
  EP_SHARED(int, tile_scratch, kMaxLocalExperts / kWave);
  EP_SHARED(int, num_tiles, 1);
  const int me = threadIdx.x;

  // Count each expert's pairs.
  cursors[me] = 0;
  block_barrier();
  for_each_pair(args, [&](int pair, int expert) {
    args.pair_expert[pair] = expert;
    if (expert >= 0) atomic_add(&cursors[expert], 1u);
  });
  block_barrier();

  // Give each expert its rows, and cut them into tiles.
  const int rows = cursors[me];
  const int tiles = ceil_div(rows, args.tile_rows);
  const int first_row = exclusive_sum(rows, row_scratch);
  const int first_tile = exclusive_sum(tiles, tile_scratch);
  cursors[me] = first_row;
  for (int i = 0; i < tiles; ++i) {
    const int done = i * args.tile_rows;
    const int left = rows - done;
    args.tiles[first_tile + i] = {me, first_row + done, min_of(left, args.tile_rows), 0};
  }
  if (threadIdx.x == blockDim.x - 1) {
    *args.num_live = first_row + rows;
    num_tiles[0] = first_tile + tiles;
  }
  block_barrier();
  for (int i = num_tiles[0] + me; i < args.max_tiles; i += blockDim.x) args.tiles[i] = {};

  // Place the pairs.
  for_each_pair(args, [&](int pair, int expert) {
    if (expert >= 0) args.grouped_pairs[atomic_add(&cursors[expert], 1u)] = pair;
  });
}

inline int sort_threads(const GroupArgs& args) {
  constexpr int kWidestWave = 64;
  const int wanted = std::max({args.num_local, std::min(args.num_pairs, kMaxLocalExperts), 1});
  return ceil_div(wanted, kWidestWave) * kWidestWave;
}

}  // namespace ep
