// Before the grouped matmuls, sort (token, slot) pairs by expert; after them, sum over slots.
#include <algorithm>
#include <type_traits>

#include "block.h"
#include "census.h"
#include "pack.h"
#include "sort.h"
#include "timer.h"

namespace ep {
namespace {

EP_KERNEL void group_kernel(GroupArgs args) {
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(args.span);
  sort_pairs(args, gridDim.x);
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

// In the order of the slots. Rows of masked pairs were never written, and are never read. All
// lanes call this, with the same token.
template <class Type, int N>
EP_DEVICE Pack<Type, N> sum_slots(const SumArgs& args, int64_t token, int column) {
  constexpr int kInFlight = 8;
  using Items = Pack<Type, N>;
  using Raw = std::conditional_t<N == 1, typename Type::Storage, Bytes16>;  // unpacked when used
  const int width = args.hidden / N;
  float sum[N] = {};
  for (int first = 0; first < args.topk; first += kTeam) {
    const int64_t pair = token * args.topk + first;
    const int own = min_of(team_lane(), args.topk - 1 - first);
    const float weight = args.pair_weights ? args.pair_weights[pair + own] : 1;
    const bool live = args.pair_expert[pair + own] >= 0 && own == team_lane();
    const Raw* rows = static_cast<const Raw*>(args.pair_rows) + pair * width + column;
    for (auto left = static_cast<uint32_t>(wave_ballot(live)); left;) {
      Raw raw[kInFlight];
      uint32_t next = left;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, next &= next - 1) {
        if (!next) break;
        raw[i] = rows[lowest_bit(next) * width];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
        if (!left) break;
        const float factor = bits_to_float(team_read(float_to_bits(weight), lowest_bit(left)));
        Items pack;
        __builtin_memcpy(&pack, &raw[i], sizeof pack);
#pragma unroll
        for (int j = 0; j < N; ++j) sum[j] = fmaf(factor, Type::widen(pack.items[j]), sum[j]);
      }
    }
  }
  Items result;
#pragma unroll
  for (int j = 0; j < N; ++j) result.items[j] = Type::narrow(sum[j]);
  return result;
}

// A job is one of the `parts` of a token's row.
template <class Type, int N>
EP_KERNEL void sum_kernel(SumArgs args) {
  using Items = Pack<Type, N>;
  const int width = args.hidden / N, parts = args.parts;
  const int block = blockIdx.x - args.census_blocks, blocks = gridDim.x - args.census_blocks;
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
    for (int first = job % parts * blockDim.x; first < width; first += parts * blockDim.x) {
      const int column = first + threadIdx.x;
      const Items sum = sum_slots<Type, N>(args, token, min_of(column, width - 1));
      if (column >= width) continue;
      static_cast<Items*>(args.out)[token * width + column] = sum;
      if (args.span.alone) nonfinite += count_nonfinite(sum);
    }
  }
  if (nonfinite) add_if_any(&args.span.counters->nonfinite, nonfinite);
  if (finishes) record_layer(args.span, time_layer(args.span, moments));
}

template <class Type, int N>
void launch_sum(SumArgs args, uintptr_t stream) {
  constexpr int kThreads = 128, kManyTokens = 1024, kMaxBlocks = 8192, kMaxCensusBlocks = 64;
  args.parts = args.num_tokens < kManyTokens ? ceil_div(args.hidden / N, kThreads) : 1;
  const int64_t jobs = int64_t{args.num_tokens} * args.parts;
  const auto blocks = static_cast<int>(std::clamp<int64_t>(jobs, 1, kMaxBlocks));
  const int wanted = std::clamp(ceil_div(args.routing.num_pairs, kThreads), 1, kMaxCensusBlocks);
  args.census_blocks = args.span.counters ? wanted : 0;
  launch_early(sum_kernel<Type, N>, args.census_blocks + blocks, kThreads, stream, args);
}

}  // namespace

void group_pairs(GroupArgs args, uintptr_t stream) {
  launch(group_kernel, sort_blocks(args), sort_threads(args), stream, args);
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
