// For each weight format of matvec_experts.cu: a word of weights as floats, and the scale of the
// 16 bytes that it lies in.
#pragma once

#include "common/fp8_quantize.h"
#include "common/matrix.h"

namespace ep {

// widen() gives a word's kPerWord weights, each 1 / kUnit of its value. scale() gets an expert's
// scales, and a row as its job's first and a place from there, so that rows with one scale load it
// once.
struct DenseWords {
  static constexpr int kPerWord = 2;
  static constexpr float kUnit = 1;

  static EP_DEVICE void widen(float* values, uint32_t word, Encoding) {
    values[0] = bits_to_float(word << 16);
    values[1] = bits_to_float(word & 0xFFFF0000);
  }
  static EP_DEVICE float scale(const char*, int, int, int, int) { return 1; }
};

template <bool kByRow>
struct Fp8Words {
  static constexpr int kPerWord = 4;
  static constexpr float kUnit = 1;

  // A GPU that has FP8 instructions holds its weights in their encoding.
  static EP_DEVICE void widen(float* values, uint32_t word, Encoding encoding) {
    if constexpr (kNativeFp8 != Encoding::plain) {
      widen_native_fp8x4(values, word);
    } else {
      // Placed in an FP16, a code is worth so much less. No checkpoint has the one that is NaN.
      const float unit = power_of_two(15 - exponent_bias(encoding));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t codes = word << (8 - 8 * i);
        const uint32_t halves = (codes & 0x80008000) | (codes >> 1 & 0x3F803F80);
        values[i] = half_to_float(halves & 0xFFFF) * unit;
        values[i + 2] = half_to_float(halves >> 16) * unit;
      }
    }
  }
  static EP_DEVICE float scale(const char* scales, int stride, int first, int row, int piece) {
    const unsigned place = kByRow
                               ? (first + row) * stride
                               : first / kFp8Block * stride + piece / (kFp8Block / kPackBytes) * 4;
    return *reinterpret_cast<const float*>(scales + place);
  }
};

struct Mxfp4Words {
  static constexpr int kPerWord = 8;
  static constexpr float kUnit = 1 << 14;  // placed in an FP16, an e2m1 code is worth so much less
  static_assert(4 * kPerWord == kMxfp4Block);

  static EP_DEVICE void widen(float* values, uint32_t word, Encoding) {
#pragma unroll
    for (int nibble = 0; nibble < 2; ++nibble) {
      const uint32_t codes = word << (4 - 4 * nibble);
      const uint32_t tops = (codes & 0x80808080) | (codes >> 3 & 0x0E0E0E0E);
#pragma unroll
      for (int byte = 0; byte < 2; ++byte) {
        const uint32_t halves = select_bytes(tops, 0, 0x2404 + 0x1010 * byte);
        values[2 * byte + nibble] = half_to_float(halves & 0xFFFF);
        values[2 * byte + nibble + 4] = half_to_float(halves >> 16);
      }
    }
  }
  // The top bit of the mantissa makes byte 0 the subnormal 2^-127, and byte 255 a NaN.
  static EP_DEVICE float scale(const char* scales, int stride, int first, int row, int piece) {
    const unsigned place = (first + row) * stride + piece;
    const uint32_t byte = static_cast<uint8_t>(scales[place]);
    return bits_to_float(byte << 23 | (byte - 1 >= 254) << 22);
  }
};

}  // namespace ep
