// The grouped matmul on Hopper: resident blocks, each with a loader and one or two multipliers.
// No block waits for another of its kernel, and each sum is taken in one order whatever the tile or
// the launch.
#pragma once

#include <algorithm>

#include "hopper/wgmma_loader.h"
#include "hopper/wgmma_multiplier.h"
#include "metrics/layer_timing.h"

namespace ep {

constexpr int kLoaderRegisters = 56, kMultiplierRegisters = 224;  // of a wide block's threads

// What the layer's first kernel would have written, had it sorted.
EP_DEVICE void write_routing(const GroupArgs& grouping) {
  int live = 0;
  for (int pair = lane_index(); pair < grouping.num_pairs; pair += kWave) {
    live += (grouping.pair_expert[pair] = local_expert(grouping, pair)) >= 0;
  }
  *grouping.num_live = team_sum(live);
}

template <class Format, class S>
__global__ __launch_bounds__(S::kThreads, S::kWide ? 1 : 2) void wgmma_kernel(
    const __grid_constant__ Matmul matmul) {
  const WgmmaArgs& args = matmul.args;
  const int warp = team_index(), group = warp / (kGroup / kWave);
  if (warp == 1) {
    StageRing ring(matmul.layout);
    for (int stage = 0; stage < lane_index() && stage < kMaxStages; ++stage) ring.advance();
    if (lane_index() < matmul.layout.stages) {
      init_barrier(ring.filled(), Loader<Format, S>::kArrivals);
      init_barrier(ring.emptied(), S::kMultipliers * kGroup / kWave);
    }
    if (lane_index() < kJobSlots) JobQueue(matmul.layout).init(lane_index());
    fence_for_async_units();
    if (!kIsGguf<Format> && lane_index() < kHalves)
      prefetch_map(&matmul.parts[blockIdx.x < matmul.shared_jobs].maps[lane_index()]);
  }
  if constexpr (kCodebookBytes<Format> > 0) {
    auto* codebook = reinterpret_cast<Bytes16*>(shared_memory() + matmul.layout.table());
    for (int i = threadIdx.x; i < kCodebookBytes<Format> / 16; i += S::kThreads) {
      codebook[i] = reinterpret_cast<const Bytes16*>(args.routed.matrices[0].scales)[i];
    }
  }
  if (args.follows_routing) wait_for_last_kernel();
  // Down's blocks take the places of these as they leave. All of these have started by then.
  if (S::kGated && args.progress) let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == kWave) open_span(args.grouping.span);
  const TileScheduler<S> jobs(matmul);
  if (jobs.sorts() && warp == 0) jobs.sort();
  block_barrier();

  if (group == S::kMultipliers) {
    if constexpr (S::kWide) give_up_registers<kLoaderRegisters>();
    Loader<Format, S>(matmul).run(warp % (kGroup / kWave));
  } else {
    if constexpr (S::kWide) take_registers<kMultiplierRegisters>();
    if (S::kGated && jobs.sorts() && blockIdx.x == gridDim.x - 1 && warp == 0) {
      wait_for_last_kernel();
      write_routing(args.grouping);
    }
    Multiplier<Format, S>(matmul, group).run();
  }
}

// The driver is reached through the runtime, so that the module loads where there is none.
inline auto* find_encoder() {
  void* function = nullptr;
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault, &found),
        kName);
#else
  check(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault, &found), kName);
#endif
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + kName);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

template <class Format, class S>
CUtensorMap map_of(const Matrix& matrix, const WgmmaPart& part, int experts) {
  if (kIsGguf<Format>) return {};  // panels are copied as they lie
  static auto* const encode = find_encoder();
  using Size = cuuint64_t;
  const Size sizes[] = {Size(part.cols / Format::kDepth * Format::kRowBytes), Size(part.rows),
                        Size(experts)};
  const Size strides[] = {Size(matrix.row_stride), Size(matrix.expert_stride)};
  const cuuint32_t box[] = {Format::kRowBytes, kGroupRows, 1}, dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<char*>(matrix.data), sizes, strides,
             box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
             Format::kRowBytes == kLine ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  throw std::runtime_error("describing expert weights: driver error " + std::to_string(status));
}

template <class Format, class S>
Part plan_part(const WgmmaPart& given, int experts, int64_t input_rows) {
  constexpr int kLeadSteps = 10;
  if (given.rows % S::kJobRows || given.cols % Format::kDepth || input_rows * given.cols >> 31) {
    throw std::invalid_argument("the wgmma kernel cannot take this shape");
  }
  Part part{given};
  for (int half = 0; half < kHalves; ++half) {
    part.maps[half] = map_of<Format, S>(given.matrices[half], given, experts);
  }
  part.steps = given.cols / Format::kDepth;
  part.handover = std::max(part.steps - kLeadSteps, 0);
  part.jobs_per_tile = Divisor::of(given.rows / S::kJobRows);
  return part;
}

template <class Format, class S>
void launch_matmul(const WgmmaArgs& args, uintptr_t stream) {
  static_assert((S::kGated ? 1 : 2) * kWgmmaStep % S::kJobRows == 0);
  constexpr int kMaxSharedBytes = 227 << 10;
  const GroupArgs& grouping = args.grouping;
  const bool sorts = !grouping.tiles;
  const int stages = args.launch.stages, burst = args.launch.burst;
  const Layout layout = Layout::of<Format, S>(grouping.tile_rows, stages, sorts);
  if (sorts && (S::kWide || grouping.num_pairs > kFewPairs)) {
    throw std::invalid_argument("the wgmma kernel cannot take this shape");
  }
  const int tile_rows = grouping.tile_rows;
  if ((tile_rows != S::kTilePairs && tile_rows % kGroupRows) || tile_rows > S::kTilePairs ||
      stages > kMaxStages || burst < 1 || burst >= stages || burst & (burst - 1) ||
      layout.total > kMaxSharedBytes) {
    throw std::invalid_argument("the wgmma kernel cannot take these settings");
  }
  // This also makes the device's context current, which the encoder needs.
  const auto kernel = wgmma_kernel<Format, S>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes),
        "loading an ep-plugin kernel");
  // With fewer registers than they share out, the multipliers would wait for ever.
  static const int registers = [=] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading an ep-plugin kernel");
    return attributes.numRegs;
  }();
  if (S::kWide && 3 * registers < kLoaderRegisters + 2 * kMultiplierRegisters) {
    throw std::runtime_error("the wgmma kernel has too few registers; build without maxrregcount");
  }
  const int tokens = grouping.num_pairs / args.topk;
  Matmul matmul{{}, args, layout, Divisor::of(args.topk), tokens, std::min(tile_rows, S::kPairs)};
  if (args.homes.pairs) matmul.home_pairs = Divisor::of(args.homes.pairs);
  matmul.parts[0] = plan_part<Format, S>(args.routed, grouping.num_local,
                                         S::kGated ? tokens : grouping.num_pairs);
  if (args.shared.rows) {
    matmul.parts[1] = plan_part<Format, S>(args.shared, 1, tokens);
    matmul.shared_tiles = ceil_div(tokens, matmul.shared_tile_rows);
    matmul.shared_jobs = matmul.shared_tiles * matmul.parts[1].jobs_per_tile.value;
  }
  const int64_t jobs =
      matmul.shared_jobs + int64_t{grouping.max_tiles} * matmul.parts[0].jobs_per_tile.value;
  const auto blocks = static_cast<int>(std::min<int64_t>(jobs, args.launch.blocks));
  launch_early(kernel, blocks, S::kThreads, stream, matmul, layout.total);
}

template <class Format>
void launch_any_shape(const WgmmaArgs& args, uintptr_t stream) {
  const bool wide = args.launch.wide;
  if (!args.gated) {
    (wide ? launch_matmul<Format, Shape<Format, 2, false>>
          : launch_matmul<Format, Shape<Format, 1, false>>)(args, stream);
  } else {
    (wide ? launch_matmul<Format, Shape<Format, 2, true>>
          : launch_matmul<Format, Shape<Format, 1, true>>)(args, stream);
  }
}

}  // namespace ep
