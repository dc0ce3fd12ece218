// For each weight format: how a team multiplies a step, 16 rows by 128 columns, by all tokens.
//
// A sum may be taken in any order, so a lane takes whole pieces of 16 bytes of its two rows, and
// the inputs of the same columns, and hands them to the instruction as if they were where it
// expects.
#pragma once

#include "common/mma_instructions.h"
#include "common/nibble_formats.h"
#include "common/thread_utils.h"

namespace ep {

// Each format's add() gets a piece of each of the two rows, what read() gave for each, and the
// kInputs pieces of a token that go with them. kScaleRows rows share a word of scales, and that of
// the next 128 columns lies kScaleStride words further.
using Sums = float[4];

// Each row has a word, by which its sums are multiplied.
struct WordScales {
  using Input = BFloat16;
  using Scale = uint32_t;
  static constexpr bool kHasRecords = false, kHasFactors = false;
  static constexpr int kRecordBytes = sizeof(Scale);

  EP_DEVICE explicit WordScales(int) {}
  EP_DEVICE Scale read(const char* panel) const {
    return reinterpret_cast<const Scale*>(panel)[team_lane() / 4];
  }
};

struct DenseRows : WordScales {
  using WordScales::WordScales;
  static constexpr int kInputs = 1, kScaleRows = 0, kScaleStride = 0;

  static EP_DEVICE void add(Sums& sums, const Bytes16 (&rows)[2], const uint32_t (&)[2],
                            const Bytes16* inputs) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t a[] = {word_of(rows[0], i), word_of(rows[1], i), word_of(rows[0], i + 1),
                            word_of(rows[1], i + 1)};
      const uint32_t b[] = {word_of(*inputs, i), word_of(*inputs, i + 1)};
      mma_bf16(sums, a, b);
    }
  }
  static EP_DEVICE float factor(uint32_t) { return 1; }
};

struct Fp8BlockRows : WordScales {
  using WordScales::WordScales;
  static constexpr int kInputs = 2, kScaleRows = kFp8Block, kScaleStride = 1;

  static EP_DEVICE void add(Sums& sums, const Bytes16 (&rows)[2], const uint32_t (&)[2],
                            const Bytes16* inputs) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t upper = word_of(rows[0], i), lower = word_of(rows[1], i);
      const uint32_t a[] = {widen_e4m3<0x9180>(upper), widen_e4m3<0x9180>(lower),
                            widen_e4m3<0xB3A2>(upper), widen_e4m3<0xB3A2>(lower)};
      const uint32_t b[] = {word_of(inputs[i / 2], i % 2 * 2),
                            word_of(inputs[i / 2], i % 2 * 2 + 1)};
      mma_bf16(sums, a, b);
    }
  }
  static EP_DEVICE float factor(uint32_t scale) { return bits_to_float(scale); }
};

struct Fp8ChannelRows : Fp8BlockRows {
  using Fp8BlockRows::Fp8BlockRows;
  static constexpr int kScaleRows = 1, kScaleStride = 0;
};

template <class Codes>
struct NibbleRows : Codes {
  using Codes::Codes;
  using typename Codes::Scale;
  static constexpr int kInputs = 4, kScaleRows = 1, kScaleStride = 1;

  static EP_DEVICE void add(Sums& sums, const Bytes16 (&rows)[2], const Scale (&scales)[2],
                            const Bytes16* inputs) {
    uint32_t a[8][4];
    Codes::expand(a, scales, 0, [&](int row, int i) { return word_of(rows[row], i); });
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const uint32_t low = word_of(inputs[k / 2], k % 2), high = word_of(inputs[k / 2], k % 2 + 2);
      const uint32_t b[] = {pick_bytes(low, high, 0x5410), pick_bytes(low, high, 0x7632)};
      kIsHalf<typename Codes::Input> ? mma_f16(sums, a[k], b) : mma_bf16(sums, a[k], b);
    }
  }
  static EP_DEVICE float factor(Scale) { return Codes::kUnit; }
};

}  // namespace ep
