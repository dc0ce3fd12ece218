// The FP8 wire: E4M3 codes with an FP32 scale for each 128 values, in OCP's encoding or in FNUZ.
#pragma once

#include "abi.h"
#include "common/activation_types.h"
#include "common/thread_utils.h"

namespace ep {

constexpr int kUnitsPerScale = kFp8Block / kFp8Unit;  // the neighbouring lanes that share a scale

EP_DEVICE bool is_fnuz(Encoding encoding) { return encoding == Encoding::float8_e4m3fnuz; }
EP_DEVICE int exponent_bias(Encoding encoding) { return is_fnuz(encoding) ? 8 : 7; }
EP_DEVICE float power_of_two(int exponent) { return bits_to_float((127 + exponent) << 23); }

// To nearest, ties to even. The value is NaN, or rounds to a finite code.
EP_DEVICE uint32_t encode_fp8(float value, Encoding encoding) {
  const int bias = exponent_bias(encoding);
  const uint32_t sign = float_to_bits(value) >> 24 & 0x80, bits = float_to_bits(value) << 1 >> 1;
  const float size = bits_to_float(bits);
  // Adding this leaves the subnormal's step in the last place of the sum.
  const float offset = power_of_two(21 - bias);
  const uint32_t subnormal = float_to_bits(size + offset) - float_to_bits(offset);
  const uint32_t normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - bias) << 3);
  const uint32_t code = size < power_of_two(1 - bias) ? subnormal : normal;
  if (is_fnuz(encoding)) return value != value ? 0x80 : code ? code | sign : 0;
  return value != value ? 0x7F : code | sign;
}

EP_DEVICE float decode_fp8(uint32_t byte, Encoding encoding) {
  const int bias = exponent_bias(encoding);
  const uint32_t code = byte & 0x7F;
  const float size = code < 8 ? static_cast<float>(code) * power_of_two(-2 - bias)
                              : bits_to_float((code + ((127 - bias) << 3)) << 20);
  const bool nan = is_fnuz(encoding) ? byte == 0x80 : code == 0x7F;
  return bits_to_float(nan ? 0x7FC00000 : float_to_bits(size) | (byte & 0x80) << 24);
}

template <class Type>
struct Unit {
  static constexpr int kPerPack = Pack<Type>::kSize, kPacks = kFp8Unit / kPerPack;
  Pack<Type> packs[kPacks];

  EP_DEVICE typename Type::Storage& operator[](int i) {
    return packs[i / kPerPack].items[i % kPerPack];
  }
};

struct Quantized {
  Bytes16 codes;
  float scale;
};

// All lanes call this, with consecutive units of one row, and with zeros past its end.
template <class Type>
EP_DEVICE Quantized quantize_unit(Unit<Type> unit, Encoding encoding) {
  float values[kFp8Unit];
  int amax = float_to_bits(kFp8MinAmax);  // as bits, among which a NaN is the largest
#pragma unroll
  for (int i = 0; i < kFp8Unit; ++i) {
    values[i] = Type::widen(unit[i]);
    amax = max_of(amax, float_to_bits(values[i]) << 1 >> 1);
  }
#pragma unroll
  for (int mask = 1; mask < kUnitsPerScale; mask *= 2) {
    amax = max_of(amax, team_read(amax, team_lane() ^ mask));
  }
  const float scale = bits_to_float(amax) * (is_fnuz(encoding) ? 1.f / 240 : 1.f / 448);

  // One correction makes the product with the reciprocal the correctly rounded quotient.
  const float inverse = 1.f / scale;
#pragma unroll
  for (float& value : values) {
    const float rough = value * inverse;
    value = fmaf(-fmaf(rough, scale, -value), inverse, rough);
  }

  uint32_t words[kFp8Unit / 4] = {};
  if (encoding == kNativeFp8) {
#pragma unroll
    for (int i = 0; i < kFp8Unit; i += 4) {
      words[i / 4] = native_fp8x4(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) words[i / 4] |= encode_fp8(values[i], encoding) << i % 4 * 8;
  }
  return {Bytes16{words[0], words[1], words[2], words[3]}, scale};
}

// `index` is the unit's place in a row of `width` units.
EP_DEVICE void store_unit(const Quantized& unit, void* codes, float* scales, int64_t row, int width,
                          int index) {
  static_cast<Bytes16*>(codes)[row * width + index] = unit.codes;
  if (index % kUnitsPerScale == 0) {
    scales[row * ceil_div(width, kUnitsPerScale) + index / kUnitsPerScale] = unit.scale;
  }
}

}  // namespace ep
