// The one launch before the kernels on Q8_1 activations: it quantizes them, and sorts the pairs.
#include "gguf/q8_activations.h"
#include "metrics/layer_timing.h"
#include "pairs/pair_sort.h"

namespace ep {
namespace {

// The first block finds the pairs' experts, and the others quantize a step with each team.
template <class Type>
EP_KERNEL void prepare_kernel(PrepareArgs args) {
  let_next_kernel_start();
  const GroupArgs& grouping = args.grouping;
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) open_span(grouping.span);
    if (grouping.tiles) return sort_pairs(grouping, 1);
    return for_each_pair(grouping, 0, grouping.num_pairs,
                         [&](int pair, int expert) { grouping.pair_expert[pair] = expert; });
  }
  const int steps = ceil_div(args.cols, kStepCols);
  const unsigned index = (blockIdx.x - 1) * (blockDim.x / kTeam) + team_index();
  const int64_t row = index / steps;
  if (row >= args.rows) return;
  const auto* x = static_cast<const typename Type::Storage*>(args.x) + row * args.cols;
  float values[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int col = index % steps * kStepCols + group * kTeam + team_lane();
    values[group] = col < args.cols ? Type::widen(x[col]) : 0;
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    quantize_group(values[group], args.inputs + index, group);
}

}  // namespace

void prepare_q8(PrepareArgs args, DType dtype, uintptr_t stream) {
  const int threads = std::max(sort_threads(args.grouping), 128);
  const int64_t steps = int64_t{args.rows} * ceil_div(args.cols, kStepCols);
  const int blocks =
      1 + ceil_div(checked_count(steps * kStepPieces) / kStepPieces, threads / kTeam);
  with_dtype(dtype, [&](auto type) {
    launch(prepare_kernel<decltype(type)>, blocks, threads, stream, args);
  });
}

}  // namespace ep
