// A layer's router. ep_plugin/experts/router.py has its arithmetic in plain torch.
#pragma once

#include <cstdint>

#include "abi.h"

namespace ep {

struct GateArgs {
  const void *x, *gate;  // BF16 [tokens, hidden] and [experts, hidden]
  void* logits;          // out [tokens, experts]
  DType dtype;           // of the logits
  int tokens, experts, hidden;
};

struct ChoiceArgs {
  const void* logits;      // [tokens, experts]
  const float* bias;       // [experts] or null
  const uint8_t* padding;  // [tokens] or null: a marked token gets ids of -1
  float* weights;          // out [tokens, topk]
  int32_t* ids;            // out [tokens, topk]
  int tokens, experts, topk, groups, kept_groups;
  Scoring scoring;
  bool renormalize;
  float scale;
  int group_lanes;  // set by choose_experts()
};

void gate_logits(GateArgs args, uintptr_t stream);
void choose_experts(ChoiceArgs args, DType dtype, uintptr_t stream);

}  // namespace ep
