// How GGUF's formats keep their scales. A weight is scale * code + bias.
//
// `decode()` gives a step's kScales scales and then its kBiases biases. The first four of those
// are the groups'. Four more are what the first half of each group adds.
#pragma once

#include "gguf/gguf_codes.h"

namespace ep {

// The `index`-th FP16 value.
template <class Bytes>
EP_DEVICE float half_of(const Bytes& bytes, int index) {
  return half_to_float(static_cast<uint16_t>(word_of(bytes, index / 2) >> index % 2 * 16));
}

// A header of an FP16 scale and 16 bits for each step.
struct SplitHeader {
  uint16_t scale, first, second;

  EP_DEVICE uint32_t of_step(int step) const {
    return (uint32_t{second} << 16 | first) >> step % 2 * 16;
  }
};

template <class RecordType, class HeaderType, int Scales, int Biases = 0>
struct ScaleFields {
  using Record = RecordType;
  using Header = HeaderType;
  static constexpr int kScales = Scales, kBiases = Biases;
};

struct HalfScales : ScaleFields<Bytes8, Nothing, kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int, float* out) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) out[i] = half_of(stored.record, i) * F::kUnit;
  }
};

struct HalfScalesAndMinimums : ScaleFields<Bytes16, Nothing, kGroups, kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int, float* out) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const float scale = half_of(stored.record, 2 * i);
      out[i] = scale * F::kUnit;
      out[kGroups + i] = fmaf(scale, F::kMiddle, half_of(stored.record, 2 * i + 1));
    }
  }
};

// Half of an E8M0, as ggml's levels are twice the E2M1 values.
struct PowerScales : ScaleFields<uint32_t, Nothing, kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int, float* out) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const uint32_t power = stored.record >> 8 * i & 0xFF;
      out[i] = bits_to_float(power < 2 ? 0x00200000 << power : (power - 1) << 23);
    }
  }
};

struct SixBitScales : ScaleFields<Nothing, Bytes16, kGroups, kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int step, float* out) {
    const Header& header = stored.header;
    const float d = half_of(header, 0), dmin = half_of(header, 1);
    const auto four_factors = [&](uint32_t first, uint32_t second) {
      return step % 2 ? (second & 0x0F0F0F0F) | (first >> 2 & 0x30303030) : first & 0x3F3F3F3F;
    };
    const uint32_t factors = four_factors(word_of(header, 1), word_of(header, 3));
    const uint32_t minimums = four_factors(word_of(header, 2), word_of(header, 3) >> 4);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const float scale = d * static_cast<float>(factors >> 8 * i & 0x3F);
      out[i] = scale * F::kUnit;
      out[kGroups + i] =
          fmaf(scale, F::kMiddle, -dmin * static_cast<float>(minimums >> 8 * i & 0x3F));
    }
  }
};

struct Int8Scales : ScaleFields<Bytes8, uint16_t, 2 * kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int, float* out) {
    const float d = half_to_float(stored.header) * F::kUnit;
#pragma unroll
    for (int i = 0; i < kScales; ++i)
      out[i] = d * static_cast<int8_t>(word_of(stored.record, i / 4) >> i % 4 * 8);
  }
};

// For ScaledCodes.
struct Q2kScales : ScaleFields<Bytes8, uint32_t, kGroups, 2 * kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int, float* out) {
    const float dmin = half_of(stored.header, 1);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const uint32_t two = word_of(stored.record, i / 2) >> i % 2 * 16;
      const int first = two >> 4 & 15, second = two >> 12 & 15;
      out[i] = half_of(stored.header, 0);
      out[kGroups + i] = -dmin * static_cast<float>(second);
      out[2 * kGroups + i] = dmin * static_cast<float>(second - first);
    }
  }
};

// The `index`-th of some six-bit scales, whose low four bits and top two lie apart.
EP_DEVICE float split_scale(uint32_t low, uint32_t top, int index) {
  return static_cast<float>(
      static_cast<int>((low >> 4 * index & 15) | (top >> 2 * index & 3) << 4) - 32);
}

struct Q3kScales : ScaleFields<uint32_t, SplitHeader, 2 * kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int step, float* out) {
    const float d = half_to_float(stored.header.scale) * F::kUnit;
#pragma unroll
    for (int i = 0; i < kScales; ++i)
      out[i] = d * split_scale(stored.record, stored.header.of_step(step), i);
  }
};

struct Iq4XsScales : ScaleFields<Nothing, Bytes8, kGroups> {
  template <class F>
  static EP_DEVICE void decode(const PackedStep<F>& stored, int step, float* out) {
    const uint32_t low = word_of(stored.header, 1) >> step % 2 * 16;
    const uint32_t top = word_of(stored.header, 0) >> (16 + step % 2 * 8);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) out[i] = half_of(stored.header, 0) * split_scale(low, top, i);
  }
};

}  // namespace ep
