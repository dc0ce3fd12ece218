// After the grouped matmuls: each token's sum over its slots.
//
// With `kFew`, the kernel gives the same bits for a decode step, whose time is latency. The ids and
// weights were complete before the matmuls began, so all but one round of loads is done while the
// last of those runs. Each thread then has one pack of the output, and each loop one pass.
#include <algorithm>
#include <type_traits>

#include "common/activation_types.h"
#include "common/thread_utils.h"
#include "metrics/layer_timing.h"
#include "metrics/token_counts.h"
#include "pairs/pairs_api.h"

namespace ep {
namespace {

constexpr int kThreads = 128;
constexpr int kManyTokens = 1024;
// That a thread loads at once. With many tokens, it is better to have room for more blocks.
constexpr int kManyRows = 8, kFewerRows = 4;

template <bool kFew>
using Index = std::conditional_t<kFew, int, int64_t>;

// In blocks of their own, beside those that sum.
EP_DEVICE void count_pairs(const SumArgs& args) {
  const int threads = blockDim.x, first = blockIdx.x * threads + threadIdx.x;
  count_call(args.span, args.routing, args.route, {first, args.counting_blocks * threads});
}

template <class Type, int N, class Raw>
EP_DEVICE void add_weighted(float (&sum)[N], float weight, Raw raw) {
  Pack<Type, N> pack;
  __builtin_memcpy(&pack, &raw, sizeof pack);
#pragma unroll
  for (int j = 0; j < N; ++j) sum[j] = fmaf(weight, Type::widen(pack.items[j]), sum[j]);
}

// Padding has no valid id. All lanes call this, with the same token.
EP_DEVICE bool has_shared_row(const SumArgs& args, int64_t token) {
  if (!args.shared_rows) return false;
  bool valid = false;
  for (int slot = team_lane(); slot < args.topk; slot += kTeam) {
    const int id = args.routing.ids[token * args.topk + slot];
    valid |= id >= 0 && id < args.routing.num_global;
  }
  return wave_ballot(valid) != 0;
}

// Up to kTeam of a token's slots, one for each lane.
struct Slots {
  float weight;
  uint32_t live;  // a bit for each
};

template <bool kFew>
EP_DEVICE Slots load_slots(const SumArgs& args, Index<kFew> token, int first) {
  const int own = min_of(team_lane(), args.topk - 1 - first);
  const Index<kFew> pair = token * args.topk + first + own;
  const float weight = kFew || args.pair_weights ? args.pair_weights[pair] : 1;
  const int expert =
      kFew ? local_expert(args.routing, static_cast<int>(pair)) : args.pair_expert[pair];
  return {weight, static_cast<uint32_t>(wave_ballot(expert >= 0 && own == team_lane()))};
}

// In the order of the slots, and then any shared expert. Rows of masked pairs were never written,
// and are never read. All lanes call this, with the same token. With `kFew`, the column may be past
// the row's end.
template <class Type, int N, bool kFew, int kInFlight>
EP_DEVICE Pack<Type, N> sum_slots(const SumArgs& args, Index<kFew> token, Slots slots,
                                  bool has_shared, int column) {
  using Items = Pack<Type, N>;
  // Unpacked when used: as a Pack, each item would take a register.
  using Raw = std::conditional_t<sizeof(Items) == kPackBytes, Bytes16, Items>;
  const int width = args.hidden / N;
  const auto load_shared = [&] {
    return has_shared ? static_cast<const Raw*>(args.shared_rows)[token * width + column] : Raw{};
  };
  Raw shared = kFew ? Raw{} : load_shared();
  float sum[N] = {};
  for (int first = 0; first < (kFew ? 1 : args.topk); first += kTeam) {
    const Index<kFew> pair = token * args.topk + first;
    if (first > 0) slots = load_slots<kFew>(args, token, first);
    const uint32_t live = slots.live;
    const auto weight_of = [&](int slot) {
      return bits_to_float(team_read(float_to_bits(slots.weight), slot));
    };
    const Raw* rows = static_cast<const Raw*>(args.pair_rows) + pair * width + column;
    if constexpr (kFew) {
      float weights[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) weights[i] = weight_of(i);
      wait_for_last_kernel();
      if (column >= width) break;
      shared = load_shared();
      Raw raw[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (live >> i & 1) raw[i] = rows[i * width];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (live >> i & 1) add_weighted<Type>(sum, weights[i], raw[i]);
      }
    } else {
      for (uint32_t left = live; left;) {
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
          add_weighted<Type>(sum, weight_of(lowest_bit(left)), raw[i]);
        }
      }
    }
  }
  if (has_shared) add_weighted<Type>(sum, 1, shared);
  Items result;
#pragma unroll
  for (int j = 0; j < N; ++j) result.items[j] = Type::narrow(sum[j]);
  return result;
}

// A job is one of the `parts` of a token's row.
template <class Type, int N, bool kFew, int kInFlight>
EP_BOUNDED_KERNEL(kThreads, kInFlight == kManyRows ? 6 : 8)
void sum_kernel(SumArgs args) {
#ifdef __HIP_DEVICE_COMPILE__
  // Into vector registers, as the scalar ones would spill.
  asm("" : "+v"(args.pair_rows), "+v"(args.pair_expert), "+v"(args.out));
#endif
  using Items = Pack<Type, N>;
  const int width = args.hidden / N, parts = args.parts;
  const int block = blockIdx.x - args.counting_blocks, blocks = gridDim.x - args.counting_blocks;
  kFew ? see_ended_kernels() : wait_for_last_kernel();
  if (block < 0) {
    count_pairs(args);
    if (!kFew) return;
    // The layer's time is taken beside the sum, which ends within a microsecond of this.
    wait_for_last_kernel();
    if (args.span.alone && args.route >= 0 && threadIdx.x < kTimed) {
      record_layer(args.span, time_layer(args.span, load_phase_starts(*args.span.counters)));
    }
    return;
  }

  // The block that starts last is within one job of ending last, and finding the true one would
  // cost every block an atomic.
  const bool finishes =
      !kFew && args.span.alone && args.route >= 0 && block == blocks - 1 && threadIdx.x < kTimed;
  const PhaseStarts starts = finishes ? load_phase_starts(*args.span.counters) : PhaseStarts{};
  int nonfinite = 0;
  for (int job = block; job < args.num_tokens * parts; job += blocks) {
    const Index<kFew> token = job / parts;
    const Slots slots = load_slots<kFew>(args, token, 0);
    const bool has_shared = has_shared_row(args, token);
    for (int first = job % parts * blockDim.x; first < width; first += parts * blockDim.x) {
      const int column = first + threadIdx.x;
      const Items sum = sum_slots<Type, N, kFew, kInFlight>(
          args, token, slots, has_shared, kFew ? column : min_of(column, width - 1));
      if (column < width) {
        static_cast<Items*>(args.out)[token * (args.out_stride / N) + column] = sum;
        if (args.span.alone) nonfinite += count_nonfinite(sum);
      }
      if (kFew) break;
    }
    if (kFew) break;
  }
  if (nonfinite) add_if_any(&args.span.counters->nonfinite, nonfinite);
  if (finishes) record_layer(args.span, time_layer(args.span, starts));
}

// Only the Hopper route leaves the weights to the sum. After a kernel that does not let it start
// early, the kernel for few pairs would be the slower one.
bool is_few(const SumArgs& args, DType dtype) {
  const int64_t pairs = int64_t{args.num_tokens} * args.topk;
  return args.pair_weights && args.routing.ids && dtype == DType::bfloat16 && pairs > 0 &&
         pairs <= kFewPairs && args.topk <= kManyRows;
}

template <class Type, int N, bool kFew = false, int kInFlight = kManyRows>
void launch_sum(SumArgs args, uintptr_t stream) {
  constexpr int kMaxBlocks = 8192, kMaxCountingBlocks = kFew ? 1 : 64;
  static_assert(kFewPairs < kManyTokens);
  args.parts = args.num_tokens < kManyTokens ? ceil_div(args.hidden / N, kThreads) : 1;
  const int64_t jobs = int64_t{args.num_tokens} * args.parts;
  const auto blocks = static_cast<int>(kFew ? jobs : std::clamp<int64_t>(jobs, 1, kMaxBlocks));
  const int wanted = std::clamp(ceil_div(args.routing.num_pairs, kThreads), 1, kMaxCountingBlocks);
  args.counting_blocks = args.span.counters && args.counts ? wanted : 0;
  launch_early(sum_kernel<Type, N, kFew, kInFlight>, args.counting_blocks + blocks, kThreads,
               stream, args);
}

}  // namespace

void sum_pairs(SumArgs args, DType dtype, uintptr_t stream) {
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    constexpr int kSize = Pack<Type>::kSize;
    const auto addresses = reinterpret_cast<uintptr_t>(args.pair_rows) |
                           reinterpret_cast<uintptr_t>(args.out) |
                           reinterpret_cast<uintptr_t>(args.shared_rows);
    if ((args.hidden | args.out_stride) % kSize || addresses % kPackBytes) {
      launch_sum<Type, 1>(args, stream);
    } else if (is_few(args, dtype)) {
      launch_sum<BFloat16, 2, true>(args, stream);
    } else if (args.num_tokens >= kManyTokens) {
      launch_sum<Type, kSize, false, kFewerRows>(args, stream);
    } else {
      launch_sum<Type, kSize>(args, stream);
    }
  });
}

}  // namespace ep
