// The group of a block that fills the ring. Two warps gather the inputs from wherever their tokens
// lie, one copies the scales, and one thread of the last copies the weights, as boxes.
#pragma once

#include <type_traits>

#include "hopper/wgmma_formats.h"
#include "hopper/wgmma_gguf.h"
#include "hopper/wgmma_tile_scheduler.h"

namespace ep {

template <class Format, class S>
class Loader {
 public:
  static constexpr bool kHasScales =
      Format::kConverts && !kHasRecords<Format>;  // for a warp to copy
  static constexpr int kGatherers = 2 * kWave;
  static constexpr int kArrivals = kGatherers + (kHasScales ? kWave : 0) + 1;

  EP_DEVICE explicit Loader(const Matmul& matmul)
      : matmul_(matmul),
        args_(matmul.args),
        jobs_(matmul),
        ring_(matmul.layout),
        queue_(matmul.layout) {}

  // Weights do not depend on the last kernel, so the ring fills with them while that ends.
  EP_DEVICE void run(int warp) {
    if (warp == 3) {
      if (is_elected()) copy_weights();
      return;
    }
    const bool follows_tiles = !S::kGated && args_.progress;
    if (!follows_tiles) wait_for_last_kernel();
    if (warp == 2 && !kHasScales) return;
    while (true) {
      const Job job = queue_.next();
      if (!job.tile.num_rows) return finish_copies();
      if (follows_tiles) wait_for_count(jobs_.progress_of(job), job.part(matmul_).cols);
      if (warp < 2) {
        gather(job);
      } else if constexpr (kIsFp8<Format>) {
        copy_block_scales(job);
      } else if constexpr (kIsGguf<Format>) {
        const auto panels = panels_of(job);
        for_each_step(job, [&](int step) { panels.copy_scales(ring_, step); });
      } else if constexpr (kHasScales) {
        copy_row_scales(job);
      }
    }
  }

 private:
  // A block's first job is that of its number. Where a kernel has sorted, it draws the others.
  // That needs no wait: the counter was zeroed with the tiles.
  EP_DEVICE void copy_weights() {
    int index = blockIdx.x;
    Job job = jobs_[index];
    queue_.post(job);
    while (job.tile.num_rows) {
      const Part& part = job.part(matmul_);
      copy_steps(job, 0, part.handover);
      const int drawn = jobs_.sorts() ? index : atomicAdd(args_.draws, 1);
      copy_steps(job, part.handover, part.handover + 1);
      const Job next = jobs_[index = drawn + gridDim.x];
      queue_.post(next);
      // So that the next kernel reads its first weights as this one runs out of its own.
      if (!next.tile.num_rows) let_next_kernel_start();
      copy_steps(job, part.handover + 1, part.steps);
      job = next;
    }
    let_next_kernel_start();
  }

  EP_DEVICE void copy_steps(const Job& job, int first, int end) {
    constexpr int kBoxBytes = kGroupRows * Format::kRowBytes;
    const Part& part = job.part(matmul_);
    const uint64_t policy = cache_policy(args_.launch.reads_once || job.tile.band < 2);
    const int burst = args_.launch.burst;
#pragma unroll 1
    for (int step = first; step < end; ++step, ring_.advance()) {
      // Stages are emptied in order, so the last of a burst stands for all.
      if ((step & (burst - 1)) == 0) {
        StageRing last = ring_;
        for (int i = 1; i < min_of(burst, part.steps - step); ++i) last.advance();
        last.wait_until_empty();
      }
      const int scale_bytes = kHasRecords<Format> ? kGroupRows * matmul_.record_bytes() : 0;
      arrive_expecting(ring_.filled(), S::kGroups * kHalves * (kBoxBytes + scale_bytes));
      if constexpr (kIsGguf<Format>) {
        panels_of(job).copy_codes(ring_, step, policy);
      } else {
#pragma unroll
        for (int box = 0; box < S::kGroups * kHalves; ++box) {
          const int half = box % kHalves, row = job.row_of<S>(half) + box / kHalves * kGroupRows;
          copy_box(ring_.weights() + box * kBoxBytes, &part.maps[half], step * Format::kRowBytes,
                   row, job.expert(), ring_.filled(), policy);
          if constexpr (kHasRecords<Format>) {
            copy_run(ring_.scales() + box * Format::kBoxScales,
                     scales_of(job, half, row) + step * part.matrices[half].scales_step_stride,
                     scale_bytes, ring_.filled(), policy);
          }
        }
      }
    }
  }

  template <class Packed = Format>
  EP_DEVICE auto panels_of(const Job& job) const {
    return typename Packed::Source(job.part(matmul_), job.expert(),
                                   {job.row_of<S>(0), job.row_of<S>(1)});
  }

  template <class Copy>
  EP_DEVICE void for_each_step(const Job& job, Copy copy) {
    const int steps = job.part(matmul_).steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      ring_.wait_until_empty();
      copy(step);
      arrive_after_copies(ring_.filled());
    }
  }

  // Past the tile's end, that of its last pair.
  EP_DEVICE uint32_t input_row(const Job& job, int pair) const {
    const int position = job.tile.first_row + min_of(pair, job.tile.num_rows - 1);
    return S::kGated && !job.is_shared() ? jobs_.token_at(position) : position;
  }

  // The lines of absent pairs keep what they held. Their sums are never stored.
  EP_DEVICE void gather(const Job& job) {
    const Tile& tile = job.tile;
    const Part& part = job.part(matmul_);
    constexpr int kStepBytes = Format::kSlabs * kLine, kPasses = S::kTilePairs / 8;
    const int line = threadIdx.x % kGatherers / 8, piece = threadIdx.x % 8;
    const int left = tile.num_rows - line, own = swizzled(line, piece);
    uint32_t offsets[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      offsets[i] = input_row(job, 8 * i + line) * part.steps * kStepBytes + piece * 16;
    }
    for_each_step(job, [&](int step) {
      const char* source = part.inputs + step * kStepBytes;
      Shared targets[Format::kSlabs];
#pragma unroll
      for (int slab = 0; slab < Format::kSlabs; ++slab) {
        targets[slab] = opaque(ring_.inputs(slab) + own);
      }
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (i % 4 == 0 && i > 0 && 8 * i >= tile.num_rows) break;
#pragma unroll
        for (int slab = 0; slab < Format::kSlabs; ++slab) {
          copy_bytes<16>(targets[slab] + 8 * i * kLine, source + opaque(offsets[i]) + slab * kLine,
                         8 * i < left);
        }
      }
    });
  }

  EP_DEVICE const char* scales_of(const Job& job, int half, int row) const {
    const Matrix& matrix = job.part(matmul_).matrices[half];
    return matrix.scales + job.expert() * matrix.scales_expert_stride +
           int64_t{row} * matrix.scales_row_stride;
  }

  EP_DEVICE void copy_block_scales(const Job& job) {
    constexpr int kPasses = ceil_div(S::kTilePairs, kWave);
    const int lane = lane_index(), half = lane % kHalves;
    const char* of_half = scales_of(job, half, job.row_of<S>(half) / kFp8Block);
    const Part& part = job.part(matmul_);
    const float* of_pairs[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      of_pairs[i] = part.input_scales + input_row(job, i * kWave + lane) * part.steps;
    }
    for_each_step(job, [&](int step) {
      const Shared target = ring_.scales() + 4 * lane;
      if constexpr (!kHasRowScales<Format>)
        copy_bytes<4>(target, of_half + 4 * step, lane < kHalves);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        copy_bytes<4>(target + Format::kPairScales + 4 * kWave * i, of_pairs[i] + step,
                      i * kWave + lane < job.tile.num_rows);
      }
    });
  }

  // A row has a word for each 128 of a step's depth. In FP8 a pair has too.
  EP_DEVICE void copy_row_scales(const Job& job) {
    constexpr int kWords = Format::kDepth / kFp8Block, kRowsAtOnce = kWave / kWords;
    constexpr int kPasses = std::is_same_v<Format, Mxfp4Fp8> ? ceil_div(S::kPairs, kWave) : 0;
    const int lane = lane_index();
    const Part& part = job.part(matmul_);
    const char* sources[kHalves];
    int strides[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sources[half] = scales_of(job, half, job.row_of<S>(half) + lane / kWords) + lane % kWords * 4;
      strides[half] = kRowsAtOnce * part.matrices[half].scales_row_stride;
    }
    const float* of_pairs[kPasses + 1];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      of_pairs[i] = part.input_scales + input_row(job, i * kWave + lane) * part.steps * kWords;
    }
    for_each_step(job, [&](int step) {
      const Shared target = ring_.scales() + 4 * lane;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int stride = opaque(strides[half]);
#pragma unroll
        for (int row = 0; row < S::kHalfRows; row += kRowsAtOnce) {
          const int place = stage_row(row / kGroupRows, half) + row % kGroupRows;
          copy_bytes<4>(target + 4 * kWords * place,
                        sources[half] + int64_t{row / kRowsAtOnce} * stride, true);
        }
        sources[half] += 4 * kWords;
      }
#pragma unroll
      for (int i = 0; i < kPasses * kWords; ++i) {
        copy_bytes<4>(target + 4 * (kWords * kHalves * S::kHalfRows + i * kWave),
                      of_pairs[i / kWords] + kWords * step + i % kWords,
                      i / kWords * kWave + lane < job.tile.num_rows);
      }
    });
  }

  const Matmul& matmul_;
  const WgmmaArgs& args_;
  const TileScheduler<S> jobs_;
  StageRing ring_;
  JobQueue queue_;
};

}  // namespace ep
