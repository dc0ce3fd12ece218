// A decode step's experts on any GPU, where few tokens share an expert. Each pair multiplies its
// expert's rows for itself, in FP32 and without matrix cores, so nothing is sorted or quantized.
//
// A block's job is kRows rows, whose pieces of 16 bytes its threads take in turn. The first kernel
// leaves SwiGLU times the router's weight. In the second, the pieces are those of all of a token's
// experts, so the product is the weighted sum. Jobs for the same rows run side by side, so that a
// second pair finds its expert in the cache. No block waits for another.
#include <algorithm>
#include <numeric>

#include "decode/decode_api.h"
#include "decode/matvec_formats.h"
#include "metrics/layer_timing.h"
#include "metrics/token_counts.h"

namespace ep {
namespace {

// Half as many rows, or twice the threads, were slower on an H200.
constexpr int kThreads = kMatvecPairs, kTeams = kThreads / kTeam, kRows = 8;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kResident = 5;  // MXFP4 would spill in the registers that six blocks leave
#else
[[maybe_unused]] constexpr int kResident = 6;
#endif
static_assert(kMatvecTokens < kTeam);

struct MatvecArgs : DecodeArgs {
  Encoding encoding;
};

struct Pair {
  int expert, token;
  float weight;
};

// The live pairs, in the tokens' order.
struct Work {
  Pair pairs[kMatvecPairs];
  int starts[kMatvecTokens + 1];  // of each token's, and then their number
  int busy_tokens[kMatvecTokens], num_busy;
  uint64_t live[kThreads / kWave];  // a bit for each pair

  EP_DEVICE int count_before(int pair) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kThreads / kWave; ++i) {
      const int bits = max_of(pair - i * kWave, 0);
      count += count_bits(bits < kWave ? live[i] & ((uint64_t{1} << bits) - 1) : live[i]);
    }
    return count;
  }

  // For a whole block. Every block of both kernels finds the same.
  EP_DEVICE void find(const MatvecArgs& args) {
    const int me = threadIdx.x, topk = args.routing.topk;
    const float weight = args.weights[min_of(me, args.routing.num_pairs - 1)];
    const int expert = local_expert(args.routing, me);
    const uint64_t votes = wave_ballot(expert >= 0);
    if (lane_index() == 0) live[me / kWave] = votes;
    block_barrier();
    if (expert >= 0) pairs[count_before(me)] = {expert, me / topk, weight};
    if (me < kWave) {
      const int start = count_before(me * topk);
      const bool is_busy = count_before(me * topk + topk) > start;
      const uint64_t busy = wave_ballot(is_busy);
      if (me <= args.tokens) starts[me] = start;
      if (is_busy) busy_tokens[count_bits(busy & ((uint64_t{1} << me) - 1))] = me;
      if (me == 0) num_busy = count_bits(busy);
    }
    block_barrier();
  }
};

// One piece of each of a job's rows.
template <class Format>
struct Pieces {
  static constexpr int kCols = 4 * Format::kPerWord;
  Bytes16 words[kRows];
  float scales[kRows];

  // Fills `count` of them from place `to`.
  EP_DEVICE void load(int to, int count, const Matrix& matrix, int expert, int row, int piece) {
    const char* rows = matrix.data + expert * matrix.expert_stride + row * matrix.row_stride;
    const char* own_scales = matrix.scales + expert * matrix.scales_expert_stride;
    const auto scales_stride = static_cast<int>(matrix.scales_row_stride);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      words[to + i] =
          load_once(reinterpret_cast<const Bytes16*>(rows + i * matrix.row_stride) + piece);
      scales[to + i] = Format::scale(own_scales, scales_stride, row, i, piece);
    }
  }

  // Adds their products with that piece of a row of inputs.
  EP_DEVICE void multiply(float (&sums)[kRows], const uint16_t* row, int piece, Encoding encoding) {
    constexpr int kPerWord = Format::kPerWord, kPacks = kPerWord / 2;
    Bytes16 packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      packs[i] = reinterpret_cast<const Bytes16*>(row)[piece * kPacks + i];
    float parts[kRows] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float inputs[kPerWord], weights[kPerWord];
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int place = word * kPacks + i;
        DenseWords::widen(inputs + 2 * i, word_of(packs[place / 4], place % 4), encoding);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Format::widen(weights, word_of(words[i], word), encoding);
#pragma unroll
        for (int j = 0; j < kPerWord; ++j) parts[i] = fmaf(weights[j], inputs[j], parts[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i] = fmaf(parts[i] * Format::kUnit, scales[i], sums[i]);
  }
};

// Adds up the rows' sums over a block, in one order. Two sets take turns, so a job needs one
// barrier.
struct Totals {
  float of_teams[2][kTeams][kRows];

  EP_DEVICE void post(int turn, float (&sums)[kRows]) {
    const int lane = team_lane();
    // Each exchange halves the sums that a lane still holds, until it has that of row lane % kRows.
#pragma unroll
    for (int mask = 1; mask < kTeam; mask *= 2) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2 * mask) {
        const float even = sums[i], odd = mask < kRows ? sums[(i + mask) % kRows] : even;
        const float given = lane & mask ? even : odd, kept = lane & mask ? odd : even;
        sums[i] = kept + bits_to_float(team_read(float_to_bits(given), lane ^ mask));
      }
    }
    if (lane < kRows) of_teams[turn % 2][threadIdx.x / kTeam][lane] = sums[0];
    block_barrier();
  }

  EP_DEVICE float read(int turn, int row) const {
    float sum = 0;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) sum += of_teams[turn % 2][team][row];
    return sum;
  }
};

template <class Format>
EP_BOUNDED_KERNEL(kThreads, kResident)
void swiglu_rows_kernel(MatvecArgs args) {
  constexpr int kHalf = kRows / 2;  // of gate, and of up
  EP_SHARED(Work, work, 1);
  EP_SHARED(Totals, totals, 1);
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(args.span);
  work->find(args);

  const DecodeExperts& experts = args.parts[1];
  const unsigned count = team_uniform(work->starts[args.tokens]);
  const int me = threadIdx.x, jobs = count * (experts.inner / kHalf);
#pragma unroll 1
  for (int job = blockIdx.x, turn = 0; job < jobs; job += gridDim.x, ++turn) {
    const int index = job % count, row = job / count * kHalf;
    const Pair pair = work->pairs[index];
    const int expert = team_uniform(pair.expert);
    float sums[kRows] = {};
#pragma unroll 1
    for (int piece = me; piece < args.hidden / Pieces<Format>::kCols; piece += kThreads) {
      Pieces<Format> pieces;
      pieces.load(0, kHalf, experts.gate, expert, row, piece);
      pieces.load(kHalf, kHalf, experts.up, expert, row, piece);
      pieces.multiply(sums, args.x + pair.token * args.hidden, piece, args.encoding);
    }
    totals->post(turn, sums);
    if (me >= kHalf) continue;
    const float value = swiglu(totals->read(turn, me), totals->read(turn, kHalf + me), args.limit);
    experts.middle[index * experts.inner + row + me] = BFloat16::narrow(value * pair.weight);
  }
}

template <class Format>
EP_BOUNDED_KERNEL(kThreads, kResident)
void down_rows_kernel(MatvecArgs args) {
  EP_SHARED(Work, work, 1);
  EP_SHARED(Totals, totals, 1);
  const Span& span = args.span;
  const int me = threadIdx.x;
  work->find(args);
  if (span.counters && blockIdx.x == gridDim.x - 1) {
    count_call(span, args.routing, args.route, {me, kThreads});
  }
  for (int token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    if (work->starts[token + 1] > work->starts[token]) continue;
    for (int col = me; col < args.hidden; col += kThreads) args.out[token * args.hidden + col] = 0;
  }

  const DecodeExperts& experts = args.parts[1];
  const unsigned count = team_uniform(work->num_busy),
                 width = experts.inner / Pieces<Format>::kCols;
  const int jobs = count * (args.hidden / kRows);
#pragma unroll 1
  for (int job = blockIdx.x, turn = 0; job < jobs; job += gridDim.x, ++turn) {
    const int token = work->busy_tokens[job % count], row = job / count * kRows;
    const int end = work->starts[token + 1] * width;
    float sums[kRows] = {};
#pragma unroll 1
    for (int piece = work->starts[token] * width + me; piece < end; piece += kThreads) {
      Pieces<Format> pieces;
      pieces.load(0, kRows, experts.down, work->pairs[piece / width].expert, row, piece % width);
      pieces.multiply(sums, experts.middle, piece, args.encoding);
    }
    totals->post(turn, sums);
    if (me >= kRows) continue;
    const Pack<BFloat16, 1> value{{BFloat16::narrow(totals->read(turn, me))}};
    args.out[token * args.hidden + row + me] = value.items[0];
    if (span.alone) add_if_any(&span.counters->nonfinite, count_nonfinite(value));
  }
  // All blocks run side by side, and none has more jobs than the first.
  if (span.alone && blockIdx.x == 0 && me < kTimed) {
    record_layer(span, time_layer(span, load_phase_starts(*span.counters)));
  }
}

// As many blocks as are resident, in a number that no count of tokens divides. Else a block would
// keep meeting the same token, and tokens differ in their number of experts.
void launch_resident(void (*kernel)(MatvecArgs), int most, const MatvecArgs& args,
                     uintptr_t stream) {
  constexpr int64_t kSmallPrimes = int64_t{2} * 3 * 5 * 7 * 11 * 13 * 17 * 19 * 23 * 29 * 31;
  int blocks = resident_blocks(kernel, kThreads);
  while (std::gcd<int64_t>(blocks, kSmallPrimes) > 1) --blocks;
  launch(kernel, std::min(blocks, most), kThreads, stream, args);
}

template <class Format>
void launch_both(const MatvecArgs& args, uintptr_t stream) {
  const int rows = 2 * args.routing.num_pairs * args.parts[1].inner;
  launch_resident(swiglu_rows_kernel<Format>, rows / kRows, args, stream);
  launch_resident(down_rows_kernel<Format>, args.tokens * args.hidden / kRows, args, stream);
}

}  // namespace

void matvec_experts(DecodeArgs decode, WgmmaFormat format, Encoding encoding, uintptr_t stream) {
  const MatvecArgs args{decode, encoding};
  if (args.tokens > kMatvecTokens || args.routing.num_pairs > kMatvecPairs || args.parts[0].inner ||
      (args.hidden | args.parts[1].inner) % kMxfp4Block) {
    throw std::invalid_argument("the mat-vec kernels cannot take this shape");
  }
  if (format == WgmmaFormat::dense) return launch_both<DenseWords>(args, stream);
  if (format == WgmmaFormat::fp8_block) return launch_both<Fp8Words<false>>(args, stream);
  if (format == WgmmaFormat::fp8_channel) return launch_both<Fp8Words<true>>(args, stream);
  if (format == WgmmaFormat::mxfp4) return launch_both<Mxfp4Words>(args, stream);
  throw std::invalid_argument("the mat-vec kernels cannot take this format");
}

}  // namespace ep
