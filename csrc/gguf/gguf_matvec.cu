// Integer mat-vecs of GGUF weights and Q8_1 activations: the `grouped` and `per_pair` routes.
//
// A block takes one tile of pairs and two panels: the gate's and the up's, or two neighbours. A
// team has a thread for each row of a panel and takes every kSlices-th step. It unpacks a step
// once, and then multiplies it by the input of each of the tile's pairs. So the order of a pair's
// additions depends on nothing but the matrix's shape.
#include "gguf/q8_activations.h"

namespace ep {
namespace {

constexpr int kSlices = 4, kTeams = 2 * kSlices, kThreads = kTeams * kTeam;
[[maybe_unused]] constexpr int kResidentBlocks = 4;
static_assert(kTeam == kPanelRows && kMatvecTileRows <= kTeam);

// `total` plus a step's dot product. Every rounding is spelled out, so that the bits do not depend
// on what a compiler fuses.
template <class F>
EP_DEVICE float add_dot(float total, const UnpackedStep& weights, const Q8Step& x) {
  constexpr int kPiecesPerScale = kStepCols / 16 / F::kScales;
#pragma unroll
  for (int i = 0; i < F::kScales; ++i) {
    int dot = 0;
#pragma unroll
    for (int piece = i * kPiecesPerScale; piece < (i + 1) * kPiecesPerScale; ++piece) {
      const Bytes16 inputs = reinterpret_cast<const Bytes16*>(x.codes)[piece];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        dot = dot4(word_of(weights.pieces[piece], j), word_of(inputs, j), dot);
    }
    const int group = i * kGroups / F::kScales;
    total = fmaf(static_cast<float>(dot) * weights.factors[i], x.scales[group], total);
    if constexpr (F::kBiases > 0)
      total = fmaf(weights.factors[kGroups + group], x.sums[group], total);
    if constexpr (F::kBiases > kGroups)
      total = fmaf(weights.factors[2 * kGroups + group], x.half_sums[group], total);
  }
  return total;
}

// What a team works on. Its lane i knows the tile's i-th pair.
struct Job {
  int team, expert, num_pairs, pair;
};

EP_DEVICE Job find_job(const Q8Work& work, int index) {
  Tile tile;
  int pair = index;
  if (work.tiles) {
    tile = work.tiles[index];
    if (team_lane() < tile.num_rows) pair = work.grouped_pairs[tile.first_row + team_lane()];
  } else {
    tile.expert = work.pair_expert[index];
    tile.num_rows = tile.expert >= 0;
  }
  return {team_index(), team_uniform(tile.expert), team_uniform(tile.num_rows), pair};
}

// Sums of each team, for each pair and row.
using Partials = float[kMatvecTileRows][kPanelRows];

template <class F>
EP_DEVICE void multiply_slice(const Q8Work& work, const Job& job, const Panel<F>& panel,
                              const Codebook& codebook, Bytes16* staged, Partials& partials) {
  constexpr int kPieces = kStepPieces - (F::kBiases <= kGroups);  // few formats need the last
  constexpr int kStaged = kTeam / kPieces;  // inputs that a team fetches with one load
  const int lane = team_lane(), slice = job.team % kSlices;
#pragma unroll 1
  for (int i = 0; i < job.num_pairs; ++i) partials[i][lane] = 0;

  // The lanes share out the pieces of kStaged inputs. This is a lane's, from pair `first` on.
  const auto* inputs = reinterpret_cast<const Bytes16*>(work.inputs);
  const unsigned own_row = first_piece_of(work, job.pair);
  const auto piece_index = [&](int first) -> unsigned {
    const int pair = min_of(first + lane / kPieces, job.num_pairs - 1);
    return team_read(own_row, pair) + lane % kPieces;
  };
  const unsigned first_piece = piece_index(0);
  wait_for_last_kernel();

#pragma unroll 1
  for (int step = slice; step < work.steps; step += kSlices) {
    const PackedStep<F> packed = panel.load(step, lane);
    Bytes16 piece = inputs[first_piece + step * kStepPieces];
    const UnpackedStep weights = unpack(packed, step, codebook);
    int pair = 0;
#pragma unroll 1
    do {
      team_barrier();
      staged[lane] = piece;
      team_barrier();
      const int end = min_of(pair + kStaged, job.num_pairs);
      if (end < job.num_pairs) piece = inputs[piece_index(end) + step * kStepPieces];
      const Bytes16* input = staged;
#pragma unroll 1
      do {
        partials[pair][lane] =
            add_dot<F>(partials[pair][lane], weights, *reinterpret_cast<const Q8Step*>(input));
        input += kPieces;
      } while (++pair < end);
    } while (pair < job.num_pairs);
  }
}

// In the block's memory, the second matrix's codebook follows the first's unless it is the same.
EP_ANYWHERE inline int place_of_second(const PackedMatrix& first, const PackedMatrix& second) {
  return first.codebook == second.codebook ? 0 : first.codebook_pieces;
}

// Lookups are scattered, which shared memory serves faster than a cache.
EP_DEVICE void stage_codebooks(const PackedMatrix& first, const PackedMatrix& second) {
  const int place = place_of_second(first, second), pieces = place + second.codebook_pieces;
  if (pieces == 0) return;
  for (int i = threadIdx.x; i < pieces; i += kThreads) {
    const char* source = i < place ? first.codebook : second.codebook;
    reinterpret_cast<Bytes16*>(block_memory())[i] =
        reinterpret_cast<const Bytes16*>(source)[i < place ? i : i - place];
  }
  block_barrier();
}

// The first kSlices teams multiply a panel of `first`, and the others one of `second`; each passes
// its own. A panel past the matrix's end is left out. Returns all teams' sums.
EP_DEVICE const Partials* multiply(const Q8Work& work, const Job& job, const PackedMatrix& first,
                                   const PackedMatrix& second, int panel) {
  EP_SHARED(Partials, partials, kTeams);
  EP_SHARED(Bytes16, staged, kThreads);
  const int team = job.team, panels = ceil_div(work.rows, kPanelRows);
  stage_codebooks(first, second);
  if (panel < panels) {
    const bool is_first = team < kSlices;
    const int place = is_first ? 0 : place_of_second(first, second);
    with_format(is_first ? first.format : second.format, [&](auto format) {
      using F = decltype(format);
      const Panel<F> weights(is_first ? first.data : second.data,
                             int64_t{job.expert} * panels + panel, work.steps);
      const Codebook codebook{F::kHasCodebook ? block_memory() : nullptr, place * 16u};
      multiply_slice(work, job, weights, codebook, staged + team * kTeam, partials[team]);
    });
  }
  block_barrier();
  return partials;
}

EP_DEVICE float sum_slices(const Partials* partials, int side, int pair) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kSlices; ++i) sum += partials[side * kSlices + i][pair][team_lane()];
  return sum;
}

EP_BOUNDED_KERNEL(kThreads, kResidentBlocks) void matvec_swiglu_kernel(SwigluArgs args) {
  wait_for_tiles(args);
  const int panels = ceil_div(args.work.rows, kPanelRows), panel = blockIdx.x % panels;
  const Job job = find_job(args.work, blockIdx.x / panels);
  if (job.num_pairs == 0) return;
  const Partials* partials = multiply(args.work, job, args.gate, args.up, panel);
  for (int i = job.team; i < job.num_pairs; i += kTeams) {
    store_swiglu(args, team_read(job.pair, i), panel, sum_slices(partials, 0, i),
                 sum_slices(partials, 1, i));
  }
}

EP_BOUNDED_KERNEL(kThreads, kResidentBlocks) void matvec_product_kernel(ProductArgs args) {
  wait_for_tiles(args);
  const int blocks_per_tile = ceil_div(args.work.rows, 2 * kPanelRows);
  const Job job = find_job(args.work, blockIdx.x / blocks_per_tile);
  if (job.num_pairs == 0) return wait_for_last_kernel();
  const int side = job.team / kSlices, panel = blockIdx.x % blocks_per_tile * 2 + side;
  const Partials* partials = multiply(args.work, job, args.matrix, args.matrix, panel);
  for (int i = job.team % kSlices; i < job.num_pairs; i += kSlices) {
    store_product(args, team_read(job.pair, i), panel, sum_slices(partials, side, i));
  }
}

}  // namespace

void matvec_swiglu(SwigluArgs args, uintptr_t stream) {
  const int pieces = place_of_second(args.gate, args.up) + args.up.codebook_pieces;
  launch_early(matvec_swiglu_kernel, num_blocks(args.work, 1), kThreads, stream, args,
               pieces * sizeof(Bytes16));
}

void matvec_product(ProductArgs args, uintptr_t stream) {
  launch_early(matvec_product_kernel, num_blocks(args.work, 2), kThreads, stream, args,
               args.matrix.codebook_pieces * sizeof(Bytes16));
}

}  // namespace ep
