// GGUF's formats in the packed layout, which ep_plugin/ops/packed.py describes. A thread works on
// one row of a panel, a step of 128 columns at a time.
#pragma once

#include <type_traits>

#include "common/thread_utils.h"
#include "gguf/gguf_api.h"

namespace ep {

constexpr int kGroupWords = kGroupCols / 4;

struct Nothing {};

template <class T>
constexpr int kSizeOf = std::is_empty_v<T> ? 0 : sizeof(T);

// The `index`-th FP16 value.
template <class Bytes>
EP_DEVICE float half_of(const Bytes& bytes, int index) {
  return half_to_float(static_cast<uint16_t>(word_of(bytes, index / 2) >> index % 2 * 16));
}

// A code fills the top of a signed byte, and so has to be scaled by this.
template <int Bits>
constexpr float kCodeScale = 1.0f / (1 << (8 - Bits));

// Ways to keep scales. A weight is scale * code + bias, and a step has kCount scales.

struct HalfScales {
  using Record = Bytes8;   // of a row, for each step
  using Header = Nothing;  // of a row, for every two steps
  static constexpr int kCount = kGroups;
  static constexpr bool kHasBias = false;

  template <int Bits>
  static EP_DEVICE void decode(Record record, Header, int, float* scales) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scales[i] = half_of(record, i) * kCodeScale<Bits>;
  }
};

struct SixBitScales {
  using Record = Nothing;
  using Header = Bytes16;
  static constexpr int kCount = kGroups;
  static constexpr bool kHasBias = true;

  template <int Bits>
  static EP_DEVICE void decode(Record, Header header, int step, float* scales) {
    const float d = half_of(header, 0), dmin = half_of(header, 1);
    const auto four_factors = [&](uint32_t first, uint32_t second) {
      return step % 2 ? (second & 0x0F0F0F0F) | (first >> 2 & 0x30303030) : first & 0x3F3F3F3F;
    };
    const uint32_t factors = four_factors(word_of(header, 1), word_of(header, 3));
    const uint32_t minimums = four_factors(word_of(header, 2), word_of(header, 3) >> 4);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float scale = d * static_cast<float>(factors >> 8 * i & 0x3F);
      scales[i] = scale * kCodeScale<Bits>;
      scales[kCount + i] =
          fmaf(scale, 1 << (Bits - 1), -dmin * static_cast<float>(minimums >> 8 * i & 0x3F));
    }
  }
};

struct Int8Scales {
  using Record = Bytes8;
  using Header = uint16_t;
  static constexpr int kCount = 2 * kGroups;
  static constexpr bool kHasBias = false;

  template <int Bits>
  static EP_DEVICE void decode(Record record, Header header, int, float* scales) {
    const float d = half_to_float(header) * kCodeScale<Bits>;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      scales[i] = d * static_cast<int8_t>(word_of(record, i / 4) >> i % 4 * 8);
  }
};

template <int Bits, class ScalesType>
struct Traits {
  static constexpr int kBits = Bits;
  using Scales = ScalesType;
};

// Calls `body` with the traits type of `format`, on the side where `body` can run.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Body>
[[gnu::always_inline]] EP_ANYWHERE inline void with_format(GgufFormat format, Body body) {
  switch (format) {
    case GgufFormat::q4_0:
      return body(Traits<4, HalfScales>{});
    case GgufFormat::q5_0:
      return body(Traits<5, HalfScales>{});
    case GgufFormat::q8_0:
      return body(Traits<8, HalfScales>{});
    case GgufFormat::q4_k:
      return body(Traits<4, SixBitScales>{});
    case GgufFormat::q5_k:
      return body(Traits<5, SixBitScales>{});
    case GgufFormat::q6_k:
      return body(Traits<6, Int8Scales>{});
  }
}

// One step of one row, as it is stored.
template <class F>
struct PackedStep {
  Bytes16 pieces[F::kBits];
  typename F::Scales::Record record;
  typename F::Scales::Header header;
};

template <class F>
class Panel {
  using Record = typename F::Scales::Record;
  using Header = typename F::Scales::Header;
  static constexpr int kCodeBytes = kPanelRows * F::kBits * sizeof(Bytes16);  // of a step
  static constexpr int kRecordBytes = kPanelRows * kSizeOf<Record>;
  static constexpr int kHeaderBytes = kPanelRows * kSizeOf<Header>;

 public:
  // `index` counts the panels from `data` on.
  EP_DEVICE Panel(const uint8_t* data, int64_t index, int steps)
      : codes_(data + index * (steps * (kCodeBytes + kRecordBytes) + steps / 2 * kHeaderBytes)),
        records_(steps * kCodeBytes),
        headers_(steps * (kCodeBytes + kRecordBytes)) {}

  EP_DEVICE PackedStep<F> load(int step, int row) const {
    PackedStep<F> packed;
    const auto* pieces = reinterpret_cast<const Bytes16*>(codes(step)) + row;
#pragma unroll
    for (int i = 0; i < F::kBits; ++i) packed.pieces[i] = load_once(pieces + i * kPanelRows);
    if constexpr (kRecordBytes > 0) {
      packed.record = load_once(reinterpret_cast<const Record*>(records(step)) + row);
    }
    if constexpr (kHeaderBytes > 0) {
      packed.header = reinterpret_cast<const Header*>(headers(step))[row];
    }
    return packed;
  }

  EP_DEVICE const uint8_t* codes(int step) const { return codes_ + step * kCodeBytes; }
  EP_DEVICE const uint8_t* records(int step) const {
    return codes_ + (records_ + step * kRecordBytes);
  }
  EP_DEVICE const uint8_t* headers(int step) const {
    return codes_ + (headers_ + step / 2 * kHeaderBytes);
  }

 private:
  const uint8_t* codes_;
  int records_, headers_;  // offsets from there
};

// One step of one row, ready for dot products.
struct alignas(16) UnpackedStep {
  Bytes16 pieces[kStepCols / 16];  // of codes
  float factors[2 * kGroups];      // the scales, and then any biases
};

// The `index`-th word of codes.
template <int Bits>
EP_DEVICE uint32_t four_codes(const Bytes16* pieces, int index) {
  if constexpr (Bits == 8) {
    return word_of(pieces[index / 4], index % 4);
  } else {
    const int group = index / kGroupWords, word = index % kGroupWords;
    uint32_t codes = word_of(pieces[group], word % 4) << (word < 4 ? 4 : 0) & 0xF0F0F0F0;
#pragma unroll
    for (int extra = 0; extra < Bits - 4; ++extra) {
      const uint32_t bits = word_of(pieces[kGroups + extra], group);
      const int up = 3 - extra - word;
      codes |= (up >= 0 ? bits << up : bits >> -up) & 0x08080808 >> extra;
    }
    return codes;
  }
}

template <class F>
EP_DEVICE UnpackedStep unpack(const PackedStep<F>& packed, int step) {
  UnpackedStep row = {};
  const auto word = [&](int index) { return four_codes<F::kBits>(packed.pieces, index); };
#pragma unroll
  for (int i = 0; i < kStepCols / 16; ++i) {
    row.pieces[i] = Bytes16{word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
  }
  F::Scales::template decode<F::kBits>(packed.record, packed.header, step, row.factors);
  return row;
}

}  // namespace ep
