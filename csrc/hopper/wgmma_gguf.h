// GGUF's packed panels as a format of the wgmma kernel, for any traits type of gguf_formats.h.
// Each lane widens its codes to BF16 and scales them, in the registers that wgmma reads.
#pragma once

#include "common/fp8_quantize.h"
#include "gguf/gguf_formats.h"
#include "hopper/wgmma_pipeline.h"

namespace ep {

// Of each 16 codes a lane has four neighbours, where wgmma expects two of each half. The inputs are
// shuffled to match: of eight words, the even ones come first.
struct GgufInputs {
  static constexpr bool kConverts = true;

  template <class Piece>
  static EP_DEVICE Unit<BFloat16> gather(Piece piece, int index) {
    const Bytes16 first = *static_cast<const Bytes16*>(piece(2 * index));
    const Bytes16 second = *static_cast<const Bytes16*>(piece(2 * index + 1));
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i % 2 * 4 + i / 2] = word_of(i < 4 ? first : second, i % 4);
    Unit<BFloat16> unit;
    __builtin_memcpy(&unit, words, sizeof unit);
    return unit;
  }

  static EP_DEVICE void store(Unit<BFloat16> unit, bool live, void* out, float*, int64_t row,
                              int width, int index) {
    if (live) static_cast<Unit<BFloat16>*>(out)[row * width + index] = unit;
  }
};

// A stage has the codes of eight panels as they are stored. Its scales are their records, and then
// their headers.
template <class F>
struct Gguf : GgufInputs {
  using Record = typename F::Record;
  using Header = typename F::Header;

  static constexpr int kDepth = kStepCols, kRowBytes = F::kPieces * sizeof(Bytes16), kSlabs = 2;
  static constexpr bool kExpands = true;
  static int scale_bytes(int rows, int) { return rows * (kSizeOf<Record> + kSizeOf<Header>); }

  // Where the parts of a job's panels lie, in the order of a stage.
  class Source {
   public:
    // `rows` are the first of each half.
    EP_DEVICE Source(const WgmmaPart& part, int expert, const int (&rows)[kHalves])
        : halves_{panel_at(part, 0, expert, rows[0]), panel_at(part, 1, expert, rows[1])},
          stride_(part.matrices[0].row_stride * kPanelRows) {}

    // For one thread.
    EP_DEVICE void copy_codes(const StageRing& ring, int step, uint64_t policy) const {
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        copy_run(ring.weights() + i * kPanelBytes, of_half(i).codes(step) + place(i, 0),
                 kPanelBytes, ring.filled(), policy);
      }
    }

    // For a warp.
    EP_DEVICE void copy_scales(const StageRing& ring, int step) const {
      const int own = 16 * lane_index();
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        if constexpr (constexpr int bytes = kPanelRows * kSizeOf<Record>; bytes > 0) {
          copy_bytes<16>(ring.scales() + i * bytes + own, of_half(i).records(step) + place(i, own),
                         own < bytes);
        }
        if constexpr (constexpr int bytes = kPanelRows * kSizeOf<Header>; bytes > 0) {
          copy_bytes<16>(ring.scales() + kHeaders + i * bytes + own,
                         of_half(i).headers(step) + place(i, own), own < bytes);
        }
      }
    }

   private:
    static_assert(kPanelRows * sizeof(Record) <= 16 * kWave &&
                  kPanelRows * sizeof(Header) <= 16 * kWave);

    static EP_DEVICE Panel<F> panel_at(const WgmmaPart& part, int half, int expert, int row) {
      const Matrix& matrix = part.matrices[half];
      return {reinterpret_cast<const uint8_t*>(matrix.data + expert * matrix.expert_stride),
              row / kPanelRows, part.cols / kStepCols};
    }

    // Groups take turns with their halves, each of which is two panels.
    EP_DEVICE const Panel<F>& of_half(int panel) const { return halves_[panel / 2 % kHalves]; }
    EP_DEVICE uint32_t place(int panel, int offset) const {
      return (panel / 4 * 2 + panel % 2) * stride_ + offset;
    }

    const Panel<F> halves_[kHalves];
    const uint32_t stride_;
  };

  // One run of instructions has its weights expanded while the last is multiplied.
  template <int N>
  static EP_DEVICE void multiply(Sums (&sums)[kHalves], StageRing& ring, int group, int steps) {
    const int lane = lane_index(), first = group * kHalves * kGroupRows + own_row();
    // The four lanes of a quad have the same four rows, and each decodes the scales of one.
    const int decoded = opaque(first + lane % 4 / 2 * kGroupRows + lane % 2 * 8);
    const int pointed = opaque(row_offset(first - lane / 4 + lane % 16) + lane / 16 * kPieceBytes);
    const int own = opaque(row_offset(first));
    const uint32_t signs = opaque(0x80808080);  // in a register, it joins the masks' instructions
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      const Factors factors = decode(stored_row(ring, decoded), step);
      // Without the shuffle, each instruction would wait for its descriptor to change registers.
      const Shared inputs = team_uniform(ring.inputs(0)), apart = ring.inputs(1) - ring.inputs(0);
#pragma unroll
      for (int run = 0; run < kHalves * kSlabs; ++run) {
        const int half = run % kHalves, slab = run / kHalves;
        PackedStep<F> rows[2];
        if constexpr (kReadsRows) {
#pragma unroll
          for (int i = 0; i < 2; ++i) rows[i] = stored_row(ring, first + half * kGroupRows + 8 * i);
        } else {
          const Shared codes = ring.weights() + half * kGroupRows * kRowBytes;
          read_places(rows, codes + pointed, codes + own, slab);
        }
        uint32_t fragments[kRun][4];
        expand(fragments, rows, {from_shared<char>(0), ring.codebook()}, factors, signs, half,
               slab);
        for (auto& fragment : fragments) pin(fragment);
        begin_products();
#pragma unroll
        for (int k = 0; k < kRun; ++k) {
          add_bf16_product<N>(sums[half], fragments[k],
                              describe_lines(inputs + slab * apart) + 2 * k);
        }
        commit_products();
        wait_for_products<1>();
      }
      // With products running into the next step, ptxas serializes all.
      wait_for_products<0>();
      release(ring.emptied());
    }
  }

 private:
  static constexpr int kPanels = 2 * kHalves * kGroupRows / kPanelRows;
  static constexpr int kPanelBytes = kPanelRows * kRowBytes, kPieceBytes = kPanelRows * 16;
  static constexpr int kHeaders = kPanels * kPanelRows * kSizeOf<Record>;
  static constexpr int kRun = 4;  // instructions, for two groups of codes and one slab of inputs

  static EP_DEVICE int row_offset(unsigned row) {
    return row / kPanelRows * kPanelBytes + row % kPanelRows * 16;
  }

  // With fewer than four pieces, the lanes of a quad need the same words, and each reads them.
  static constexpr bool kReadsRows = F::kPieces < kGroups;

  // The compiler leaves out what is not used.
  static EP_DEVICE PackedStep<F> stored_row(const StageRing& ring, int row) {
    PackedStep<F> stored = {};
    if constexpr (kReadsRows) {
#pragma unroll
      for (int i = 0; i < F::kPieces; ++i) {
        stored.pieces[i] =
            *from_shared<Bytes16>(ring.weights() + row_offset(row) + i * kPieceBytes);
      }
    }
    if constexpr (kSizeOf<Record> > 0) stored.record = from_shared<Record>(ring.scales())[row];
    if constexpr (kSizeOf<Header> > 0) {
      stored.header = from_shared<Header>(ring.scales() + kHeaders)[row];
    }
    return stored;
  }

  // Otherwise a lane reads only its own codes of a slab, into the first place of the first groups.
  // `pointed` is what this lane names to load_fragments(), and `own` is its first row.
  static EP_DEVICE void read_places(PackedStep<F> (&rows)[2], Shared pointed, Shared own,
                                    int slab) {
    constexpr int kPerGroup = F::kPieces == 8 ? 2 : 1;
    uint32_t words[kPerGroup][4];  // of a piece: for each row, then for the next piece
#pragma unroll
    for (int i = 0; i < kPerGroup; ++i) {
      load_fragments(words[i],
                     from_shared<char>(pointed + 2 * (kPerGroup * slab + i) * kPieceBytes));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Bytes16* pieces = rows[row].pieces;
#pragma unroll
      for (int i = 0; i < 2 * kPerGroup; ++i) pieces[i] = {words[i / 2][i % 2 * 2 + row]};
#pragma unroll
      for (int i = kGroups * kPerGroup; i < F::kPieces; ++i) {
        const Bytes8 bits = from_shared<Bytes8>(own + i * kPieceBytes + row * 8 * 16)[slab];
        pieces[i] = {word_of(bits, 0) >> threadIdx.x % 4, word_of(bits, 1) >> threadIdx.x % 4};
      }
    }
  }

  // Two BF16 for each bias: the scale and that. Without biases, the scales of a group's halves.
  static constexpr int kFactorWords = F::kBiases ? F::kBiases : kGroups;
  struct Factors {
    uint32_t words[kFactorWords];
  };

  static EP_DEVICE Factors decode(const PackedStep<F>& stored, unsigned step) {
    constexpr int kPerGroup = F::kScales / kGroups;
    static_assert(kPerGroup == 1 || !F::kBiases);
    float all[3 * kGroups];
    F::decode(stored, step, all);
    Factors factors;
#pragma unroll
    for (int i = 0; i < kFactorWords; ++i) {
      const int group = i * kGroups / kFactorWords;
      float second = F::kBiases ? all[kGroups + group] : 128 * all[kPerGroup * (group + 1) - 1];
      if (kFactorWords > kGroups && i % 2 == 0) second += all[2 * kGroups + group];
      factors.words[i] = to_bf16x2(128 * all[kPerGroup * group], second);
    }
    return factors;
  }

  static EP_DEVICE void expand(uint32_t (&fragments)[kRun][4], const PackedStep<F> (&rows)[2],
                               const Codebook& codebook, const Factors& factors, uint32_t signs,
                               int half, int slab) {
    const int first_group = kReadsRows ? 2 * slab : 0, place = kReadsRows ? threadIdx.x % 4 : 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t both;
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        if (k % 2 == 0 || kFactorWords > kGroups) {
          const int word = (kRun * slab + k) * kFactorWords / (2 * kGroups);
          both = __shfl_sync(~0u, factors.words[word], 2 * half + row, 4);
        }
        const uint32_t codes =
            F::codes(rows[row], first_group + k / 2, k % 2, place, codebook) ^ signs;
        fragments[k][row] = weights(__byte_perm(codes, 0, 0x4140), both, k % 2);
        fragments[k][row + 2] = weights(__byte_perm(codes, 0, 0x4342), both, k % 2);
      }
    }
  }

  // Read as a BF16, any byte is its value times 2^-133, as subnormals run on into the next binade.
  // So the first product is exact: the signed code over 128.
  static EP_DEVICE uint32_t weights(uint32_t bytes, uint32_t factors, bool second_half) {
    constexpr uint32_t kTwoTo126 = 0x7E807E80, kMinusOne = 0xBF80BF80;
    const uint32_t codes = fma_bf16x2(bytes, kTwoTo126, kMinusOne);
    const uint32_t low = twice<0>(factors), high = twice<1>(factors);
    if constexpr (F::kBiases > 0) return fma_bf16x2(codes, low, high);
    return times_bf16x2(codes, second_half ? high : low);
  }
};

template <class Format>
constexpr bool kIsGguf = std::is_base_of_v<GgufInputs, Format>;

// Between the sizes of instruction that a format has loops for. GGUF's are many to compile, and
// those of few bits take as long to expand as to multiply by 64 pairs.
template <class Format>
constexpr int kPairsApart = 16;
template <class F>
constexpr int kPairsApart<Gguf<F>> = F::kPieces < kGroups ? 64 : 32;

template <class F>
constexpr int kCodebookBytes<Gguf<F>> = kCodebookPieces<F> * sizeof(Bytes16);

}  // namespace ep
