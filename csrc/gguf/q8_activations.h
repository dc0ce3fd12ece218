// What the kernels on Q8_1 activations share: quantization, and what becomes of their sums.
#pragma once

#include <limits>

#include "common/activation_types.h"
#include "common/thread_utils.h"
#include "gguf/gguf_formats.h"

namespace ep {

constexpr int kStepPieces = sizeof(Q8Step) / sizeof(Bytes16);

// A team's 32 values become group `group` of a row. NaN or infinity makes the scale so.
EP_DEVICE void quantize_group(float value, Q8Step* row, int group) {
  const float scale = bits_to_float(team_max(float_to_bits(value) & 0x7FFFFFFF)) / 127;
  const float quotient = roundf(value / scale);
  const int code = quotient == quotient ? static_cast<int>(fminf(fmaxf(quotient, -127), 127)) : 0;
  const int sum = team_sum(code), half_sum = team_sum(team_lane() < kTeam / 2 ? code : 0);

  Q8Step& step = row[group / kGroups];
  step.codes[group % kGroups * kTeam + team_lane()] = static_cast<int8_t>(code);
  if (team_lane() == 0) {
    step.scales[group % kGroups] = scale;
    step.sums[group % kGroups] = scale * static_cast<float>(sum);
    step.half_sums[group % kGroups] = scale * static_cast<float>(half_sum);
  }
}

// Where a pair's input starts, in 16-byte pieces. num_blocks() sees that 32 bits are enough.
EP_DEVICE unsigned first_piece_of(const Q8Work& work, unsigned pair) {
  return pair / work.pairs_per_input * work.steps * kStepPieces;
}

// A team stores one panel's results for one pair, with a row in each lane.

EP_DEVICE void store_swiglu(const SwigluArgs& args, int64_t pair, int panel, float gate, float up) {
  const int panels = ceil_div(args.work.rows, kPanelRows);
  Q8Step* row = args.out + pair * ceil_div(panels, kGroups);
  quantize_group(swiglu(gate, up, args.limit), row, panel);
  if (panel == panels - 1) {
#pragma unroll 1
    for (int padding = panels; padding % kGroups; ++padding) quantize_group(0, row, padding);
  }
}

EP_DEVICE void store_product(const ProductArgs& args, int64_t pair, int panel, float sum) {
  const int row = panel * kPanelRows + team_lane();
  if (row >= args.work.rows) return;
  const float weight = args.pair_weights ? args.pair_weights[pair] : 1;
  store_as(args.dtype, args.out, pair * args.work.rows + row, sum * weight);
}

// A SwiGLU kernel follows the one that writes the tiles. A product kernel that follows it in turn
// reads them, and its weights, while that one still runs.
EP_DEVICE void wait_for_tiles(const SwigluArgs&) {
  wait_for_last_kernel();
  let_next_kernel_start();
}

EP_DEVICE void wait_for_tiles(const ProductArgs& args) {
  if (!args.pair_weights) wait_for_last_kernel();
  let_next_kernel_start();
}

inline int checked_count(int64_t count) {
  if (count > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("the batch is too large for one call; split it");
  }
  return static_cast<int>(count);
}

// Blocks for every tile, each for `panels` of a matrix.
inline int num_blocks(const Q8Work& work, int panels) {
  checked_count(int64_t{work.num_inputs} * work.steps * kStepPieces);
  return checked_count(int64_t{work.num_tiles} * ceil_div(work.rows, panels * kPanelRows));
}

}  // namespace ep
