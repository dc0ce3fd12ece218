// A team's own ring of stages, which it fills and empties by itself.
//
// A run is 16 rows of one expert, as two halves, and the inputs that they multiply. A block's runs
// follow one another, and its teams take their steps in turn. A step is one or two slabs of 128
// columns: with quantized weights the time goes on instructions, and two need fewer for each byte.
#pragma once

#include "common/activation_types.h"
#include "decode/decode_api.h"
#include "decode/decode_formats.h"

namespace ep {

constexpr int kHalfRows = 8, kTileRows = 2 * kHalfRows, kStages = 2;

// Copies to shared memory are slower by up to a third unless their lines are whole there too.
constexpr int kLineBytes = 128;

// A stage has the weights, a panel of scales for each slab and half, any factors of the rows, and
// each token's inputs.
template <class Rows, int Slabs>
struct Step {
  using Format = Rows;
  static constexpr int kInputs = Rows::kInputs, kSlabs = Slabs, kCols = Slabs * kWgmmaStep;
  static constexpr int kTokenBytes = 2 * kCols, kRowBytes = kTokenBytes / kInputs;
  static constexpr int kPanelBytes = kHalfRows * Rows::kRecordBytes;
  static constexpr int kScalesAt = kTileRows * kRowBytes,
                       kFactorsAt = kScalesAt + 2 * Slabs * kPanelBytes;
  static constexpr int kInputsAt =
      ceil_div(kFactorsAt + Rows::kHasFactors * 4 * kTileRows, kLineBytes) * kLineBytes;
  static_assert(kHalfRows == kRecordRows);

  static EP_ANYWHERE constexpr int bytes(int tokens) { return kInputsAt + tokens * kTokenBytes; }
};

struct Run {
  const Matrix* halves[2];
  int expert, rows[2];     // the first of each half
  const uint16_t* inputs;  // [tokens, cols]
  int cols;
  uint32_t live;  // a bit for each token
};

// `Runs` has `args`, `count`, `cols(index)` and `operator[](index)`.
template <class S, class Runs>
class Stream {
  using Format = typename S::Format;
  static constexpr int kPieces = S::kRowBytes / kPackBytes,
                       kTokenPieces = S::kTokenBytes / kPackBytes;

 public:
  EP_DEVICE Stream(const Runs& runs, char* rings, int tokens)
      : runs_(runs),
        format_(static_cast<int>(runs.args.parts[1].gate.scales_row_stride)),
        stages_{rings + team_index() * kStages * S::bytes(tokens)} {
    stages_[1] = stages_[0] + S::bytes(tokens);
  }

  // Fills the ring, before the first step. The weights may be asked for in an earlier call.
  EP_DEVICE void fill(bool weights, bool inputs) {
    run_ = 0;
    step_ = team_index();
    seek();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) refill(weights, inputs);
  }

  // Adds the team's next step to the sums of its live tokens.
  EP_DEVICE void add_step(Sums& sums) {
    wait_for_copies<kStages - 1>();
    team_barrier();
    multiply(stages_[0], lives_[0], sums);
    team_barrier();
    refill(true, true);
  }

  // Whether all has been asked for.
  EP_DEVICE bool has_ended() const { return run_ >= runs_.count; }

 private:
  // Neighbouring rows are read together, so they lie in different banks.
  static EP_DEVICE int place_of(int row, int piece) {
    return row * S::kRowBytes + (kPieces > 4 ? piece ^ row % 2 * 4 : piece) * kPackBytes;
  }

  // The oldest stage becomes the newest.
  EP_DEVICE void refill(bool weights, bool inputs) {
    char* stage = stages_[0];
    stages_[0] = stages_[1], stages_[1] = stage;
    lives_[0] = lives_[1], lives_[1] = live_;
    const bool copies = !has_ended();
    if (copies && weights) copy_weights(stage);
    if (copies && inputs) copy_inputs(stage);
    commit_copies();
    step_ += blockDim.x / kTeam;
    if (copies && step_ >= steps_) seek();
  }

  EP_DEVICE void seek() {
#pragma unroll 1
    while (!has_ended() && step_ >= (steps_ = runs_.cols(run_) / S::kCols)) {
      step_ -= steps_;
      ++run_;
    }
    if (has_ended()) return;
    const Run run = runs_[run_];
    const unsigned lane = team_lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = *run.halves[half];
      strides_[half] = static_cast<unsigned>(matrix.row_stride);
      weights_[half] = matrix.data + run.expert * matrix.expert_stride +
                       uint64_t{run.rows[half] + lane / kPieces} * strides_[half] +
                       lane % kPieces * kPackBytes;
    }
    if constexpr (Format::kScaleRows > 0) {
      const bool second = lane & kHalfRows;
      const Matrix& matrix = *(second ? run.halves[1] : run.halves[0]);
      const unsigned row = (second ? run.rows[1] : run.rows[0]) + lane % kHalfRows;
      const char* scales = matrix.scales + run.expert * matrix.scales_expert_stride +
                           row / Format::kScaleRows * matrix.scales_row_stride;
      if constexpr (Format::kHasRecords) {  // eight lanes copy a panel, eight bytes at a time
        slab_stride_ = static_cast<unsigned>(matrix.scales_step_stride);
        scales += lane % kHalfRows * (8 - matrix.scales_row_stride);
      }
      scales_ = scales + lane / kTileRows * slab_stride_;
    }
    inputs_ = reinterpret_cast<const Bytes16*>(run.inputs) + lane % kTokenPieces;
    width_ = run.cols / Pack<BFloat16>::kSize;
    live_ = run.live;
  }

  EP_DEVICE void copy_weights(char* stage) const {
    const int lane = team_lane();
    char* target = stage + place_of(lane / kPieces, lane % kPieces);
#pragma unroll
    for (int first = 0; first < kTileRows; first += kTeam / kPieces) {
      const int half = first / kHalfRows;
      const unsigned offset = first % kHalfRows * strides_[half] + step_ * S::kRowBytes;
      start_copy(reinterpret_cast<Bytes16*>(target + first * S::kRowBytes),
                 reinterpret_cast<const Bytes16*>(weights_[half] + offset));
    }
    if (Format::kScaleRows > 0 && lane < S::kSlabs * kTileRows) copy_scales(stage);
  }

  EP_DEVICE void copy_scales(char* stage) const {
    const int lane = team_lane();
    const char* source = scales_ + step_ * S::kSlabs * slab_stride_;
    if constexpr (Format::kHasRecords) {
      char* target =
          stage + S::kScalesAt + lane / kHalfRows * S::kPanelBytes + lane % kHalfRows * 8;
#pragma unroll
      for (int first = 0; first < S::kPanelBytes; first += 8 * kHalfRows) {
        if (first + lane % kHalfRows * 8 >= format_.panel_bytes()) continue;
        copy<Bytes8>(target + first, source + first);
      }
    } else {
      copy<uint32_t>(stage + S::kScalesAt + 4 * lane, source);
    }
    if (Format::kHasFactors && lane < kTileRows) {
      copy<float>(stage + S::kFactorsAt + 4 * lane, scales_ + steps_ * S::kSlabs * slab_stride_);
    }
  }

  template <class T>
  static EP_DEVICE void copy(char* target, const char* source) {
    start_cached_copy(reinterpret_cast<T*>(target), reinterpret_cast<const T*>(source));
  }

  EP_DEVICE void copy_inputs(char* stage) const {
    if (team_lane() >= kTokenPieces) return;
    auto* target = reinterpret_cast<Bytes16*>(stage + S::kInputsAt) + team_lane();
#pragma unroll 1
    for (uint32_t left = live_; left;) {
      const unsigned token = bit_length(left) - 1;
      left ^= 1 << token;
      start_cached_copy(target + token * kTokenPieces,
                        inputs_ + (token * width_ + step_ * kTokenPieces));
    }
  }

  // A token that is not live has whatever its column of the instruction held.
  EP_DEVICE void multiply(const char* stage, uint32_t live, Sums& sums) const {
    const int quad = team_lane() / 4, place = team_lane() % 4;
    const auto* token =
        reinterpret_cast<const Bytes16*>(stage + S::kInputsAt) + quad * kTokenPieces;
    Bytes16 inputs[Format::kInputs] = {};
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      const char* panels = stage + S::kScalesAt + 2 * slab * S::kPanelBytes;
      const typename Format::Scale scales[] = {format_.read(panels),
                                               format_.read(panels + S::kPanelBytes)};
      Sums part = {};
#pragma unroll
      for (int first = 0; first < kPieces / S::kSlabs; first += 4) {
        const int piece = slab * kPieces / S::kSlabs + first + place;
        const char* upper = stage + place_of(quad, piece);
        const Bytes16 rows[] = {
            *reinterpret_cast<const Bytes16*>(upper),
            *reinterpret_cast<const Bytes16*>(upper + kHalfRows * S::kRowBytes)};
#pragma unroll
        for (int i = 0; i < Format::kInputs; ++i) {
          if (live >> quad & 1) inputs[i] = token[piece * Format::kInputs + i];
        }
        Format::add(part, rows, scales, inputs);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float factor = Format::factor(scales[i / 2]);
        if constexpr (Format::kHasFactors) {
          factor *= reinterpret_cast<const float*>(stage + S::kFactorsAt)[i / 2 * kHalfRows + quad];
        }
        if (live >> (2 * place + i % 2) & 1) sums[i] += part[i] * factor;
      }
    }
  }

  const Runs& runs_;
  const Format format_;
  char* stages_[kStages];  // from the oldest
  uint32_t lives_[kStages] = {};

  // The next step to ask for, and this lane's part in copying its run.
  int run_, step_, steps_ = 0;
  unsigned strides_[2], width_;
  const char* weights_[2];
  const char* scales_;
  unsigned slab_stride_ = 4 * Format::kScaleStride;
  const Bytes16* inputs_;
  uint32_t live_ = 0;
};

}  // namespace ep
