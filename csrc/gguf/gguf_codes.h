// How GGUF's formats keep their codes in the packed layout, which ep_plugin/ops/packed.py
// describes.
//
// `codes(stored, group, half, place, codebook)` gives four signed bytes: the place-th word of one
// half of a group. With fewer than four pieces, `place` need not be known when compiling.
#pragma once

#include <type_traits>

#include "common/thread_utils.h"
#include "gguf/gguf_api.h"

namespace ep {

struct Nothing {};

template <class T>
constexpr int kSizeOf = std::is_empty_v<T> ? 0 : sizeof(T);

// One step of one row, as it is stored.
template <class F>
struct PackedStep {
  Bytes16 pieces[F::kPieces];
  typename F::Record record;  // of a row, for each step
  typename F::Header header;  // of a row, for every two steps
};

// 16 levels, and then any entries.
struct Codebook {
  static constexpr int kLevelWords = 4;
  const char* memory;
  uint32_t start;  // in that

  EP_DEVICE uint32_t levels(int word) const {
    return reinterpret_cast<const uint32_t*>(memory + start)[word];
  }
  // The entry that the `index`-th byte, or half, of `names` names.
  template <int Bits>
  EP_DEVICE uint32_t entry(uint32_t names, int index) const {
    const uint32_t place =
        Bits == 8 ? byte_times(names, index, 4, start) : half_times(names, index, 4, start);
    return reinterpret_cast<const uint32_t*>(memory + place)[kLevelWords];
  }
};

// Moves the first or the second four digits to where select_bytes() reads them.
EP_DEVICE uint32_t four_digits(uint32_t word, int half) {
  return half ? half_times(word, 1, 1, 0) : word;
}

EP_DEVICE uint32_t rotate_left(uint32_t word, unsigned bits) {
  return word << bits % 32 | word >> -bits % 32;
}

// A code fills the top of a byte.
template <int Bits>
struct PlainCodes {
  static constexpr int kPieces = Bits, kEntries = 0;
  static constexpr bool kHasCodebook = false;
  static constexpr float kUnit = 1.0f / (1 << (8 - Bits));
  static constexpr int kMiddle = 1 << (Bits - 1);  // the quant whose code is zero

  template <class Stored>
  static EP_DEVICE uint32_t codes(const Stored& stored, int group, int half, int place,
                                  const Codebook&) {
    if constexpr (Bits == 8) {
      return word_of(stored.pieces[2 * group + half], place);
    } else {
      constexpr int kTop = Bits < 4 ? 2 : 4;
      uint32_t codes;
      if constexpr (kTop == 2) {
        codes = word_of(stored.pieces[half], group) << (6 - 2 * place) & 0xC0C0C0C0;
      } else {
        codes = word_of(stored.pieces[group], place) << (half ? 0 : 4) & 0xF0F0F0F0;
      }
#pragma unroll
      for (int bit = kTop; bit < Bits; ++bit) {
        const uint32_t bits = word_of(stored.pieces[bit], group);
        codes |= rotate_left(bits, 7 - bit - 4 * half - place) & 0x80808080 >> bit;
      }
      return codes;
    }
  }
};

// Q2_K's quants times their four-bit scales, so that a whole group has one scale.
struct ScaledCodes : PlainCodes<2> {
  template <class Stored>
  static EP_DEVICE uint32_t codes(const Stored& stored, int group, int half, int place,
                                  const Codebook&) {
    const uint32_t quants = (word_of(stored.pieces[half], group) ^ 0xAAAAAAAA) >> 2 * place;
    const uint32_t scale = word_of(stored.record, group / 2) >> 8 * (group % 2 * 2 + half) & 15;
    return (quants & 0x03030303) * scale;
  }
};

// Four bits name one of the codebook's levels.
struct LevelCodes {
  static constexpr int kPieces = 4, kEntries = 0;
  static constexpr bool kHasCodebook = true;
  static constexpr float kUnit = 1;

  template <class Stored>
  static EP_DEVICE uint32_t codes(const Stored& stored, int group, int half, int place,
                                  const Codebook& book) {
    const uint32_t word = word_of(stored.pieces[group], place);
    const uint32_t within = four_digits(word & 0x77777777, half);
    const uint32_t between = four_digits(select_bits(0x44444444, word >> 1, 0x32103210), half);
    return select_bytes(select_bytes(book.levels(0), book.levels(1), within),
                        select_bytes(book.levels(2), book.levels(3), within), between);
  }
};

}  // namespace ep
