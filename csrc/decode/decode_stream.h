// A team's own ring of stages, which it fills and empties by itself.
//
// A run is 16 rows of one expert, as two halves, and the inputs that they multiply. A block's runs
// follow one another, and its teams take their steps in turn.
#pragma once

#include "decode/decode_api.h"
#include "decode/decode_formats.h"

namespace ep {

constexpr int kHalfRows = 8, kTileRows = 2 * kHalfRows;
constexpr int kInputBytes = 2 * kWgmmaStep;  // of a token in a step
// Copies to shared memory are slower by up to a third unless their lines are whole there too.
constexpr int kLineBytes = 128;
constexpr int kNoteBytes = kLineBytes;  // a word of scales for each row, and the live tokens

// A stage has the weights, the notes and the inputs.
EP_ANYWHERE constexpr int stage_bytes(int inputs_per_piece, int tokens) {
  return kTileRows * kInputBytes / inputs_per_piece + kNoteBytes + tokens * kInputBytes;
}

#ifdef EP_HAS_MMA

struct Run {
  const Matrix* halves[2];
  int expert, rows[2];     // the first of each half
  const uint16_t* inputs;  // [tokens, cols]
  int cols;
  uint32_t live;  // a bit for each token
};

// `Runs` has `count`, `steps(index)` and `operator[](index)`.
template <class Format, class Runs>
class Stream {
  static constexpr int kRowBytes = kInputBytes / Format::kInputs, kPieces = kRowBytes / kPackBytes;
  static constexpr int kPassRows = kTeam / kPieces;  // that the team copies at once
  static constexpr int kNotes = kTileRows * kRowBytes, kInputs = kNotes + kNoteBytes;

 public:
  EP_DEVICE Stream(const Runs& runs, char* rings, int stages, int tokens)
      : runs_(runs),
        stages_(stages),
        tokens_(tokens),
        stage_bytes_(stage_bytes(Format::kInputs, tokens)),
        ring_(rings + team_index() * stages * stage_bytes_) {}

  // Fills the ring, before the first step. The weights may be asked for in an earlier call.
  EP_DEVICE void fill(bool weights, bool inputs) {
    run_ = 0;
    step_ = team_index();
    seek();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) fill(at(stage), weights, inputs);
  }

  // Adds the team's next step to the sums of its live tokens.
  EP_DEVICE void add_step(Sums& sums) {
    char* stage = at(stage_);
    stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
    wait_for_copies(stages_ - 1);
    team_barrier();
    multiply(stage, sums);
    team_barrier();
    fill(stage, true, true);
  }

  // Whether all has been asked for.
  EP_DEVICE bool has_ended() const { return run_ >= runs_.count; }

 private:
  EP_DEVICE char* at(int stage) const { return ring_ + stage * stage_bytes_; }

  // Neighbouring rows are read together, so they lie in different banks.
  static EP_DEVICE int place_of(int row, int piece) {
    return row * kRowBytes + (kPieces > 4 ? piece ^ row % 2 * 4 : piece) * kPackBytes;
  }

  EP_DEVICE void fill(char* stage, bool weights, bool inputs) {
    const bool copies = !has_ended();
    if (copies && weights) copy_weights(stage);
    if (copies && inputs) copy_inputs(stage);
    commit_copies();
    step_ += blockDim.x / kTeam;
    if (copies && step_ >= steps_) seek();
  }

  EP_DEVICE void seek() {
#pragma unroll 1
    while (!has_ended() && step_ >= (steps_ = runs_.steps(run_))) {
      step_ -= steps_;
      ++run_;
    }
    if (has_ended()) return;
    const Run run = runs_[run_];
    const int lane = team_lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = *run.halves[half];
      strides_[half] = static_cast<int>(matrix.row_stride);
      weights_[half] = matrix.data + run.expert * matrix.expert_stride +
                       int64_t{run.rows[half] + lane / kPieces} * strides_[half] +
                       lane % kPieces * kPackBytes;
    }
    if constexpr (Format::kScaleRows > 0) {
      const bool second = lane & kHalfRows;
      const Matrix& matrix = *(second ? run.halves[1] : run.halves[0]);
      const unsigned row = (second ? run.rows[1] : run.rows[0]) + lane % kHalfRows;
      scales_ = matrix.scales + run.expert * matrix.scales_expert_stride +
                row / Format::kScaleRows * matrix.scales_row_stride;
    }
    inputs_ = run.inputs + lane / 16 * run.cols + lane % 16 * 8;
    cols_ = run.cols;
    live_ = run.live;
  }

  EP_DEVICE void copy_weights(char* stage) const {
    const int lane = team_lane();
#pragma unroll
    for (int first = 0; first < kTileRows; first += kPassRows) {
      const int half = first / kHalfRows;
      const int offset = first % kHalfRows * strides_[half] + step_ * kRowBytes;
      char* target = stage + first * kRowBytes + place_of(lane / kPieces, lane % kPieces);
      start_copy(reinterpret_cast<Bytes16*>(target),
                 reinterpret_cast<const Bytes16*>(weights_[half] + offset));
    }
    auto* notes = reinterpret_cast<uint32_t*>(stage + kNotes);
    if (Format::kScaleRows > 0 && lane < kTileRows) {
      start_cached_copy(notes + lane, reinterpret_cast<const uint32_t*>(scales_) + step_);
    }
    notes[kTileRows] = live_;
  }

  EP_DEVICE void copy_inputs(char* stage) const {
    auto* target = reinterpret_cast<Bytes16*>(stage + kInputs) + team_lane();
    const uint16_t* source = inputs_ + step_ * kWgmmaStep;
    const uint32_t live = live_ >> team_lane() / 16;
#pragma unroll
    for (int token = 0; token < kFewTokens; token += 2) {
      if (token >= tokens_) break;
      if (live >> token & 1) {
        start_cached_copy(target + 16 * token, reinterpret_cast<const Bytes16*>(source + token * cols_));
      }
    }
  }

  static EP_DEVICE void multiply(const char* stage, Sums& sums) {
    const int quad = team_lane() / 4, place = team_lane() % 4;
    const auto* notes = reinterpret_cast<const uint32_t*>(stage + kNotes);
    const uint32_t live = notes[kTileRows], scales[] = {notes[quad], notes[kHalfRows + quad]};
    const auto* token = reinterpret_cast<const Bytes16*>(stage + kInputs + quad * kInputBytes);
    Sums part = {};
#pragma unroll
    for (int first = 0; first < kPieces; first += 4) {
      const int piece = first + place;
      const char* upper = stage + place_of(quad, piece);
      const Bytes16 rows[] = {*reinterpret_cast<const Bytes16*>(upper),
                              *reinterpret_cast<const Bytes16*>(upper + kHalfRows * kRowBytes)};
      Bytes16 inputs[Format::kInputs] = {};
#pragma unroll
      for (int i = 0; i < Format::kInputs; ++i) {
        if (live >> quad & 1) inputs[i] = token[piece * Format::kInputs + i];
      }
      Format::add(part, rows, scales, inputs);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (live >> (2 * place + i % 2) & 1) sums[i] += part[i] * Format::factor(scales[i / 2]);
    }
  }

  const Runs& runs_;
  const int stages_, tokens_, stage_bytes_;
  char* const ring_;
  int stage_ = 0;

  // The next step to ask for, and this lane's part in copying its run.
  int run_, step_, steps_ = 0, strides_[2], cols_;
  const char *weights_[2], *scales_;
  const uint16_t* inputs_;
  uint32_t live_;
};

#endif  // EP_HAS_MMA

}  // namespace ep
