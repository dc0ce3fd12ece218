// MXFP4 weights times FP8 activations. Codes are looked up as E4M3, relative to a reference that
// each row keeps above all of its scales so far. The sums are in units of that reference.
//
// A block up to 2^13 below its row's largest scale is exact. Smaller weights are rounded to 2^-14
// of that scale, and wgmma adds FP8 products in no more bits than that.
#pragma once

#include "common/fp8_quantize.h"
#include "hopper/wgmma_pipeline.h"

namespace ep {

// A lane expands one block of 32 weights, so the inputs are shuffled: of 128, place
// 16 * unit + 4 * block + e gets the value at 32 * block + 4 * unit + e. A stage's scales are eight
// bytes for each row. Those of the pairs follow, 32 of the first slab and 32 of the second in turn.
struct Mxfp4Fp8 {
  static constexpr int kSlabs = 2, kDepth = kSlabs * kFp8Block, kRowBytes = kLine;
  static constexpr bool kConverts = true, kExpands = true;
  static int scale_bytes(int rows, int pairs) {
    return 4 * kSlabs * (rows + ceil_div(pairs, kWave) * kWave);
  }
  static_assert(kFp8Block == 4 * kMxfp4Block);

  template <class Piece>
  static EP_DEVICE Unit<BFloat16> gather(Piece piece, int index) {
    uint2 quarters[4];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      quarters[block] = static_cast<const uint2*>(piece(4 * block + index / 2))[index % 2];
    }
    Unit<BFloat16> unit;
    __builtin_memcpy(&unit, quarters, sizeof unit);
    return unit;
  }

  static EP_DEVICE void store(Unit<BFloat16> unit, bool live, void* out, float* scales, int64_t row,
                              int width, int index) {
    const Quantized quantized = quantize_unit(unit, Encoding::float8_e4m3fn);
    if (live) store_unit(quantized, out, scales, row, width, index);
  }

  // A piece is one slab of one half. Each is expanded while the last is multiplied.
  template <int N, int Halves>
  static EP_DEVICE void multiply(Sums (&sums)[Halves], StageRing& ring, int group, int steps) {
    constexpr int kPieces = Halves * kSlabs, kRows = Halves * kHalves * kGroupRows;
    const int row = group * Halves * kGroupRows + own_row(), place = threadIdx.x % 4;
    const uint32_t own_codes = opaque(swizzled(row, place)), own_scales = opaque(8 * row + place);
    const Sizes sizes;
    int references[Halves][2];
    for (auto& two : references) two[0] = two[1] = 1;  // 2^-127 is not an exponent field alone
    Sums part = {};
    Fragments fragments[2];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      const Shared of_pairs = ring.scales() + 8 * (kRows + own_scales % 4);
      int scales[Halves][2][kSlabs];
      bool rises = false;
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int half = i / 4, lower = i / 2 % 2, slab = i % 2;
        const int offset = 8 * (half * kGroupRows + 8 * lower) + 4 * slab;
        scales[half][lower][slab] = *from_shared<uint8_t>(ring.scales() + own_scales + offset);
        rises |= scales[half][lower][slab] > references[half][lower];
      }
      if (__any_sync(~0u, rises)) {
#pragma unroll
        for (int half = 0; half < Halves; ++half) {
          raise<N>(sums[half], references[half], scales[half]);
        }
      }

      const auto expand = [&](int piece) {
        const int half = piece / kSlabs, slab = piece % kSlabs;
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const int line = half * kGroupRows + 8 * lower;
          const Shared codes = ring.weights() + (own_codes ^ slab * kLine / 2) + line * kLine;
          sizes.expand(fragments[piece % 2], lower, *from_shared<uint4>(codes),
                       references[half][lower] - scales[half][lower][slab]);
        }
        for (auto& fragment : fragments[piece % 2]) pin(fragment);
      };
      expand(0);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int slab = piece % kSlabs;
        add<0, N>(sums[piece / kSlabs], part, fragments[piece % 2], ring.inputs(slab),
                  of_pairs + slab * 4 * kWave, steps, [&] {
                    if (piece + 1 < kPieces) expand(piece + 1);
                  });
      }
      release(ring.emptied());
    }
#pragma unroll
    for (int i = 0; i < Halves * N / 2; ++i) {
      // Negative, like the fragments. Scale 255 reads as infinity, and the difference is NaN.
      const float reference = bits_to_float(references[i / (N / 2)][i / 2 % 2] << 23);
      sums[i / (N / 2)][i % (N / 2)] *= fmaf(reference, -1 - 1 / kHeadroom, reference);
    }
  }

 private:
  static constexpr float kHeadroom = 64;  // takes the largest code to E4M3's last exponent
  using Fragments = uint32_t[4][4];

  // Lane n holds the eight sizes of a code whose scale is 2^n below the reference.
  class Sizes {
   public:
    EP_DEVICE Sizes() {
      const float one = kHeadroom * power_of_two(-lane_index());
      small_ = opaque(native_fp8x4(0, one / 2, one, 1.5f * one));
      large_ = opaque(native_fp8x4(2 * one, 3 * one, 4 * one, 6 * one));
      // If ptxas knew this for a constant, it would load it anew for each lookup.
      ones_ = opaque(0x01010101 + (small_ & 0xFF));
    }

    // Into the fragments of a lane's upper or lower row.
    EP_DEVICE void expand(Fragments& fragments, int lower, uint4 codes, int below) const {
      const int lane = min(below, kWave - 1);
      const uint32_t small = __shfl_sync(~0u, small_, lane), large = __shfl_sync(~0u, large_, lane);
      // Four codes, negated. Where a code's sign is set, its lookup among ones gives zero.
      const auto four = [&](uint32_t with_signs, uint32_t without) {
        return pick_bytes(ones_, ones_, with_signs) * 0x80 + pick_bytes(small, large, without);
      };
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint32_t without = words[k] & 0x77777777;
        fragments[k][lower] = four(words[k], without);
        fragments[k][lower + 2] = four(upper(words[k]), upper(without));
      }
    }

   private:
    // Shifts would share one pipe with the lookups, and products have another.
    static EP_DEVICE uint32_t upper(uint32_t word) { return __dp2a_lo(word, 0x100u, 0u); }

    uint32_t small_, large_, ones_;
  };

  // To twice the scale that has passed it, so that few others will. NaN's 255 stays for good.
  template <int N>
  static EP_DEVICE void raise(Sums& sums, int (&references)[2], const int (&scales)[2][kSlabs]) {
    float factors[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      int largest = max(scales[lower][0], scales[lower][1]);
      for (int mask : {1, 2}) largest = max(largest, __shfl_xor_sync(~0u, largest, mask));
      const int old = references[lower];
      if (largest > old) references[lower] = largest + (largest < 254);
      factors[lower] = power_of_two(max(old - references[lower], -127));
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }

  // For the pairs from `First`, as many at a time as there are registers for.
  template <int First, int N, class Meanwhile>
  static EP_DEVICE void add(Sums& sums, Sums& part, const Fragments& fragments, Shared inputs,
                            Shared of_pairs, int steps, Meanwhile meanwhile) {
    constexpr int kMost = N <= 96 ? N : N <= 112 ? 64 : 48;
    constexpr int kCount = N - First < kMost ? N - First : kMost;
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint64_t lines = describe_lines(inputs) + First * kLine / 16 + 2 * k;
      // The first overwrites the part. If ptxas knew that, it would give each new registers.
      fp8_product<kCount>(part, fragments[k], lines, k > 0 || steps >> 30);
    }
    commit_products();
    if constexpr (First == 0) meanwhile();
    finish<First, kCount>(sums, part, of_pairs);
    if constexpr (First + kCount < N) {
      add<First + kCount, N>(sums, part, fragments, inputs, of_pairs, steps, meanwhile);
    }
  }

  // The pairs' scales are read while the products run, if there are registers for them.
  template <int First, int N>
  static EP_DEVICE void finish(Sums& sums, Sums& part, Shared of_pairs) {
    constexpr bool kEarly = First == 0 && N < 48;
    float2 scales[N / 8];
    const auto read = [&](int i) {
      const int pair = First + 8 * i;
      scales[i] = load_two(of_pairs + 4 * (pair / kWave * kSlabs * kWave + pair % kWave));
    };
#pragma unroll
    for (int i = 0; kEarly && i < N / 8; ++i) read(i);
    wait_for_products<0>();
    pin<N>(part);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (!kEarly && i % 4 == 0) read(i / 4);
      sums[First / 2 + i] += part[i] * (i % 2 ? scales[i / 4].y : scales[i / 4].x);
    }
    pin<First + N>(sums);
  }

  // The compiler would split this in two.
  static EP_DEVICE float2 load_two(Shared address) {
    float2 two;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(two.x), "=f"(two.y) : "r"(address));
    return two;
  }
};

}  // namespace ep
