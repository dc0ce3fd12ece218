// For each weight format: what a step along the depth holds, how its inputs are converted, and how
// a group multiplies all steps into the sums of its 64 rows of each half.
#pragma once

#include <type_traits>

#include "common/fp8_quantize.h"
#include "common/nibble_formats.h"
#include "hopper/wgmma_mxfp4_fp8.h"
#include "hopper/wgmma_pipeline.h"

namespace ep {

using InputUnit = Unit<BFloat16>;

// Where a group's rows of one half start, among those of a stage.
EP_DEVICE int stage_row(int group, int half) { return (group * kHalves + half) * kGroupRows; }

struct Dense {
  static constexpr int kDepth = 64, kRowBytes = kLine, kSlabs = 1;
  static constexpr bool kConverts = false, kExpands = false;
  static int scale_bytes(int, int) { return 0; }

  // With a `Tail` of so many more pairs, their sums follow those of the halves.
  template <int N, int Tail = 0>
  static EP_DEVICE void multiply(Sums* sums, StageRing& ring, int group, int steps) {
    // Short products are over before the next stage lands, so their stage is freed at once.
    constexpr bool kOverlap = N > 64;
    Shared held = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      const uint64_t inputs = describe_lines(ring.inputs(0));
      begin_products();
#pragma unroll
      for (int k = 0; k < 8; k += 2) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const Shared weights = ring.weights() + stage_row(group, half) * kLine;
          add_bf16_product<N>(sums[half], describe_lines(weights) + k, inputs + k);
          if constexpr (Tail > 0) {
            add_bf16_product<Tail>(sums[kHalves + half], describe_lines(weights) + k,
                                   inputs + N * kLine / 16 + k);
          }
        }
      }
      commit_products();
      wait_for_products<kOverlap>();
      if (!kOverlap || step > 0) release(kOverlap ? held : ring.emptied());
      held = ring.emptied();
    }
    wait_for_products<0>();
    if (kOverlap) release(held);
  }
};

// A stage's scales are those of the two halves, and from byte 16 those of the pairs. Weights with a
// scale for each row have none there, as the multiplier applies those to the finished sums.
template <bool ByRow>
struct Fp8 {
  static constexpr int kDepth = kFp8Block, kRowBytes = kLine, kSlabs = 1, kPairScales = 16;
  static constexpr bool kConverts = true, kExpands = false;
  static int scale_bytes(int, int pairs) { return kPairScales + 4 * pairs; }

  // `piece(i)` points at the i-th 16 bytes of 128 values, of which this is the `index`-th unit.
  template <class Piece>
  static EP_DEVICE InputUnit gather(Piece piece, int index) {
    return {{*static_cast<const Pack<BFloat16>*>(piece(2 * index)),
             *static_cast<const Pack<BFloat16>*>(piece(2 * index + 1))}};
  }

  // All lanes call this. `index` is the unit's place in a row of `width` units.
  static EP_DEVICE void store(InputUnit unit, bool live, void* out, float* scales, int64_t row,
                              int width, int index) {
    const Quantized quantized = quantize_unit(unit, Encoding::float8_e4m3fn);
    if (live) store_unit(quantized, out, scales, row, width, index);
  }

  // Each step's products are scaled and added in FP32, as wgmma's own sums have fewer bits.
  template <int N>
  static EP_DEVICE void multiply(Sums (&sums)[kHalves], StageRing& ring, int group, int steps) {
    Sums parts[kHalves] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      const float2 of_halves = scales_of_halves(ring);
      float2 of_pairs[N / 8];
#pragma unroll
      for (int i = 0; i < N / 8; ++i) {
        of_pairs[i] = from_shared<float2>(ring.scales() + kPairScales)[4 * i + threadIdx.x % 4];
      }
      begin_products();
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        start<N>(parts[half], ring.weights() + stage_row(group, half) * kLine, ring.inputs(0),
                 never(steps));
      }
      commit_products();
      wait_for_products<0>();
      release(ring.emptied());
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        pin<N>(parts[half]);
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
          const float of_pair = i % 2 ? of_pairs[i / 4].y : of_pairs[i / 4].x;
          sums[half][i] += parts[half][i] * (of_pair * (half ? of_halves.y : of_halves.x));
        }
      }
    }
  }

  // With runs of 64 pairs on wgmma's fixed side, and both halves on its free one. A lane then
  // needs two pairs' scales, and not a quarter of all.
  // The sums of a `Tail` of so many more pairs follow the runs', with the sides as in multiply().
  template <int Runs, int Tail = 0>
  static EP_DEVICE void multiply_runs(Sums* sums, StageRing& ring, int group, int steps) {
    constexpr int kRows = kHalves * kGroupRows;
    const int own = kPairScales + 4 * own_row();
    // The tail's halves borrow the registers of a run's part.
    float parts[kRows / 2 + Tail / 2] = {};
    const auto part_from = [&](int i) -> Sums& { return reinterpret_cast<Sums&>(parts[i]); };
    Sums& part = part_from(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      const float2 of_halves = scales_of_halves(ring);
      float of_pairs[Runs][2];
#pragma unroll
      for (int i = 0; i < 2 * Runs; ++i) {
        of_pairs[i / 2][i % 2] = from_shared<float>(ring.scales() + own)[i / 2 * 64 + i % 2 * 8];
      }
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        begin_products();
        start<kRows>(part, ring.inputs(0) + run * kGroupRows * kLine,
                     ring.weights() + stage_row(group, 0) * kLine, never(steps));
        commit_products();
        wait_for_products<0>();
        pin<kRows>(part);
        if (run == Runs - 1 && !Tail) release(ring.emptied());
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) {
          const float of_half = i < kRows / 4 ? of_halves.x : of_halves.y;
          sums[run][i] += part[i] * (of_pairs[run][i / 2 % 2] * of_half);
        }
        pin<kRows>(sums[run]);
      }
      if constexpr (Tail > 0) {
        begin_products();
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          start<Tail>(part_from(half * Tail / 2), ring.weights() + stage_row(group, half) * kLine,
                      ring.inputs(0) + kMaxPairs * kLine, never(steps));
        }
        commit_products();
        float2 of_tail[Tail / 8];
#pragma unroll
        for (int i = 0; i < Tail / 8; ++i) {
          const Shared first = ring.scales() + kPairScales + 4 * kMaxPairs;
          of_tail[i] = from_shared<float2>(first)[4 * i + threadIdx.x % 4];
        }
        wait_for_products<0>();
        pin<kHalves * Tail>(part);
        release(ring.emptied());
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
#pragma unroll
          for (int i = 0; i < Tail / 2; ++i) {
            const float of_pair = i % 2 ? of_tail[i / 4].y : of_tail[i / 4].x;
            sums[Runs + half][i] +=
                part[half * Tail / 2 + i] * (of_pair * (half ? of_halves.y : of_halves.x));
          }
          pin<Tail>(sums[Runs + half]);
        }
      }
    }
  }

 private:
  static EP_DEVICE float2 scales_of_halves(const StageRing& ring) {
    return ByRow ? float2{1, 1} : *from_shared<float2>(ring.scales());
  }

  // False. If ptxas knew that, it would give each part new registers, and spill.
  static EP_DEVICE bool never(int steps) { return steps >> 30; }

  template <int N>
  static EP_DEVICE void start(Sums& part, Shared fixed_side, Shared free_side, bool adds) {
    const uint64_t a = describe_lines(fixed_side), b = describe_lines(free_side);
#pragma unroll
    for (int k = 0; k < 8; k += 2) fp8_product<N>(part, a + k, b + k, k > 0 || adds);
  }
};

using Fp8Block = Fp8<false>;
using Fp8Channel = Fp8<true>;

template <>
inline constexpr bool kHasRowScales<Fp8Channel> = true;
template <class Format>
constexpr bool kIsFp8 = std::is_same_v<Format, Fp8<kHasRowScales<Format>>>;

// For any traits type of nibble_formats.h.
// A lane expands one block of 32 weights, in the order that is cheapest. The
// inputs are shuffled to match: of 128, place 32 * word + 8 * p + 2 * block + e gets the value at
// 32 * block + 8 * word + p + 4 * e. A stage's scales are the panels of each 64 rows, in
// room for the largest records.
template <class Codes>
struct Nibbles {
  static constexpr int kDepth = 128, kRowBytes = 64, kSlabs = 2;
  static constexpr bool kConverts = true, kExpands = true;
  static constexpr int kBoxScales = kGroupRows * Codes::kRecordBytes;
  static int scale_bytes(int rows, int) { return Codes::kRecordBytes * rows; }
  static_assert(kDepth == 4 * kMxfp4Block);

  template <class Piece>
  static EP_DEVICE InputUnit gather(Piece piece, int index) {
    uint32_t words[2][4];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const auto* values = static_cast<const uint32_t*>(piece(4 * block + index / 2)) + index % 2;
      words[0][block] = __byte_perm(values[0], values[2], 0x5410);
      words[1][block] = __byte_perm(values[0], values[2], 0x7632);
    }
    InputUnit unit;
    __builtin_memcpy(&unit, words, sizeof unit);
    return unit;
  }

  static EP_DEVICE void store(InputUnit unit, bool live, void* out, float*, int64_t row, int width,
                              int index) {
    if (live) static_cast<InputUnit*>(out)[row * width + index] = unit;
  }

  // One run of instructions has its weights expanded while the last is multiplied.
  template <int N, int Halves>
  static EP_DEVICE void multiply(Sums (&sums)[Halves], StageRing& ring, int group, int steps,
                                 int record_bytes = 0) {
    constexpr int kRun = N > 96 || Halves == 1 ? 4 : 8;  // there are registers for two runs
    const int block = opaque(4 * (group * Halves * kGroupRows + own_row()) + threadIdx.x % 4);
    const Codes codes(record_bytes);
    const int panel = opaque(group * Halves * kBoxScales +
                             threadIdx.x % kGroup / kWave * 2 * codes.panel_bytes());
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      typename Codes::Scale scales[2];
#pragma unroll
      for (int first = 0; first < Halves * 8; first += kRun) {
        if (first % 8 == 0) {
          const char* own = from_shared<char>(ring.scales() + panel + first / 8 * kBoxScales);
          scales[0] = codes.read(own), scales[1] = codes.read(own + codes.panel_bytes());
        }
        uint32_t fragments[kRun][4];
        expand(fragments, scales, ring, block + first / 8 * 4 * kGroupRows, first % 8);
        for (auto& fragment : fragments) pin(fragment);
        if (first > 0 && Halves * 8 > 2 * kRun) wait_for_products<0>();
        begin_products();
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const int k = first % 8 + i;
          const uint64_t inputs = describe_lines(ring.inputs(k / 4)) + k % 4 * 2;
          if constexpr (kIsHalf<typename Codes::Input>) {
            add_f16_product<N>(sums[first / 8], fragments[i], inputs);
          } else {
            add_bf16_product<N>(sums[first / 8], fragments[i], inputs);
          }
        }
        commit_products();
      }
      // With products running into the next step, ptxas runs out of registers and serializes all.
      wait_for_products<0>();
      release(ring.emptied());
    }
    if constexpr (Codes::kUnit != 1) {
#pragma unroll
      for (Sums& half : sums) {
        pin<N>(half);
#pragma unroll
        for (int i = 0; i < N / 2; ++i) half[i] *= Codes::kUnit;
      }
    }
  }

 private:
  template <int Run>
  static EP_DEVICE void expand(uint32_t (&fragments)[Run][4],
                               const typename Codes::Scale (&scales)[2], const StageRing& ring,
                               int own, int first) {
    struct alignas(2 * Run) Words {
      uint32_t words[Run / 2];
    };
    Words rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = *from_shared<Words>(ring.weights() + 16 * (own + 4 * 8 * i) + 2 * first);
    }
    Codes::expand(fragments, scales, first / 2, [&](int row, int i) { return rows[row].words[i]; });
  }
};

using Mxfp4 = Nibbles<Mxfp4Codes>;

template <class Codes>
inline constexpr bool kHasRowScales<Nibbles<Codes>> = Codes::kHasFactors;
template <class Format>
constexpr bool kHasRecords = false;
template <class Codes>
inline constexpr bool kHasRecords<Nibbles<Codes>> = Codes::kHasRecords;
template <class Codes>
inline constexpr bool kIsHalf<Nibbles<Codes>> = kIsHalf<typename Codes::Input>;

// Formats that have records get Mxfp4, whose inputs they share.
template <class Body>
void with_format(WgmmaFormat format, Body body) {
  if (format == WgmmaFormat::dense) return body(Dense{});
  if (format == WgmmaFormat::fp8_block) return body(Fp8Block{});
  if (format == WgmmaFormat::fp8_channel) return body(Fp8Channel{});
  if (format == WgmmaFormat::mxfp4_fp8) return body(Mxfp4Fp8{});
  body(Mxfp4{});
}

}  // namespace ep
