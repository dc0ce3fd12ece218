// Turns 4-bit codes into the 16-bit operands of NVIDIA's matrix instructions, in registers. There
// is one traits type for each format, which the decode and the wgmma kernels share.
//
// Of a step's 128 columns a lane has 32, in two rows that lie eight apart. The scales of eight rows
// are a panel, with a record for each row, as ep_plugin/ops/records.py describes.
//
// A format's read() gives the lane's Scale from a panel. Its expand() gets those of the two rows,
// and `codes(row, i)`, which is word `first + i` of the lane's four. Of a word's eight values, the
// first fragment gets 0 and 4, then 1 and 5, and the second 2 and 6, then 3 and 7. All lanes call
// it. The fragments are the weights over kUnit and, with kHasFactors, over their row's factor.
#pragma once

#include <type_traits>

#include "common/activation_types.h"
#include "common/mma_instructions.h"
#include "common/thread_utils.h"

namespace ep {

template <class Type>
constexpr bool kIsHalf = std::is_same_v<Type, Float16>;

// The bits of an E2M1, at BF16's sign and around its point, are the value times 2^-126.
template <int Count>
EP_DEVICE void widen_e2m1(uint32_t (&fragments)[Count][4], int k, int row, uint32_t word,
                          uint32_t factor) {
  // Of each 16 bits, one byte: its signs at bits 15 and 11, the rest 7 to 9 bits lower.
  const uint32_t two = k % 2 ? select_bits(0x88008800, word, word >> 6)
                             : select_bits(0x88008800, word << 8, word << 2);
  fragments[k][row] = times_bf16x2(two << 4 & 0x81C081C0, factor);
  fragments[k][row + 2] = times_bf16x2(two & 0x81C081C0, factor);
}

// Those of an E4M3 are the value times 2^-120.
template <uint32_t TwoBytesWithSigns>
EP_DEVICE uint32_t widen_e4m3(uint32_t codes) {
  return times_bf16x2(pick_bytes(codes, 0, TwoBytesWithSigns) << 4 & 0x87F087F0, 0x7B807B80);
}

// In memory its scales stay as the checkpoint has them, and the kernels gather the panels.
struct Mxfp4Codes {
  using Input = BFloat16;
  using Scale = uint32_t;
  static constexpr bool kHasRecords = false, kHasFactors = false;
  static constexpr int kRecordBytes = 4;  // at most
  static constexpr float kUnit = 1;

  EP_DEVICE explicit Mxfp4Codes(int) {}
  EP_DEVICE int panel_bytes() const { return kRecordRows * kRecordBytes; }
  EP_DEVICE Scale read(const char* panel) const {
    return reinterpret_cast<const uint8_t*>(panel)[team_lane()];
  }

  // One product applies a scale of up to 2, and larger scales take a second.
  template <int Count, class Codes>
  static EP_DEVICE void expand(uint32_t (&fragments)[Count][4], const Scale (&scales)[2], int,
                               Codes codes) {
    constexpr uint32_t kTwo = 128, kNaN = 255, kTwiceAsExponent = 0x00800080;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t factor = ((scales[row] < kTwo ? scales[row] : kTwo) + 126) * kTwiceAsExponent;
#pragma unroll
      for (int k = 0; k < Count; ++k) widen_e2m1(fragments, k, row, codes(row, k / 2), factor);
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
};

// BF16 holds a code times its scale exactly.
struct Nvfp4Codes {
  using Input = BFloat16;
  using Scale = uint32_t;  // the lane's two, times 2^118, which is the most that leaves 448 finite
  static constexpr bool kHasRecords = true, kHasFactors = true;
  static constexpr int kRecordBytes = kStepCols / kNvfp4Block;
  static constexpr float kUnit = 256;

  EP_DEVICE explicit Nvfp4Codes(int) {}
  EP_DEVICE int panel_bytes() const { return kRecordRows * kRecordBytes; }
  EP_DEVICE Scale read(const char* panel) const {
    const uint32_t both = reinterpret_cast<const uint16_t*>(panel)[team_lane()];
    return times_bf16x2(widen_e4m3<0x9180>(both), 0x7A807A80);
  }

  template <int Count, class Codes>
  static EP_DEVICE void expand(uint32_t (&fragments)[Count][4], const Scale (&scales)[2], int first,
                               Codes codes) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        const uint32_t factor = first + k / 2 < 2 ? twice<0>(scales[row]) : twice<1>(scales[row]);
        widen_e2m1(fragments, k, row, codes(row, k / 2), factor);
      }
    }
  }
};

// The first product takes the zero point from a code exactly, so a weight is rounded only once.
// Groups and zero points change only what read() does, so one kernel has them all.
template <class Type>
class Int4Codes {
 public:
  using Input = Type;
  struct Scale {
    uint32_t factor, biases;  // of the two low codes of a byte, and of the high ones
  };
  static constexpr bool kHasRecords = true, kHasFactors = false;
  static constexpr int kRecordBytes = 12;
  static constexpr float kUnit = 1;

  EP_DEVICE explicit Int4Codes(int record_bytes)
      : panel_bytes_(kRecordRows * record_bytes), has_zeros_(record_bytes % 3 == 0) {
    const int count = record_bytes / (has_zeros_ ? 3 : 2), index = team_lane() * count / 4;
    scale_at_ = 2 * index;
    zero_at_ = 2 * kRecordRows * count + index;
  }
  EP_DEVICE int panel_bytes() const { return panel_bytes_; }
  EP_DEVICE Scale read(const char* panel) const {
    const uint32_t scale = *reinterpret_cast<const uint16_t*>(panel + scale_at_);
    const uint32_t zero = has_zeros_ ? reinterpret_cast<const uint8_t*>(panel)[zero_at_] : 8;
    if constexpr (kIsHalf<Type>) {  // -1024 - zero, and -64 - zero
      return {scale, fma_f16x2(zero * 0x00010001 + 0xE400E400, 0x3C003C00, 0x63800000)};
    } else {  // 64 * scale, and -zero / 64
      return {times_bf16x2(twice<0>(scale), 0x42804280), times_bf16x2(twice<0>(zero), 0xFF00FF00)};
    }
  }

  template <int Count, class Codes>
  static EP_DEVICE void expand(uint32_t (&fragments)[Count][4], const Scale (&scales)[2], int,
                               Codes codes) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        const uint32_t bytes = codes(row, k / 2) >> k % 2 * 8;
        fragments[k][row] = weights<0>(bytes, scales[row]);
        fragments[k][row + 2] = weights<1>(bytes, scales[row]);
      }
    }
  }

 private:
  // In FP16 a byte is added to 1024. Read as a BF16, it is its value times 2^-133.
  template <int High>
  static EP_DEVICE uint32_t weights(uint32_t bytes, Scale scale) {
    constexpr uint32_t kMask = 0x000F000F << 4 * High;
    if constexpr (kIsHalf<Type>) {
      const uint32_t codes = select_bits(kMask, bytes, 0x64006400);
      return times_f16x2(
          fma_f16x2(codes, High ? 0x2C002C00 : 0x3C003C00, twice<High>(scale.biases)),
          twice<0>(scale.factor));
    } else {
      return times_bf16x2(fma_bf16x2(bytes & kMask, High ? 0x7D007D00 : 0x7F007F00, scale.biases),
                          scale.factor);
    }
  }

  int panel_bytes_, scale_at_, zero_at_;
  bool has_zeros_;
};

// BF16 without zero points takes one product, as eight times a scale is exact.
class SymmetricInt4Codes {
 public:
  using Input = BFloat16;
  struct Scale {
    uint32_t factors, bias;  // of the two low codes of a byte, and of the high ones
  };
  static constexpr bool kHasRecords = true, kHasFactors = false;
  static constexpr int kRecordBytes = 8;
  static constexpr float kUnit = 0x1p32f;

  EP_DEVICE explicit SymmetricInt4Codes(int record_bytes)
      : panel_bytes_(kRecordRows * record_bytes), scale_at_(team_lane() * record_bytes / 8 * 2) {}
  EP_DEVICE int panel_bytes() const { return panel_bytes_; }
  EP_DEVICE Scale read(const char* panel) const {  // times 2^101, 2^97 and -2^-29
    const uint32_t scale = twice<0>(*reinterpret_cast<const uint16_t*>(panel + scale_at_));
    return {times_bf16x2(scale, 0x70007200), times_bf16x2(scale, 0xB100B100)};
  }

  template <int Count, class Codes>
  static EP_DEVICE void expand(uint32_t (&fragments)[Count][4], const Scale (&scales)[2], int,
                               Codes codes) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [factors, bias] = scales[row];
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        const uint32_t bytes = codes(row, k / 2) >> k % 2 * 8;
        fragments[k][row] = fma_bf16x2(bytes & 0x000F000F, twice<0>(factors), bias);
        fragments[k][row + 2] = fma_bf16x2(bytes & 0x00F000F0, twice<1>(factors), bias);
      }
    }
  }

 private:
  int panel_bytes_, scale_at_;
};

// Calls `body` with a null pointer to the traits type of a format that has_records().
template <class Body>
void with_codes(WgmmaFormat format, Body body) {
  if (format == WgmmaFormat::int4) return body(static_cast<Int4Codes<BFloat16>*>(nullptr));
  if (format == WgmmaFormat::int4_fp16) return body(static_cast<Int4Codes<Float16>*>(nullptr));
  if (format == WgmmaFormat::int4_symmetric) return body(static_cast<SymmetricInt4Codes*>(nullptr));
  body(static_cast<Nvfp4Codes*>(nullptr));
}

}  // namespace ep
