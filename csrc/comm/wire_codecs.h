// For each quantized wire: how a lane turns a unit of a token into codes, stores them, and reads
// them back. `index` is the unit's place in a row of `width` units.
#pragma once

#include <type_traits>

#include "common/fp8_quantize.h"

namespace ep {

struct Fp8Codec {
  template <class Type>
  static EP_DEVICE Quantized quantize(Unit<Type> unit, Encoding encoding) {
    return quantize_unit(unit, encoding);
  }

  static EP_DEVICE void store(const Quantized& unit, void* codes, void* scales, int64_t row,
                              int width, int index) {
    store_unit(unit, codes, static_cast<float*>(scales), row, width, index);
  }

  static EP_DEVICE void load(float (&values)[kFp8Unit], const void* codes, const void* scales,
                             int64_t row, int width, int index, Encoding encoding) {
    const auto own = static_cast<const Bytes16*>(codes)[row * width + index];
    const float scale = static_cast<const float*>(
        scales)[row * ceil_div(width, kUnitsPerScale) + index / kUnitsPerScale];
    uint32_t words[kFp8Unit / 4];
    __builtin_memcpy(words, &own, sizeof words);
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) {
      values[i] = decode_fp8(words[i / 4] >> i % 4 * 8 & 0xFF, encoding) * scale;
    }
  }
};

// MXFP4: two E2M1 codes a byte, the low one first, and an E8M0 scale for the units of two lanes.
struct Fp4Codec {
  static_assert(kMxfp4Block == 2 * kFp8Unit);
  static constexpr uint32_t kNan = 255;

  struct alignas(8) Codes {
    uint32_t words[kFp8Unit / 8];
  };
  struct Encoded {
    Codes codes;
    uint32_t scale;
  };

  // All lanes call this. The scale is the least that leaves every size under 7, which still rounds
  // to the largest code, 6. It stops where that code would overflow the type.
  template <class Type>
  static EP_DEVICE Encoded quantize(Unit<Type> unit, Encoding) {
    constexpr int kLargestScale = 127 + (std::is_same_v<Type, Float16> ? 13 : 125);
    uint32_t values[kFp8Unit];
    int amax = 0;  // as bits, among which a NaN is the largest
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) {
      values[i] = float_to_bits(Type::widen(unit[i]));
      amax = max_of(amax, values[i] & 0x7FFFFFFF);
    }
    amax = max_of(amax, team_read(amax, team_lane() ^ 1));
    if (amax >= 0x7F800000) return {{}, kNan};
    const int scale = min_of(max_of(((amax + (1 << 21)) >> 23) - 2, 1), kLargestScale);
    const float inverse = power_of_two(127 - scale);

    // As a function of the size, the code is the lowest of three lines. Adding 2^23 rounds each to
    // a whole number, with ties to even, and leaves that in the last bits.
    Encoded encoded{{}, static_cast<uint32_t>(scale)};
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) {
      const auto line = [size = fabsf(bits_to_float(values[i]))](float slope, float start) -> int {
        return float_to_bits(fmaf(size, slope, 0x1p23f + start));
      };
      const int lowest =
          min_of(min_of(line(2 * inverse, 0), line(inverse, 2)), line(inverse / 2, 4));
      const uint32_t code = min_of(lowest, float_to_bits(0x1p23f + 7)) & 7;
      encoded.codes.words[i / 8] |= (code | (values[i] >> 28 & 8)) << i % 8 * 4;
    }
    return encoded;
  }

  static EP_DEVICE void store(const Encoded& unit, void* codes, void* scales, int64_t row,
                              int width, int index) {
    const int64_t place = row * width + index;
    static_cast<Codes*>(codes)[place] = unit.codes;
    if (index % 2 == 0) static_cast<uint8_t*>(scales)[place >> 1] = unit.scale;
  }

  static EP_DEVICE void load(float (&values)[kFp8Unit], const void* codes, const void* scales,
                             int64_t row, int width, int index, Encoding) {
    const int64_t place = row * width + index;
    const Codes own = static_cast<const Codes*>(codes)[place];
    const uint32_t scale = static_cast<const uint8_t*>(scales)[place >> 1];
    // 2^-127 is a subnormal, so it is not its exponent field alone.
    const float factor = bits_to_float(scale == kNan ? 0x7FC00000 : max_of(scale << 23, 1 << 22));
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) {
      // At FP32's sign and around its point, a code's bits are its value times 2^-126.
      const uint32_t code = own.words[i / 8] >> i % 8 * 4;
      values[i] = bits_to_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f * factor;
    }
  }
};

// Calls `body` with the traits of `dtype`, and the codec of an encoding that is not plain.
template <class Body>
auto with_codec(DType dtype, Encoding encoding, Body body) {
  return with_dtype(dtype, [&](auto type) {
    return encoding == Encoding::fp4 ? body(type, Fp4Codec{}) : body(type, Fp8Codec{});
  });
}

}  // namespace ep
