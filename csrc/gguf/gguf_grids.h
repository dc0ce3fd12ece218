// The I-quants whose weights are entries of a grid, with signs. ep_plugin/formats/grid.py has
// their layout, and ep_plugin/ops/codebooks.py that of the grid.
//
// A format gives, for each group, `high()`: the bytes above the low ones of four indices, and
// `signs()`. Its i-th scale is d() * kUnit * (2 * factor(i) + 1).
#pragma once

#include "gguf/gguf_scales.h"

namespace ep {

// An entry has `Width` weights.
template <int Width, int Entries, int Pieces>
struct Grid {
  static constexpr int kPieces = Pieces, kEntries = Entries;
  static constexpr bool kHasCodebook = true;

  template <class F>
  static EP_DEVICE uint32_t codes(const PackedStep<F>& stored, int group, int half, int place,
                                  const Codebook& book) {
    const int octet = 2 * half + place / 2, byte = Width == 8 ? octet : place;
    const uint32_t low = word_of(stored.pieces[Width == 8 ? 0 : half], group);
    uint32_t entry;
    if constexpr (Entries > 256) {
      const uint32_t digits = 0x5140 + 0x2222 * (byte / 2);
      entry = book.entry<16>(select_bytes(low, F::high(stored, group, half), digits), byte % 2);
    } else {
      entry = book.entry<8>(low, byte);
    }
    const uint32_t signs = rotate_left(F::signs(stored, group), 2 - octet);
    const uint32_t digits =
        four_digits(select_bits(0x44444444, signs, Width == 8 ? entry : 0x32103210), place % 2);
    if constexpr (Width == 8) return select_bytes(book.levels(0), book.levels(1), digits);
    // No byte is zero, so each borrows from the next.
    return select_bytes(entry, 0x01010100 - entry, digits);
  }

  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int step, float* out) {
    const float d = half_to_float(F::d(stored)) * F::kUnit;
#pragma unroll
    for (int i = 0; i < F::kScales; ++i)
      out[i] = fmaf(static_cast<float>(F::factor(stored, step, i)), 2 * d, d);
  }

  template <class F>
  static EP_DEVICE uint16_t d(const PackedStep<F>& stored) {
    return stored.header;
  }
  template <class F>
  static EP_DEVICE uint32_t signs(const PackedStep<F>& stored, int group) {
    return word_of(stored.pieces[Pieces - 1], group);
  }
};

// An even number of each eight signs is set, which leaves a group four spare bits.
template <int Width, int Entries, int Pieces>
struct EvenGrid : Grid<Width, Entries, Pieces> {
  template <class F>
  static EP_DEVICE uint32_t signs(const PackedStep<F>& stored, int group) {
    const uint32_t parities = word_of(stored.pieces[Pieces - 1], group);
    return (parities & 0x0FFFFFFF) ^ parities << 4;
  }
  template <class F>
  static EP_DEVICE uint32_t spare(const PackedStep<F>& stored, int group) {
    return word_of(stored.pieces[Pieces - 1], group) >> 28;
  }
  template <class F>
  static EP_DEVICE uint32_t factor(const PackedStep<F>& stored, int, int i) {
    return spare(stored, i);
  }
};

// A sign is that of the shift of all eight weights. Above each index lies a spare bit.
struct TernaryGrid : Grid<8, 2048, 1> {
  static constexpr float kUnit = 0.125f;

  template <class F>
  static EP_DEVICE uint32_t high(const PackedStep<F>& stored, int group, int) {
    return word_of(stored.record, group / 2) >> group % 2 * 4 & 0x07070707;
  }
  template <class F>
  static EP_DEVICE uint32_t spare(const PackedStep<F>& stored, int group) {
    const uint32_t bits = word_of(stored.record, group / 2) & 0x08080808u << group % 2 * 4;
    return bits * (0x02040810 >> group % 2 * 4) >> 28;
  }
};

struct Iq1S : TernaryGrid, ScaleFields<Bytes8, uint16_t, kGroups> {
  template <class F>
  static EP_DEVICE uint32_t signs(const PackedStep<F>& stored, int group) {
    return 0 - (spare(stored, group) >> 3);
  }
  template <class F>
  static EP_DEVICE uint32_t factor(const PackedStep<F>& stored, int, int i) {
    return spare(stored, i) & 7;
  }
};

struct Iq1M : TernaryGrid, ScaleFields<Bytes8, Bytes8, 2 * kGroups> {
  template <class F>
  static EP_DEVICE uint32_t signs(const PackedStep<F>& stored, int group) {
    return spare(stored, group) * 0x11111111;
  }
  template <class F>
  static EP_DEVICE uint32_t factor(const PackedStep<F>& stored, int step, int i) {
    const uint32_t first = word_of(stored.header, 0), second = word_of(stored.header, 1);
    return (step % 2 ? second : first) >> 3 * i & 7;
  }
  template <class F>
  static EP_DEVICE uint16_t d(const PackedStep<F>& stored) {
    const Header& header = stored.header;
    return static_cast<uint16_t>(select_bytes(word_of(header, 0), word_of(header, 1), 0x73));
  }
};

struct Iq2Xxs : EvenGrid<8, 256, 2>, ScaleFields<Nothing, uint16_t, kGroups> {
  static constexpr float kUnit = 0.125f;
};

struct Iq2Xs : EvenGrid<8, 512, 2>, ScaleFields<uint32_t, uint16_t, 2 * kGroups> {
  static constexpr float kUnit = 0.125f;

  template <class F>
  static EP_DEVICE uint32_t high(const PackedStep<F>& stored, int group, int) {
    return spare(stored, group) * 0x00204081 & 0x01010101;
  }
  template <class F>
  static EP_DEVICE uint32_t factor(const PackedStep<F>& stored, int, int i) {
    return stored.record >> 4 * i & 15;
  }
};

struct Iq2S : Grid<8, 1024, 2>, ScaleFields<Bytes8, uint16_t, 2 * kGroups> {
  static constexpr float kUnit = 0.125f;

  template <class F>
  static EP_DEVICE uint32_t high(const PackedStep<F>& stored, int group, int) {
    return word_of(stored.record, 1) >> 2 * group & 0x03030303;
  }
  template <class F>
  static EP_DEVICE uint32_t factor(const PackedStep<F>& stored, int, int i) {
    return word_of(stored.record, 0) >> 4 * i & 15;
  }
};

struct Iq3Xxs : EvenGrid<4, 256, 3>, ScaleFields<Nothing, uint16_t, kGroups> {
  static constexpr float kUnit = 0.25f;
};

struct Iq3S : Grid<4, 512, 3>, ScaleFields<uint32_t, SplitHeader, kGroups> {
  static constexpr float kUnit = 1;

  template <class F>
  static EP_DEVICE uint32_t high(const PackedStep<F>& stored, int group, int half) {
    return stored.record >> (2 * group + half) & 0x01010101;
  }
  template <class F>
  static EP_DEVICE uint32_t factor(const PackedStep<F>& stored, int step, int i) {
    return stored.header.of_step(step) >> 4 * i & 15;
  }
  template <class F>
  static EP_DEVICE uint16_t d(const PackedStep<F>& stored) {
    return stored.header.scale;
  }
};

}  // namespace ep
