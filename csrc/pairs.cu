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

constexpr int kThreads = 128;  // of a sum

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

constexpr int kFewSlots = 8;
using TwoItems = Pack<BFloat16, 2>;

// The same bits for a decode step, whose time is latency. The ids and weights were complete before
// the matmuls began, so all but one round of loads is done while the last of those runs.
EP_KERNEL void sum_few_kernel(SumArgs args) {
  see_ended_kernels();
  if (static_cast<int>(blockIdx.x) < args.census_blocks) {
    take_census(args);
    wait_for_last_kernel();
    // Beside the sum, which ends within a microsecond of this.
    if (args.span.alone && args.route >= 0 && threadIdx.x < kTimed) {
      record_layer(args.span, time_layer(args.span, load_moments(*args.span.counters)));
    }
    return;
  }
  const int block = blockIdx.x - args.census_blocks, width = args.hidden / TwoItems::kSize;
  const int token = block / args.parts, column = block % args.parts * blockDim.x + threadIdx.x;
  const int first = token * args.topk, own = first + min_of(team_lane(), args.topk - 1);
  const float own_weight = args.pair_weights[own];
  const bool own_is_live = local_expert(args.routing, own) >= 0 && team_lane() < args.topk;
  const auto live = static_cast<uint32_t>(wave_ballot(own_is_live));
  float weights[kFewSlots];
#pragma unroll
  for (int i = 0; i < kFewSlots; ++i) {
    weights[i] = bits_to_float(team_read(float_to_bits(own_weight), i));
  }
  const auto* rows = static_cast<const TwoItems*>(args.pair_rows) + first * width + column;
  wait_for_last_kernel();
  if (column >= width) return;

  TwoItems loaded[kFewSlots] = {};
#pragma unroll
  for (int i = 0; i < kFewSlots; ++i) {
    if (live >> i & 1) loaded[i] = rows[i * width];
  }
  TwoItems result;
#pragma unroll
  for (int j = 0; j < TwoItems::kSize; ++j) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kFewSlots; ++i) {
      if (live >> i & 1) sum = fmaf(weights[i], BFloat16::widen(loaded[i].items[j]), sum);
    }
    result.items[j] = BFloat16::narrow(sum);
  }
  static_cast<TwoItems*>(args.out)[token * width + column] = result;
  if (args.span.alone) add_if_any(&args.span.counters->nonfinite, count_nonfinite(result));
}

// Only the Hopper route leaves the weights to the sum. After a kernel that does not let it start
// early, sum_few_kernel would be the slower one.
bool is_few(const SumArgs& args, DType dtype) {
  const int64_t pairs = int64_t{args.num_tokens} * args.topk;
  return args.pair_weights && args.routing.ids && dtype == DType::kBFloat16 && pairs > 0 &&
         pairs <= kFewPairs && args.topk <= kFewSlots;
}

void launch_sum_few(SumArgs args, uintptr_t stream) {
  args.parts = ceil_div(args.hidden / TwoItems::kSize, kThreads);
  args.census_blocks = args.span.counters ? 1 : 0;
  const int blocks = args.census_blocks + args.num_tokens * args.parts;
  launch_early(sum_few_kernel, blocks, kThreads, stream, args);
}

template <class Type, int N>
void launch_sum(SumArgs args, uintptr_t stream) {
  constexpr int kManyTokens = 1024, kMaxBlocks = 8192, kMaxCensusBlocks = 64;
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
    if (args.hidden % kSize || addresses % kPackBytes) {
      launch_sum<Type, 1>(args, stream);
    } else if (is_few(args, dtype)) {
      launch_sum_few(args, stream);
    } else {
      launch_sum<Type, kSize>(args, stream);
    }
  });
}

}  // namespace ep
