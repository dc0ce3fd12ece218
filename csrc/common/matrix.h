// Expert weights in the checkpoint's own layout, and their scales if they have any.
#pragma once

#include <cstdint>

namespace ep {

// Strides are in bytes.
struct Matrix {
  const char *data, *scales;
  int64_t expert_stride, row_stride, scales_expert_stride, scales_row_stride;
};

struct ExpertMatrices {
  Matrix gate, up, down;
  int inner;  // zero for a shared expert that a layer lacks
};

}  // namespace ep
