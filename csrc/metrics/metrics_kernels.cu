// Small kernels that stand before and after other people's, to time, watch and count them.
#include <algorithm>

#include "metrics/layer_timing.h"
#include "metrics/token_counts.h"

namespace ep {
namespace {

EP_KERNEL void stamp_kernel(Span span) { open_span(span); }

EP_KERNEL void mark_kernel(MarkArgs args) {
  const uint32_t count = ++*args.count;
  store_relaxed(args.position, uint64_t{count} << 32 | args.tag);
  count % 2 ? open_span(args.span) : close_span(args.span);
}

struct StridedIds {
  const int32_t* words;
  IdLayout layout;
  int topk;

  EP_DEVICE bool is_padding(int64_t row) const { return layout.padding && layout.padding[row]; }

  EP_DEVICE int operator[](int pair) const {
    const int64_t row = pair / topk;
    return is_padding(row) ? -1 : words[row * layout.row_words + pair % topk * layout.slot_words];
  }
};

struct StridedRouting {
  StridedIds ids;
  const int32_t* expert_map;
  int num_pairs, topk, num_global, num_local;
};

constexpr int kInFlight = 4;  // packs of the output, for each thread

// Each job is a chain of loads, so they have blocks of their own: time, load, input and output.
template <class Type, int N>
EP_KERNEL void count_layer_kernel(CountLayerArgs args) {
  Counters& counters = *args.span.counters;
  const int block = blockIdx.x - 1, threads = blockDim.x, me = threadIdx.x;
  const auto [ids, expert_map, num_pairs, topk, num_global, num_local] = args.routing;
  const StridedRouting routing{
      {ids, args.layout, topk}, expert_map, num_pairs, topk, num_global, num_local};
  if (block < 0) {
    if (args.ends_layer && me < kTimed) {
      const uint64_t* starts = args.starts ? args.starts : counters.phase_starts;
      record_layer(args.span, time_layer(args.span, load_phase_starts(counters, starts)));
    }
  } else if (block < 2 * args.id_blocks) {
    const GridStride share{block / 2 * threads + me, args.id_blocks * threads};
    if (block % 2 == 0 && args.counts_load) count_load(args.span, routing, share);
    if (block % 2 == 1 && args.ends_layer) count_input(counters, routing, args.traffic, share);
  } else {
    const int64_t packs = args.num_values / N;
    const int64_t stride = int64_t{threads} * (gridDim.x - 1 - 2 * args.id_blocks);
    int nonfinite = 0;
    for (int64_t first = (block - 2 * args.id_blocks) * threads + me; first < packs;
         first += kInFlight * stride) {
      Pack<Type, N> loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t index = first + i * stride;
        if (index < packs) loaded[i] = static_cast<const Pack<Type, N>*>(args.out)[index];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int found = count_nonfinite(loaded[i]);
        if (found && !routing.ids.is_padding((first + i * stride) / (packs / (num_pairs / topk)))) {
          nonfinite += found;
        }
      }
    }
    add_if_any(&counters.nonfinite, nonfinite);
  }
}

template <class Type, int N>
void launch_count_layer(CountLayerArgs args, uintptr_t stream) {
  constexpr int kThreads = 256, kMaxIdBlocks = 128, kMaxOutBlocks = 1024;
  args.id_blocks = std::clamp(ceil_div(args.routing.num_pairs, kThreads), 1, kMaxIdBlocks);
  const int64_t out_blocks = ceil_div<int64_t>(args.num_values / N, kInFlight * kThreads);
  const auto blocks = static_cast<int>(std::min<int64_t>(out_blocks, kMaxOutBlocks));
  launch(count_layer_kernel<Type, N>, 1 + 2 * args.id_blocks + blocks, kThreads, stream, args);
}

}  // namespace

void stamp(Span span, uintptr_t stream) { launch(stamp_kernel, 1, 1, stream, span); }

void mark(MarkArgs args, uintptr_t stream) { launch(mark_kernel, 1, 1, stream, args); }

void count_layer(CountLayerArgs args, DType dtype, uintptr_t stream) {
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    constexpr int kSize = Pack<Type>::kSize;
    const int rows = std::max(args.routing.num_pairs / args.routing.topk, 1);
    if (args.num_values / rows % kSize == 0 &&
        reinterpret_cast<uintptr_t>(args.out) % kPackBytes == 0) {
      launch_count_layer<Type, kSize>(args, stream);
    } else {
      launch_count_layer<Type, 1>(args, stream);
    }
  });
}

void preload_metrics_kernels() {
  for (DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    with_dtype(dtype, [](auto type) {
      using Type = decltype(type);
      preload(count_layer_kernel<Type, Pack<Type>::kSize>);
      preload(count_layer_kernel<Type, 1>);
    });
  }
  preload(stamp_kernel);
}

}  // namespace ep
