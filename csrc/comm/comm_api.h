// The quantized wires, and dispatch and combine over peer-mapped memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi.h"
#include "metrics/metrics_api.h"

namespace ep {

// wire.cu

struct WireRows {
  void* values;          // [rows, cols]
  void *codes, *scales;  // as the encoding's codec lays them out
  int rows, cols;
  Encoding encoding;
};

struct DequantizeArgs {
  WireRows rows;
  const int32_t* ids;  // [rows, topk]: a row whose ids are all negative is left out
  int topk;
  Span span;  // opened
};

void quantize_wire(WireRows rows, DType dtype, uintptr_t stream);
void dequantize_wire(DequantizeArgs args, DType dtype, uintptr_t stream);

// peer_dispatch_combine.cu

// In this rank's device memory, so that a replayed graph sees the current round.
struct PeerState {
  uint32_t round, finished_blocks, faults;
};
static_assert(sizeof(PeerState) == kStateWords * sizeof(uint32_t));
static_assert(offsetof(PeerState, round) == 0);

// One rank's view of one round.
struct Round {
  char* arenas[kMaxRanks];  // each starts with kFlagBytes of flags
  PeerState* state;
  Mailbox* mailbox;  // pinned: the host can use it while a kernel spins and after it traps
  uint32_t* routes;  // [num_tokens]: a bit for each rank that the token went to
  uint32_t tag;      // what all ranks must agree on: layer, family and bound
  int rank, num_ranks, num_tokens, bound, stages;
  int row_bytes;  // before any quantization; a multiple of 16
  Span span;
};

struct DispatchArgs {
  Round round;
  const void* x;          // [num_tokens, row_bytes]
  const int32_t* ids;     // [num_tokens, topk]
  const float* weights;   // [num_tokens, topk]
  const int32_t* owners;  // [num_experts]: the rank that holds each expert
  int topk, num_experts;
  Encoding encoding;
  size_t x_offset, scales_offset, ids_offset, weights_offset;  // within an arena
};

// What this rank dispatched, where the experts have sent a result back for each slot.
struct Slots {
  const int32_t* ids;     // [num_tokens, topk]
  const float* weights;   // [num_tokens, topk]
  const int32_t* owners;  // [num_experts]
  int topk, num_experts;
};

struct CombineArgs {
  Round round;
  void* out;                       // [num_tokens, row_bytes]
  const char* results[kMaxRanks];  // an allocation of each rank's, with the same rows as its arena
  Traffic traffic;
  Slots slots;  // with a topk, this rank's own results are [num_tokens, topk, row_bytes], in BF16
};

struct Geometry {
  Family family;
  int blocks, warps;
};

void preload_peer_kernels();
int resident_peer_blocks(Exchange phase, Family family, DType dtype, Encoding encoding, int warps);
void peer_dispatch(DispatchArgs args, DType dtype, Geometry geometry, uintptr_t stream);
void peer_combine(CombineArgs args, DType dtype, Geometry geometry, uintptr_t stream);

}  // namespace ep
