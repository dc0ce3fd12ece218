// Before the grouped matmuls, sort (token, slot) pairs by expert; after them, sum over slots.
#include <algorithm>

#include "block.h"
#include "pack.h"
#include "sort.h"
#include "timer.h"

namespace ep {
namespace {

EP_KERNEL void group_kernel(GroupArgs args) {
  if (threadIdx.x == 0) open_span(args.span);
  sort_pairs(args);
}

// Rows of masked pairs were never written, and are never read.
template <class Type, int N>
EP_KERNEL void sum_kernel(SumArgs args) {
  using Items = Pack<Type, N>;
  const int width = args.hidden / N;
  const int parts = ceil_div<int>(width, blockDim.x);
  const auto* pair_rows = static_cast<const Items*>(args.pair_rows);
  wait_for_last_kernel();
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
  if (args.route_count && blockIdx.x == 0 && threadIdx.x == 0)
    atomic_add(args.route_count, uint64_t{1});
  if (args.span.timers && is_last_block(&args.span.timers->finished_blocks) && threadIdx.x == 0) {
    close_span(args.span);
  }
}

template <class Type, int N>
void launch_sum(SumArgs args, uintptr_t stream) {
  constexpr int kThreads = 128, kMaxBlocks = 2048;
  const int64_t jobs = int64_t{args.num_tokens} * ceil_div(args.hidden / N, kThreads);
  const auto blocks = static_cast<int>(std::clamp<int64_t>(jobs, 1, kMaxBlocks));
  launch_early(sum_kernel<Type, N>, blocks, kThreads, stream, args);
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
