// How kernels time and count a layer. ep_plugin/abi.py has the layout of a rank's Counters.
#pragma once

#include <cstdint>

#include "abi.h"

namespace ep {

// A kernel's part in measuring one phase of one layer. What is null is not done.
struct Span {
  uint64_t *start, *end;  // get the clock
  Counters* counters;
  uint64_t* per_expert;  // [num_experts], by local place
  int num_experts, batch, layer;
  bool alone;  // nothing is dispatched, so the experts are the whole layer
};

struct Routing {
  const int32_t* ids;         // [num_pairs]
  const int32_t* expert_map;  // [num_global], or null where ids are local already
  int num_pairs, topk, num_global, num_local;
};

// Bytes between this rank and others, out in dispatch and back in combine.
struct Traffic {
  uint64_t fixed_out, fixed_back;  // whatever the routing
  uint64_t row_out, row_back;      // for each token and each other rank that it goes to
  int rank, experts_per_rank;      // where rows are found from ids; else zero
};

struct MarkArgs {
  uint32_t* count;     // gains one. The span opens if it is then odd, and closes if it is even
  uint64_t* position;  // pinned host memory: gets the count above the tag
  uint32_t tag;
  Span span;
};

// An engine's ids may be 64 bits wide, have further columns, and name experts for padding too.
struct IdLayout {
  int row_words, slot_words;  // strides, in 32 bits
  const uint8_t* padding;     // [rows] or null; a marked row counts as ids of -1
};

struct CountLayerArgs {
  Span span;
  Routing routing;
  IdLayout layout;
  Traffic traffic;
  const uint64_t* starts;  // of the three phases, or null if they are in the counters
  const void* out;         // the layer's output, with a row for each row of ids
  int64_t num_values;
  bool counts_load;  // the ids are those that this rank's experts were given
  bool ends_layer;   // the ids are this rank's own
  int id_blocks;     // set by count_layer()
};

void stamp(Span span, uintptr_t stream);
void mark(MarkArgs args, uintptr_t stream);
void count_layer(CountLayerArgs args, DType dtype, uintptr_t stream);
void preload_metrics_kernels();

}  // namespace ep
