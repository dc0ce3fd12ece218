// The `tiled` route on NVIDIA's integer matrix cores, from sm_80 on. Other GPUs use Triton's.
//
// A block takes one tile of pairs and four panels: two of the gate and two of the up, or four
// neighbours. The block copies the tile's inputs to shared memory a step ahead. Each team unpacks
// its panel's step there, and multiplies it by the inputs 8 pairs at a time.
#include "common/mma_instructions.h"
#include "gguf/q8_activations.h"

namespace ep {
namespace {

constexpr int kTeams = 4, kThreads = kTeams * kTeam;
[[maybe_unused]] constexpr int kResidentBlocks = 3;

#ifdef EP_HAS_MMA

constexpr int kOctets = kMmaTileRows / 8;

// An odd number of pieces, so that eight rows lie in different banks.
static_assert(sizeof(UnpackedStep) % 32 == 16 && sizeof(Q8Step) % 32 == 16);

union Shared {
  struct {
    UnpackedStep weights[kTeams][kPanelRows];
    Q8Step inputs[2][kMmaTileRows];
  } operands;
  float results[kTeams][kMmaTileRows][kPanelRows + 4];
};

// Of a thread: for each 8 pairs and each half of the panel, what mma_instructions.h calls c.
using Sums = float[kOctets][2][4];

// An integer sum that starts at these bits is, read as a float, this much too large.
constexpr int kOffsetBits = 0x4B400000;
constexpr float kOffset = 12582912.0f;

// Adds two groups, the first or the second half of a step.
template <int Scales, int Biases>
EP_DEVICE void add_half_step(const UnpackedStep* weights, const Q8Step* inputs, int half,
                             int num_pairs, Sums& sums) {
  constexpr int kParts = Scales / 2;  // with a scale each
  const int lane = team_lane(), quad = lane / 4, place = lane % 4;
  const bool has_bias = half * kGroups < Biases;  // the whole step's, in one or two parts
  uint32_t a[2][2][4];
  float scales[4][kParts], offsets[4][kParts], biases[4];  // of rows quad, quad + 8, ...
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    load_fragments(a[i / 2][i % 2],
                   weights[i / 2 * 16 + lane % 16].pieces + half * 4 + i % 2 * 2 + lane / 16);
    const UnpackedStep& row = weights[i * 8 + quad];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      scales[i][part] = row.factors[half * kParts + part];
      offsets[i][part] = -kOffset * scales[i][part];  // exact: a scale has at most 19 bits
    }
    if (has_bias) biases[i] = row.factors[(1 + half) * kGroups + place];
  }

#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (octet * 8 >= num_pairs) break;
    const Q8Step* pairs = inputs + octet * 8;
    uint32_t b[4];
    load_fragments(b, pairs[lane % 8].codes + (half * 4 + lane / 8) * 16);
    float input_scales[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      input_scales[i / 2][i % 2] = pairs[place * 2 + i / 2].scales[half * 2 + i % 2];

#pragma unroll
    for (int rows = 0; rows < 2; ++rows) {
      float (&c)[4] = sums[octet][rows];
      if (has_bias) {
        mma_tf32(c, biases + rows * 2, (half ? pairs[quad].half_sums : pairs[quad].sums)[place]);
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int group = part * 2 / kParts;
        int dots[4];
        if constexpr (kParts == 2) {
          mma_int8<32>(dots, a[rows][group], b + group * 2, kOffsetBits);
        } else {
          mma_int8<16>(dots, a[rows][group] + part % 2 * 2, b + part, kOffsetBits);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = rows * 2 + i / 2;
          const float dot = fmaf(bits_to_float(dots[i]), scales[row][part], offsets[row][part]);
          c[i] = fmaf(dot, input_scales[i % 2][group], c[i]);
        }
      }
    }
  }
}

template <class F>
EP_DEVICE void multiply_panel(const Q8Work& work, int num_pairs, const unsigned* first_pieces,
                              const Panel<F>& panel, const Codebook& codebook, Shared& shared,
                              Sums& sums) {
  const auto copy_inputs = [&](int step) {
    const auto* source = reinterpret_cast<const Bytes16*>(work.inputs + step);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < unsigned(num_pairs) * kStepPieces; i += kThreads) {
      const unsigned pair = i / kStepPieces, piece = i % kStepPieces;
      auto* target = reinterpret_cast<Bytes16*>(&shared.operands.inputs[step % 2][pair]);
      start_copy(target + piece, source + (first_pieces[pair] + piece));
    }
  };
  UnpackedStep* weights = shared.operands.weights[team_index()];
  PackedStep<F> packed = panel.load(0, team_lane());
  wait_for_last_kernel();
  barrier_across_branches();
  copy_inputs(0);

#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    team_barrier();
    weights[team_lane()] = unpack(packed, step, codebook);
    if (step + 1 < work.steps) packed = panel.load(step + 1, team_lane());
    finish_copies();
    barrier_across_branches();
    if (step + 1 < work.steps) copy_inputs(step + 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      add_half_step<F::kScales, F::kBiases>(weights, shared.operands.inputs[step % 2], half,
                                            num_pairs, sums);
    }
  }
}

// Each team passes its own matrix and panel. Then `store(pair, results, place in the tile)` is
// called by every `sharers`-th team for each pair.
template <class Store>
EP_DEVICE void run_tile(const Q8Work& work, int tile_index, PackedMatrix matrix, int panel,
                        int sharers, Store store) {
  EP_SHARED(Shared, shared, 1);
  EP_SHARED(int, pairs, kMmaTileRows);
  EP_SHARED(unsigned, first_pieces, kMmaTileRows);
  const Tile tile = work.tiles[tile_index];
  const int num_pairs = team_uniform(tile.num_rows), team = team_index();
  if (num_pairs == 0) return wait_for_last_kernel();
  if (const int i = threadIdx.x; i < num_pairs) {
    pairs[i] = work.grouped_pairs[tile.first_row + i];
    first_pieces[i] = first_piece_of(work, pairs[i]);
  }

  // A team past the matrix's end repeats the last panel, and stores nothing.
  const int panels = ceil_div(work.rows, kPanelRows);
  const int64_t index = int64_t{team_uniform(tile.expert)} * panels + min_of(panel, panels - 1);
  Sums sums = {};
  with_format(matrix.format, [&](auto format) {
    const Panel<decltype(format)> weights(matrix.data, index, work.steps);
    multiply_panel(work, num_pairs, first_pieces, weights, {matrix.codebook, 0}, *shared, sums);
  });

  block_barrier();
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (octet * 8 >= num_pairs) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pair = octet * 8 + team_lane() % 4 * 2 + i % 2, row = team_lane() / 4 + i / 2 * 8;
      shared->results[team][pair][row] = sums[octet][i / 4][i % 4];
    }
  }
  block_barrier();
  if (panel >= panels) return;
#pragma unroll 2
  for (int i = team % sharers; i < num_pairs; i += sharers) store(pairs[i], shared->results, i);
}

#endif  // EP_HAS_MMA

EP_BOUNDED_KERNEL(kThreads, kResidentBlocks) void mma_swiglu_kernel(SwigluArgs args) {
#ifdef EP_HAS_MMA
  wait_for_tiles(args);
  const int team = team_index(),
            blocks_per_tile = ceil_div(args.work.rows, kTeams / 2 * kPanelRows);
  const int panel = blockIdx.x % blocks_per_tile * (kTeams / 2) + team / 2;
  run_tile(args.work, blockIdx.x / blocks_per_tile, team % 2 ? args.up : args.gate, panel, 2,
           [&](int pair, const auto* results, int i) {
             store_swiglu(args, pair, panel, results[team & ~1][i][team_lane()],
                          results[team | 1][i][team_lane()]);
           });
#endif
}

EP_BOUNDED_KERNEL(kThreads, kResidentBlocks) void mma_product_kernel(ProductArgs args) {
#ifdef EP_HAS_MMA
  wait_for_tiles(args);
  const int team = team_index(), blocks_per_tile = ceil_div(args.work.rows, kTeams * kPanelRows);
  const int panel = blockIdx.x % blocks_per_tile * kTeams + team;
  run_tile(args.work, blockIdx.x / blocks_per_tile, args.matrix, panel, 1,
           [&](int pair, const auto* results, int i) {
             store_product(args, pair, panel, results[team][i][team_lane()]);
           });
#endif
}

template <class Args>
void launch_mma(void (*kernel)(Args), int panels, Args args, uintptr_t stream) {
  require_mma(kernel);
  launch_early(kernel, num_blocks(args.work, panels), kThreads, stream, args);
}

}  // namespace

void mma_swiglu(SwigluArgs args, uintptr_t stream) {
  launch_mma(mma_swiglu_kernel, kTeams / 2, args, stream);
}
void mma_product(ProductArgs args, uintptr_t stream) {
  launch_mma(mma_product_kernel, kTeams, args, stream);
}

}  // namespace ep
