// Turns MXFP4 into the BF16 operands of NVIDIA's matrix instructions, in registers.
#pragma once

#include "common/mma_instructions.h"

namespace ep {

// `codes(row, i)` is the i-th word of one of a lane's two rows, and `scales` has the one scale of
// each. Of a word's eight values, the first fragment gets 0 and 4, then 1 and 5, and the second 2
// and 6, then 3 and 7. All lanes call this.
//
// The bits of an E2M1, at BF16's sign and around its point, are the value times 2^-126. One product
// mends that and applies a scale of up to 2, and larger scales take a second.
template <int Count, class Codes>
EP_DEVICE void expand_mxfp4(uint32_t (&fragments)[Count][4], const uint32_t (&scales)[2],
                            Codes codes) {
  constexpr uint32_t kTwo = 128, kNaN = 255, kTwiceAsExponent = 0x00800080;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint32_t factor = ((scales[row] < kTwo ? scales[row] : kTwo) + 126) * kTwiceAsExponent;
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      // Of each 16 bits, one byte: its signs at bits 15 and 11, the rest 7 to 9 bits lower.
      const uint32_t word = codes(row, k / 2);
      const uint32_t two = k % 2 ? select_bits(0x88008800, word, word >> 6)
                                 : select_bits(0x88008800, word << 8, word << 2);
      fragments[k][row] = times_bf16x2(two << 4 & 0x81C081C0, factor);
      fragments[k][row + 2] = times_bf16x2(two & 0x81C081C0, factor);
    }
  }
  if (!any_in_team(scales[0] > kTwo || scales[1] > kTwo)) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint32_t scale = scales[row] > kTwo ? scales[row] : kTwo;
    const uint32_t rest = scale == kNaN ? 0x7FC07FC0 : (scale - 1) * kTwiceAsExponent;
#pragma unroll
    for (auto& fragment : fragments) {
      fragment[row] = times_bf16x2(fragment[row], rest);
      fragment[row + 2] = times_bf16x2(fragment[row + 2], rest);
    }
  }
}

}  // namespace ep
