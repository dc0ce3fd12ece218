// Expert weights in the checkpoint's own layout, and their scales if they have any.
#pragma once

#include <cstdint>

#include "abi.h"

namespace ep {

// Whether its scales are the records of nibble_formats.h, and in which type it takes activations.
inline bool has_records(WgmmaFormat format) {
  return format >= WgmmaFormat::int4 && format <= WgmmaFormat::nvfp4;
}
inline DType input_dtype(WgmmaFormat format) {
  return format == WgmmaFormat::int4_fp16 ? DType::float16 : DType::bfloat16;
}

// Strides are in bytes. Only records have one for a step, and theirs for a row is their size.
struct Matrix {
  const char *data, *scales;
  int64_t expert_stride, row_stride, scales_expert_stride, scales_row_stride, scales_step_stride;
};

struct ExpertMatrices {
  Matrix gate, up, down;
  int inner;  // zero for a shared expert that a layer lacks
};

}  // namespace ep
