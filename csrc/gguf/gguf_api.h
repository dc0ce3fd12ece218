// Packed GGUF weights times Q8_1 activations.
#pragma once

#include <cstdint>

#include "abi.h"
#include "pairs/pairs_api.h"

namespace ep {

constexpr int kGroups = kStepCols / kGroupCols;  // in a step

struct PackedMatrix {
  const uint8_t* data;
  const char* codebook;  // or null
  int codebook_pieces;   // of 16 bytes
  GgufFormat format;
};

// 128 activations: four groups of Q8_1, with FP32 where ggml has FP16, which outliers overflow.
struct alignas(16) Q8Step {
  int8_t codes[kStepCols];
  float scales[kGroups];
  float sums[kGroups];       // of the group's quantized values
  float half_sums[kGroups];  // of the first 16 of those
};
static_assert(sizeof(Q8Step) == kQ8StepBytes);

struct PrepareArgs {
  GroupArgs grouping;  // without tiles, only pair_expert is written
  const void* x;       // [rows, cols]
  Q8Step* inputs;      // out [rows, steps]
  int rows, cols;
};

struct Q8Work {
  const Q8Step* inputs;  // [num_inputs, steps]
  const int32_t* pair_expert;
  const int32_t* grouped_pairs;
  const Tile* tiles;  // or null, and then each pair is a tile
  int num_tiles, num_inputs, pairs_per_input, rows, steps;
};

struct SwigluArgs {
  Q8Work work;
  PackedMatrix gate, up;
  float limit;
  Q8Step* out;  // [num_pairs, rows / 128 rounded up]
};

struct ProductArgs {
  Q8Work work;
  PackedMatrix matrix;
  const float* pair_weights;  // [num_pairs] after a SwiGLU kernel; null after prepare_q8()
  void* out;                  // [num_pairs, rows]
  DType dtype;
};

void prepare_q8(PrepareArgs args, DType dtype, uintptr_t stream);
void matvec_swiglu(SwigluArgs args, uintptr_t stream);
void matvec_product(ProductArgs args, uintptr_t stream);
void mma_swiglu(SwigluArgs args, uintptr_t stream);
void mma_product(ProductArgs args, uintptr_t stream);

}  // namespace ep
