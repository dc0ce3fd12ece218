// Before the grouped matmuls, sort (token, slot) pairs by expert; after them, sum over slots.
#include <algorithm>

#include "block.h"
#include "census.h"
#include "pack.h"
#include "sort.h"
#include "timer.h"

namespace ep {
namespace {

EP_KERNEL void group_kernel(GroupArgs args) {
  if (threadIdx.x == 0) open_span(args.span);
  sort_pairs(args);
}

// In blocks of their own, beside those that sum.
EP_DEVICE void take_census(const SumArgs& args) {
  const int threads = blockDim.x, first = blockIdx.x * threads + threadIdx.x;
  const Share share{first, args.census_blocks * threads};
  Counters& counters = *args.span.counters;
  if (args.route >= 0 && first == 0) atomic_add(&counters.routes[args.route], uint64_t{1});
  count_load(args.span, args.routing, share);
  if (args.span.alone) count_input(counters, args.routing, {}, share);
}

// Rows of masked pairs were never written, and are never read.
template <class Type, int N>
EP_KERNEL void sum_kernel(SumArgs args) {
  using Items = Pack<Type, N>;
  const int width = args.hidden / N;
  const int parts = ceil_div<int>(width, blockDim.x);
  const int block = blockIdx.x - args.census_blocks, blocks = gridDim.x - args.census_blocks;
  const auto* pair_rows = static_cast<const Items*>(args.pair_rows);
  wait_for_last_kernel();
  if (block < 0) return take_census(args);

  // The block that starts last is within one job of ending last, and finding the true one would
  // cost every block an atomic.
  const bool finishes =
      args.span.alone && args.route >= 0 && block == blocks - 1 && threadIdx.x < kTimed;
  const Moments moments = finishes ? load_moments(*args.span.counters) : Moments{};
  int nonfinite = 0;
  for (int job = block; job < args.num_tokens * parts; job += blocks) {
    const int64_t token = job / parts;
    const int column = job % parts * blockDim.x + threadIdx.x;
    if (column >= width) continue;
    const Items sum = sum_packs<Type, N>(args.topk, [&](int slot) {
      const int64_t pair = token * args.topk + slot;
      return args.pair_expert[pair] >= 0 ? &pair_rows[pair * width + column] : nullptr;
    });
    static_cast<Items*>(args.out)[token * width + column] = sum;
    if (args.span.alone) nonfinite += count_nonfinite(sum);
  }
  if (nonfinite) add_if_any(&args.span.counters->nonfinite, nonfinite);
  if (finishes) record_layer(args.span, time_layer(args.span, moments));
}

template <class Type, int N>
void launch_sum(SumArgs args, uintptr_t stream) {
  constexpr int kThreads = 128, kMaxBlocks = 2048, kMaxCensusBlocks = 64;
  const int64_t jobs = int64_t{args.num_tokens} * ceil_div(args.hidden / N, kThreads);
  const auto blocks = static_cast<int>(std::clamp<int64_t>(jobs, 1, kMaxBlocks));
  const int wanted = std::clamp(ceil_div(args.routing.num_pairs, kThreads), 1, kMaxCensusBlocks);
  args.census_blocks = args.span.counters ? wanted : 0;
  launch_early(sum_kernel<Type, N>, args.census_blocks + blocks, kThreads, stream, args);
}

}  // namespace

void group_pairs(GroupArgs args, uintptr_t stream) {
  launch(group_kernel, 1, sort_threads(args), stream, args);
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
