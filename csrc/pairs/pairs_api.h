// (token, slot) pairs: sorted by expert before the grouped matmuls, and summed after them.
#pragma once

#include <cstdint>

#include "abi.h"
#include "metrics/metrics_api.h"

namespace ep {

constexpr int kBand = 8;

// Consecutive grouped pairs of one expert. Unused tiles have no rows.
struct alignas(16) Tile {
  int32_t expert, first_row, num_rows;
  int16_t place, band;  // an expert's tiles come in bands of up to kBand: this one's place and size
};
static_assert(sizeof(Tile) == kTileWords * sizeof(int32_t));

struct GroupArgs {
  const int32_t* ids;         // [num_pairs]
  const int32_t* expert_map;  // [num_global], or null where ids are local already
  int32_t* pair_expert;       // out [num_pairs]: the local expert, or -1
  int32_t* grouped_pairs;     // out [num_pairs]: the live pairs, by expert
  int32_t* num_live;          // out: of the pairs, and from group_pairs() then of the tiles
  Tile* tiles;                // out [max_tiles]
  int num_pairs, num_global, num_local, tile_rows, max_tiles;
  Span span;        // opened
  bool even_tiles;  // an expert's are of about one size, for where a small one costs much
};

struct SumArgs {
  const void* pair_rows;       // [num_tokens * topk, hidden]
  const int32_t* pair_expert;  // [num_tokens * topk]
  void* out;                   // [num_tokens, hidden]
  int num_tokens, topk, hidden;
  int out_stride;  // of its rows; above `hidden` where this call has only some columns
  Span span;
  Routing routing;  // what pair_expert came from; may stand in for it
  bool counts;      // the routing, in the span
  int route;        // in a call's last chunk, which counts it and may end the layer; else -1
  const float* pair_weights;   // [num_tokens * topk], or null where the rows are weighted
  const void* shared_rows;     // [num_tokens, hidden] or null: added where a token has a valid id
  int counting_blocks, parts;  // set by sum_pairs()
};

void group_pairs(GroupArgs args, uintptr_t stream);
void sum_pairs(SumArgs args, DType dtype, uintptr_t stream);

}  // namespace ep
