// Activation types, moved 16 bytes at a time and summed in FP32.
#pragma once

#include "abi.h"
#include "common/platform.h"

namespace ep {

struct BFloat16 {
  using Storage = uint16_t;
  static EP_DEVICE float widen(Storage bits) { return bits_to_float(uint32_t{bits} << 16); }
  static EP_DEVICE Storage narrow(float value) {  // to nearest, ties to even
    const uint32_t bits = float_to_bits(value);
    const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return static_cast<Storage>(value != value ? 0x7FC0 : rounded >> 16);
  }
};

struct Float16 {
  using Storage = uint16_t;
  static EP_DEVICE float widen(Storage bits) { return half_to_float(bits); }
  static EP_DEVICE Storage narrow(float value) { return float_to_half(value); }
};

struct Float32 {
  using Storage = float;
  static EP_DEVICE float widen(Storage value) { return value; }
  static EP_DEVICE Storage narrow(float value) { return value; }
};

// Calls `body` with the traits type of `dtype`.
template <class Body>
auto with_dtype(DType dtype, Body body) {
  if (dtype == DType::bfloat16) return body(BFloat16{});
  if (dtype == DType::float16) return body(Float16{});
  return body(Float32{});
}

EP_DEVICE void store_as(DType dtype, void* array, int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] =
        dtype == DType::float16 ? Float16::narrow(value) : BFloat16::narrow(value);
  }
}

// A NaN passes the clamps.
EP_DEVICE float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1 + expf(-gate)) * up;
}

static_assert(sizeof(Bytes16) == kPackBytes);

template <class Type, int N = kPackBytes / sizeof(typename Type::Storage)>
struct alignas(N * sizeof(typename Type::Storage)) Pack {
  static constexpr int kSize = N;
  typename Type::Storage items[N];
};

}  // namespace ep
