// A job is one tile of pairs times some rows of its expert. The jobs of a band of tiles that
// read the same weights are numbered together, so that they start together and share them in L2.
#pragma once

#include "hopper/wgmma_pipeline.h"
#include "metrics/token_counts.h"

namespace ep {

// Divides numbers below 2^31 with one product.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while (1u << shift < value) ++shift;
    return {value, static_cast<uint32_t>((uint64_t{1} << (31 + shift)) / value + 1), shift};
  }
  EP_DEVICE int divide(int number) const { return __umulhi(2u * number, multiplier) >> shift; }
};

struct Part : WgmmaPart {
  CUtensorMap maps[kHalves];
  int steps;     // of a job
  int handover;  // the step at which a block finds its next job
  Divisor jobs_per_tile;
};

struct Matmul {
  Part parts[2];  // routed and shared
  WgmmaArgs args;
  Layout layout;
  Divisor topk;
  int tokens, shared_tile_rows, shared_tiles, shared_jobs;
  Divisor home_pairs;

  EP_DEVICE int record_bytes() const { return args.routed.matrices[0].scales_row_stride; }
};

// Gate and up give a job's halves the same rows, and down consecutive ones.
template <class Format, int Groups, bool Gated>
struct Shape {
  static constexpr int kGroups = Groups, kHalfRows = Groups * kGroupRows;
  static constexpr bool kGated = Gated, kWide = Groups > 1;
  static constexpr int kJobRows = Gated ? kHalfRows : kHalves * kHalfRows;
  static constexpr int kPairs = kWide ? kMaxPairs : kWgmmaNarrowPairs;
  // A tile that was just too small would be followed by one that reads all weights for a few pairs.
  // So the widest has a tail, of as many more as there are registers for.
  static constexpr int kTail = !kWide || Format::kExpands ? 0 : Format::kConverts ? 16 : 32;
  static constexpr int kTilePairs = kPairs + kTail;
  // Where expanding weights is most of the work, a narrow block has a multiplier for each half.
  static constexpr bool kSplit = !kWide && Format::kExpands;
  static constexpr int kMultipliers = kSplit ? kHalves : Groups;
  static constexpr int kThreads = (kMultipliers + 1) * kGroup;
};

constexpr int kSharedExpert = -1;

struct Job {
  Tile tile;  // has no rows once the jobs have run out
  int row;

  EP_DEVICE bool is_shared() const { return tile.expert == kSharedExpert; }
  EP_DEVICE int expert() const { return max_of(tile.expert, 0); }  // in its part's matrices
  EP_DEVICE const Part& part(const Matmul& matmul) const { return matmul.parts[is_shared()]; }

  template <class S>
  EP_DEVICE int row_of(int half) const {
    return S::kGated ? row : row + half * S::kHalfRows;
  }
};

// One thread of a block finds its jobs, and posts them for the others. It is never more than a
// ring of stages ahead of them, so a slot has been read before its turn comes again.
class JobQueue {
 public:
  EP_DEVICE explicit JobQueue(const Layout& at)
      : slots_(reinterpret_cast<JobSlot*>(shared_memory() + at.queue)) {}

  EP_DEVICE void init(int slot) const { init_barrier(shared_address(&slots_[slot].posted), 1); }

  EP_DEVICE void post(const Job& job) {
    JobSlot& slot = slots_[count_++ % kJobSlots];
    slot.job = {job.tile.expert, job.tile.first_row, job.tile.num_rows, job.row};
    arrive(shared_address(&slot.posted));
  }

  // For a whole warp. The shuffles tell the compiler that it branches as one.
  EP_DEVICE Job next() {
    const JobSlot& slot = slots_[count_ % kJobSlots];
    wait_for_phase(shared_address(&slot.posted), count_++ / kJobSlots % 2);
    const int4 job = slot.job;
    return {{team_uniform(job.x), team_uniform(job.y), team_uniform(job.z)}, team_uniform(job.w)};
  }

 private:
  JobSlot* const slots_;
  unsigned count_ = 0;
};

template <class S>
class TileScheduler {
 public:
  EP_DEVICE explicit TileScheduler(const Matmul& matmul) : matmul_(matmul) {}

  // The shared expert's jobs come first, as they may be the longest.
  EP_DEVICE Job operator[](int index) const {
    const bool shared = index < matmul_.shared_jobs;
    const Part& part = matmul_.parts[shared];
    if (!shared) index -= matmul_.shared_jobs;
    const int near = part.jobs_per_tile.divide(index);
    if (!shared && near >= matmul_.args.grouping.max_tiles) return {};
    const Tile tile = shared ? shared_tile(near) : sorts() ? few().tiles[near] : tile_at(near);
    const int first = near - tile.place, within = index - first * part.jobs_per_tile.value;
    if (tile.band < 2) return {tile, within * S::kJobRows};
    const int own = first + within % tile.band;
    return {shared ? shared_tile(own) : tile_at(own), within / tile.band * S::kJobRows};
  }

  EP_DEVICE int32_t* progress_of(const Job& job) const {
    const WgmmaArgs& args = matmul_.args;
    return args.progress + (job.is_shared() ? args.grouping.num_pairs : 0) + job.tile.first_row;
  }

  EP_DEVICE int token_at(int position) const { return matmul_.topk.divide(pair_at(position)); }

  EP_DEVICE int pair_at(int position) const {
    return (sorts() ? few().grouped_pairs : matmul_.args.grouping.grouped_pairs)[position];
  }

  EP_DEVICE bool sorts() const { return !S::kWide && !matmul_.args.grouping.tiles; }

  // For one warp. Every block of both matmuls finds the same order.
  EP_DEVICE void sort() const {
    const GroupArgs& grouping = matmul_.args.grouping;
    const int lane = lane_index();
    static_assert(kFewPairs == 2 * kWave);
    const int experts[] = {expert_of(lane), expert_of(kWave + lane)};

    // An expert's pairs follow those of all lower experts. A masked pair counts as the highest.
    int lower[2] = {}, equal[2] = {}, earlier[2] = {};
#pragma unroll 8
    for (int pair = 0; pair < ceil_div(grouping.num_pairs, 8) * 8; ++pair) {
      const unsigned other = team_read(pair < kWave ? experts[0] : experts[1], pair % kWave);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        lower[i] += other < static_cast<unsigned>(experts[i]);
        equal[i] += other == static_cast<unsigned>(experts[i]);
        earlier[i] += other == static_cast<unsigned>(experts[i]) && pair < i * kWave + lane;
      }
    }
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = lower[i] + earlier[i];
      const bool opens = experts[i] >= 0 && earlier[i] % S::kPairs == 0;
      const uint64_t openers = wave_ballot(opens);
      if (experts[i] >= 0) few().grouped_pairs[position] = i * kWave + lane;
      if (opens) {
        few().tiles[tiles + count_bits(openers & ((1u << lane) - 1))] = {
            experts[i], position, min_of(equal[i] - earlier[i], S::kPairs)};
      }
      tiles += count_bits(openers);
    }
    for (int tile = tiles + lane; tile < kFewPairs; tile += kWave) few().tiles[tile] = {};
  }

 private:
  EP_DEVICE Tile shared_tile(int index) const {
    const int rows = matmul_.shared_tile_rows, place = index % kBand;
    return {kSharedExpert, index * rows, min_of(matmul_.tokens - index * rows, rows),
            static_cast<int16_t>(place),
            static_cast<int16_t>(min_of(matmul_.shared_tiles - index + place, kBand))};
  }

  // These two may run before wait_for_last_kernel(). What they read is complete by then, but only
  // that call would promise that L1 holds nothing older, so they go past it.
  EP_DEVICE Tile tile_at(int index) const {
    const int4 words = __ldcg(reinterpret_cast<const int4*>(matmul_.args.grouping.tiles + index));
    Tile tile;
    __builtin_memcpy(&tile, &words, sizeof tile);
    return tile;
  }

  EP_DEVICE int expert_of(int pair) const {
    const GroupArgs& grouping = matmul_.args.grouping;
    int expert = pair < grouping.num_pairs ? __ldcg(grouping.ids + pair) : -1;
    if (expert < 0 || expert >= grouping.num_global) return -1;
    if (grouping.expert_map) expert = __ldcg(grouping.expert_map + expert);
    return expert >= 0 && expert < grouping.num_local ? expert : -1;
  }

  EP_DEVICE FewPairs& few() const {
    return *reinterpret_cast<FewPairs*>(shared_memory() + matmul_.layout.few_pairs);
  }

  const Matmul& matmul_;
};

}  // namespace ep
