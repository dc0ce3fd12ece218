// A block's shared memory, and the ring of stages by which its loader feeds its multipliers.
#pragma once

#include <algorithm>

#include "hopper/hopper_api.h"
#include "hopper/wgmma_instructions.h"

namespace ep {

constexpr int kHalves = 2;  // of a job's weight rows: gate and up, or two runs of down

constexpr int kTurnPairs = 64;  // whose results a group turns at once

struct alignas(16) FewPairs {
  Tile tiles[kFewPairs];
  int32_t grouped_pairs[kFewPairs];
};

// With one step to a job, each stage holds a job, and a few more are being posted and read.
constexpr int kJobSlots = 16, kMaxStages = kJobSlots - 3;

struct JobSlot {
  int4 job;
  uint64_t posted;
};

// Whether a float for each row multiplies its finished sums.
template <class Format>
constexpr bool kHasRowScales = false;

// Of a table that all experts share. It is given in the place of their scales.
template <class Format>
constexpr int kCodebookBytes = 0;

// Offsets from the start of shared memory. A stage has weights and then inputs; its scales are
// apart, as they would break the stages' alignment.
struct Layout {
  int stages, inputs, slab_bytes, stage_bytes;
  int results, result_bytes, second_half, scales, scale_bytes, few_pairs, queue, barriers, total;

  // Of the scales of whole rows, or of a codebook. A field would shift the kernel's arguments, at
  // which ptxas serializes the FP8 products.
  EP_ANYWHERE int table() const { return barriers + stages * 16; }

  template <class Format, class Shape>
  static Layout of(int tile_rows, int stages, bool sorts) {
    const int groups = Shape::kGroups, rows = kHalves * Shape::kHalfRows;
    Layout at{stages, rows * Format::kRowBytes, tile_rows * kLine};
    at.stage_bytes = at.inputs + Format::kSlabs * at.slab_bytes;
    at.results = stages * at.stage_bytes;
    at.result_bytes = std::min(tile_rows, kTurnPairs) * kLine;
    at.second_half = at.results + groups * at.result_bytes;
    at.scales = at.second_half + (Shape::kSplit ? 4 * kGroupRows * tile_rows : 0);
    at.scale_bytes = Format::scale_bytes(rows, tile_rows);
    at.few_pairs = at.scales + stages * at.scale_bytes;
    at.queue = at.few_pairs + (sorts ? sizeof(FewPairs) : 0);
    at.barriers = at.queue + kJobSlots * sizeof(JobSlot);
    at.total = at.table() + (kHasRowScales<Format> ? 4 * rows : kCodebookBytes<Format>);
    return at;
  }
};

EP_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

template <class T>
EP_DEVICE const T* from_shared(Shared address) {
  return static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Each thread has its own, and all go round in the same order.
class StageRing {
 public:
  // For a whole warp. Without the shuffle, every step would ask the hardware for the address anew.
  EP_DEVICE explicit StageRing(const Layout& at)
      : at_(at), start_(team_uniform(shared_address(shared_memory()))) {}

  EP_DEVICE Shared weights() const { return start_ + stage_ * at_.stage_bytes; }
  EP_DEVICE Shared inputs(int slab) const { return weights() + at_.inputs + slab * at_.slab_bytes; }
  EP_DEVICE Shared scales() const { return start_ + at_.scales + stage_ * at_.scale_bytes; }
  EP_DEVICE Shared codebook() const { return start_ + at_.table(); }
  EP_DEVICE Shared filled() const { return start_ + at_.barriers + stage_ * 16; }
  EP_DEVICE Shared emptied() const { return filled() + 8; }

  EP_DEVICE void wait_until_empty() const { wait_for_phase(emptied(), lap_ ^ 1); }
  EP_DEVICE void wait_until_full() const {
    wait_for_phase(filled(), lap_);
    fence_for_async_units();
  }

  EP_DEVICE void advance() {
    if (++stage_ < at_.stages) return;
    stage_ = 0;
    lap_ ^= 1;
  }

 private:
  const Layout& at_;
  const Shared start_;
  int stage_ = 0, lap_ = 0;
};

// Each multiplying warp calls this with StageRing::emptied(), once it has read all of that stage.
EP_DEVICE void release(Shared emptied) {
  __syncwarp();
  if (threadIdx.x % kWave == 0) arrive(emptied);
}

}  // namespace ep
