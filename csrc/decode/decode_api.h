// All of a layer's experts for a few tokens, in two launches. Activations keep their 16 bits.
#pragma once

#include "abi.h"
#include "common/matrix.h"
#include "metrics/metrics_api.h"

namespace ep {

struct DecodeExperts : ExpertMatrices {
  uint16_t* middle;  // scratch [experts with a token, tokens, inner]; for mat-vec, [pairs, inner]
};

struct DecodeArgs {
  DecodeExperts parts[2];  // the shared expert, whose inner size may be zero, and the routed ones
  Routing routing;
  const float* weights;  // [tokens, topk]
  const uint16_t* x;     // [tokens, hidden]
  uint16_t* out;         // [tokens, hidden]
  int tokens, hidden;
  float limit;
  Span span;  // opened, counted in, and ended if the experts are alone
  int route;
  int units;               // that the GPU computes with
  bool down_starts_early;  // set by decode_experts()
};

// On Hopper, for up to kFewTokens and kFewPairs.
void decode_experts(DecodeArgs args, WgmmaFormat format, uintptr_t stream);

// On any GPU, for up to kMatvecTokens and kMatvecPairs, with no shared expert. `encoding` is that
// of FP8 weights.
void matvec_experts(DecodeArgs args, WgmmaFormat format, Encoding encoding, uintptr_t stream);

}  // namespace ep
