// Before the grouped matmuls: the sort of (token, slot) pairs, as a launch of its own.
#include "metrics/layer_timing.h"
#include "pairs/pair_sort.h"

namespace ep {
namespace {

EP_KERNEL void group_kernel(GroupArgs args) {
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(args.span);
  sort_pairs(args, gridDim.x, true);
}

}  // namespace

void group_pairs(GroupArgs args, uintptr_t stream) {
  launch(group_kernel, sort_blocks(args), sort_threads(args), stream, args);
}

}  // namespace ep
