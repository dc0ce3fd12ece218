// Brings activations to the form in which wgmma multiplies them, and sorts the pairs beside that.
#include <algorithm>

#include "hopper/wgmma_formats.h"
#include "hopper/wgmma_gguf.h"
#include "metrics/layer_timing.h"
#include "pairs/pair_sort.h"

namespace ep {
namespace {

// With many tokens and few of the experts, most tokens are other ranks'. All lanes call this.
EP_DEVICE bool is_needed(const ConvertArgs& args, int row) {
  if (!args.grouping.tiles || row < args.shared_rows) return true;
  const int topk = args.grouping.num_pairs / args.rows;
  bool needed = false;
  for (int slot = lane_index(); slot < topk; slot += kWave) {
    needed |= local_expert(args.grouping, row * topk + slot) >= 0;
  }
  return wave_ballot(needed) != 0;
}

// A wave takes some segments of a row, each with a unit for every lane.
template <class Format>
EP_DEVICE void convert_rows(const ConvertArgs& args, int wave, int waves) {
  const int width = args.cols / kFp8Unit, length = args.segments * kWave;
  const int parts = ceil_div(width, length);
  const int rows = args.num_live ? args.shared_rows + *args.num_live : args.rows;
  for (int job = wave; job < rows * parts; job += waves) {
    const int row = job / parts, start = job % parts * length;
    if (!is_needed(args, row)) continue;
    const auto* pieces = static_cast<const Bytes16*>(args.x) + int64_t{row} * width * 2;
    const int end = min_of(start + length, width);
    if (const int later = start + kWave + 4 * lane_index(); later < end) {
      prefetch_word(pieces + 2 * later);
    }
    for (int first = start; first < end; first += kWave) {
      const int index = first + lane_index(), within = index % kUnitsPerScale;
      const auto piece = [&](int i) -> const void* { return pieces + 2 * (index - within) + i; };
      const InputUnit unit = index < width ? Format::gather(piece, within) : InputUnit{};
      Format::store(unit, index < width, args.out, args.scales, row, width, index);
    }
  }
}

// A matmul reads ids as soon as it starts, and the sum router weights too, so the layer's first
// kernel holds the others back until those are written. Between the matmuls there is no need.
template <class Format>
EP_KERNEL void convert_kernel(ConvertArgs args) {
  const GroupArgs& grouping = args.grouping;
  if (grouping.ids) {
    wait_for_last_kernel();
    let_next_kernel_start();
  } else {
    let_next_kernel_start();
    wait_for_last_kernel();
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(grouping.span);
  const int threads = gridDim.x * blockDim.x;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < args.num_counters; i += threads) {
    args.counters[i] = 0;
  }
  const int sorting = args.sort_blocks * blockDim.x / kWave;
  if (grid_wave_index() < sorting) return sort_pairs(grouping, args.sort_blocks);
  if constexpr (Format::kConverts) {
    convert_rows<Format>(args, grid_wave_index() - sorting, grid_wave_count() - sorting);
  }
}

}  // namespace

void convert_inputs(ConvertArgs args, WgmmaFormat format, uintptr_t stream) {
  constexpr int kFewRows = 512, kMaxThreads = 4 << 20;
  const bool sorts = args.grouping.tiles;
  // With one block on a multiprocessor, no loads would be in flight while it gives way to the next.
  const int most = args.rows ? kMaxBlockThreads / 2 : kMaxBlockThreads;
  const int threads = std::max(sorts ? sort_threads(args.grouping, most) : 0, 128);
  args.segments = args.rows > kFewRows ? 2 : 1;
  const int jobs = args.rows * ceil_div(args.cols / kFp8Unit, args.segments * kWave);
  args.sort_blocks = sorts ? sort_blocks(args.grouping) : 0;
  const int blocks = args.sort_blocks + std::min(ceil_div(jobs, threads / kWave),
                                                 kMaxThreads / threads - args.sort_blocks);
  if (is_gguf(format)) {
    return launch_early(convert_kernel<GgufInputs>, blocks, threads, stream, args);
  }
  with_format(format, [&](auto traits) {
    launch_early(convert_kernel<decltype(traits)>, blocks, threads, stream, args);
  });
}

}  // namespace ep
