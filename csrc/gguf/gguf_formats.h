// The traits type of each of GGUF's formats. A thread works on one row of a panel, a step of 128
// columns at a time.
#pragma once

#include "gguf/gguf_grids.h"

namespace ep {

template <class Codes, class Scales>
struct Traits : Codes, Scales {};

// Calls `body` with the traits type of `format`, on the side where `body` can run.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Body>
[[gnu::always_inline]] EP_ANYWHERE inline void with_format(GgufFormat format, Body body) {
  switch (format) {
    case GgufFormat::q4_0:
      return body(Traits<PlainCodes<4>, HalfScales>{});
    case GgufFormat::q5_0:
      return body(Traits<PlainCodes<5>, HalfScales>{});
    case GgufFormat::q8_0:
      return body(Traits<PlainCodes<8>, HalfScales>{});
    case GgufFormat::q4_1:
      return body(Traits<PlainCodes<4>, HalfScalesAndMinimums>{});
    case GgufFormat::q5_1:
      return body(Traits<PlainCodes<5>, HalfScalesAndMinimums>{});
    case GgufFormat::q2_k:
      return body(Traits<ScaledCodes, Q2kScales>{});
    case GgufFormat::q3_k:
      return body(Traits<PlainCodes<3>, Q3kScales>{});
    case GgufFormat::q4_k:
      return body(Traits<PlainCodes<4>, SixBitScales>{});
    case GgufFormat::q5_k:
      return body(Traits<PlainCodes<5>, SixBitScales>{});
    case GgufFormat::q6_k:
      return body(Traits<PlainCodes<6>, Int8Scales>{});
    case GgufFormat::iq1_s:
      return body(Iq1S{});
    case GgufFormat::iq1_m:
      return body(Iq1M{});
    case GgufFormat::iq2_xxs:
      return body(Iq2Xxs{});
    case GgufFormat::iq2_xs:
      return body(Iq2Xs{});
    case GgufFormat::iq2_s:
      return body(Iq2S{});
    case GgufFormat::iq3_xxs:
      return body(Iq3Xxs{});
    case GgufFormat::iq3_s:
      return body(Iq3S{});
    case GgufFormat::iq4_nl:
      return body(Traits<LevelCodes, HalfScales>{});
    case GgufFormat::iq4_xs:
      return body(Traits<LevelCodes, Iq4XsScales>{});
    case GgufFormat::ggml_mxfp4:
      return body(Traits<LevelCodes, PowerScales>{});
  }
}

template <class F>
constexpr int kCodebookPieces = F::kHasCodebook ? (Codebook::kLevelWords + F::kEntries) / 4 : 0;

template <class F>
class Panel {
  using Record = typename F::Record;
  using Header = typename F::Header;
  static constexpr int kCodeBytes = kPanelRows * F::kPieces * sizeof(Bytes16);  // of a step
  static constexpr int kRecordBytes = kPanelRows * kSizeOf<Record>;
  static constexpr int kHeaderBytes = kPanelRows * kSizeOf<Header>;

 public:
  // `index` counts the panels from `data` on.
  EP_DEVICE Panel(const uint8_t* data, int64_t index, int steps)
      : codes_(data + index * (steps * (kCodeBytes + kRecordBytes) + steps / 2 * kHeaderBytes)),
        records_(steps * kCodeBytes),
        headers_(steps * (kCodeBytes + kRecordBytes)) {}

  EP_DEVICE PackedStep<F> load(int step, int row) const {
    PackedStep<F> packed;
    const auto* pieces = reinterpret_cast<const Bytes16*>(codes(step)) + row;
#pragma unroll
    for (int i = 0; i < F::kPieces; ++i) packed.pieces[i] = load_once(pieces + i * kPanelRows);
    if constexpr (kRecordBytes > 0) {
      packed.record = load_once(reinterpret_cast<const Record*>(records(step)) + row);
    }
    if constexpr (kHeaderBytes > 0) {
      packed.header = reinterpret_cast<const Header*>(headers(step))[row];
    }
    return packed;
  }

  EP_DEVICE const uint8_t* codes(int step) const { return codes_ + step * kCodeBytes; }
  EP_DEVICE const uint8_t* records(int step) const {
    return codes_ + (records_ + step * kRecordBytes);
  }
  EP_DEVICE const uint8_t* headers(int step) const {
    return codes_ + (headers_ + step / 2 * kHeaderBytes);
  }

 private:
  const uint8_t* codes_;
  int records_, headers_;  // offsets from there
};

// One step of one row, ready for dot products.
struct alignas(16) UnpackedStep {
  Bytes16 pieces[kStepCols / 16];  // of codes
  float factors[3 * kGroups];      // the scales, and then any biases
};

template <class F>
EP_DEVICE UnpackedStep unpack(const PackedStep<F>& packed, int step, const Codebook& codebook) {
  UnpackedStep row = {};
#pragma unroll
  for (int i = 0; i < kStepCols / 16; ++i) {
    const auto word = [&](int place) { return F::codes(packed, i / 2, i % 2, place, codebook); };
    row.pieces[i] = Bytes16{word(0), word(1), word(2), word(3)};
  }
  F::decode(packed, step, row.factors);
  return row;
}

}  // namespace ep
