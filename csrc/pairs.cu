// Before the grouped matmuls, sort (token, slot) pairs by expert; after them, sum over slots.
#include <algorithm>

#include "block.h"
#include "pack.h"
#include "timer.h"

namespace ep {
namespace {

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

EP_DEVICE int local_expert(const GroupArgs& args, int pair) {
  if (pair >= args.num_pairs) return -1;
  int expert = args.ids[pair];
  if (expert < 0 || expert >= args.num_global) return -1;
  if (args.expert_map) expert = args.expert_map[expert];
  return expert >= 0 && expert < args.num_local ? expert : -1;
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
EP_KERNEL void group_kernel(GroupArgs args) {
  EP_SHARED(uint32_t, cursors, kMaxLocalExperts);
  EP_SHARED(int, row_scratch, kMaxLocalExperts / kWave);
  EP_SHARED(int, tile_scratch, kMaxLocalExperts / kWave);
  EP_SHARED(int, num_tiles, 1);
  const int me = threadIdx.x;
  if (me == 0) open_span(args.span);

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
  const int tiles = (rows + args.tile_rows - 1) / args.tile_rows;
  const int first_row = exclusive_sum(rows, row_scratch);
  const int first_tile = exclusive_sum(tiles, tile_scratch);
  cursors[me] = first_row;
  for (int i = 0; i < tiles; ++i) {
    const int done = i * args.tile_rows;
    const int left = rows - done;
    args.tiles[first_tile + i] = {me, first_row + done,
                                  left < args.tile_rows ? left : args.tile_rows, 0};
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

// Rows of masked pairs were never written, and are never read.
template <class Type, int N>
EP_KERNEL void sum_kernel(SumArgs args) {
  using Items = Pack<Type, N>;
  const int width = args.hidden / N;
  const int parts = (width + blockDim.x - 1) / blockDim.x;
  const auto* pair_rows = static_cast<const Items*>(args.pair_rows);
  for (int job = blockIdx.x; job < args.num_tokens * parts; job += gridDim.x) {
    const int64_t token = job / parts;
    const int column = job % parts * blockDim.x + threadIdx.x;
    if (column >= width) continue;
    static_cast<Items*>(args.out)[token * width + column] =
        sum_packs<Type, N>(args.topk, [&](int slot) {
          const int64_t pair = token * args.topk + slot;
          return args.pair_expert[pair] >= 0 ? &pair_rows[pair * width + column] : nullptr;
        });
  }
  if (args.span.timers && is_last_block(&args.span.timers->finished_blocks) && threadIdx.x == 0) {
    close_span(args.span);
  }
}

template <class Type, int N>
void launch_sum(SumArgs args, uintptr_t stream) {
  constexpr int kThreads = 128, kMaxBlocks = 2048;
  const int64_t jobs = int64_t{args.num_tokens} * ceil_div(args.hidden / N, kThreads);
  const auto blocks = static_cast<int>(std::clamp<int64_t>(jobs, 1, kMaxBlocks));
  launch(sum_kernel<Type, N>, blocks, kThreads, stream, args);
}

}  // namespace

void group_pairs(GroupArgs args, uintptr_t stream) {
  constexpr int kWidestWave = 64;
  const int wanted = std::max({args.num_local, std::min(args.num_pairs, kMaxLocalExperts), 1});
  launch(group_kernel, 1, ceil_div(wanted, kWidestWave) * kWidestWave, stream, args);
}

void sum_pairs(SumArgs args, DType dtype, uintptr_t stream) {
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    constexpr int kSize = Pack<Type>::kSize;
    const auto addresses =
        reinterpret_cast<uintptr_t>(args.pair_rows) | reinterpret_cast<uintptr_t>(args.out);
    if (args.hidden % kSize == 0 && addresses % kPackBytes == 0) {
      launch_sum<Type, kSize>(args, stream);
    } else {
      launch_sum<Type, 1>(args, stream);
    }
  });
}

}  // namespace ep
