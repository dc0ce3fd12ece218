// The host's side of the Hopper kernels. They are built only for sm_90a.
// A WgmmaFormat is that of the weights. Activations have its input_dtype().
#pragma once

#include "abi.h"
#include "common/matrix.h"
#include "pairs/pairs_api.h"

namespace ep {

struct ConvertArgs {
  GroupArgs grouping;       // with ids, the rows are tokens; with tiles too, the pairs are sorted
  const void* x;            // [rows, cols]
  void* out;                // [rows, cols], as the format multiplies them
  float* scales;            // [rows, cols / 128] in FP8
  const int32_t* num_live;  // or null: only so many rows count
  int32_t* counters;        // out: zeros, for WgmmaArgs' draws and progress
  int num_counters;
  int rows, cols;
  int shared_rows;            // the first so many are a shared expert's, and count besides
  int segments, sort_blocks;  // set by convert_inputs()
};

struct WgmmaLaunch {
  bool wide;  // a block takes 256 weight rows at a time, and not 128
  int stages, blocks;
  int burst;        // so many steps' weights are asked for at once, which suits DRAM's pages
  bool reads_once;  // weights leave L2 first, even where other tiles need them
};

// The routed experts, or the shared one. That has a pair for each token, in their order.
struct WgmmaPart {
  Matrix matrices[2];  // gate and up, or down twice
  const char* inputs;  // tokens for gate and up; for down, what those wrote
  const float* input_scales;
  char* out;
  float* out_scales;
  int rows, cols;
};

// Down may write to the ranks that the tokens came from. Each has `pairs` consecutive ones.
// Aligned, as ptxas serializes the FP8 products if the arguments after it shift by 8 bytes.
struct alignas(16) WgmmaHomes {
  char* out[kMaxRanks];  // where this call's pair 0 would lie in each one's buffer
  int pairs, first;      // `first` is that pair's number among all ranks'
};

struct WgmmaArgs {
  GroupArgs grouping;        // without tiles, blocks sort for themselves
  WgmmaPart routed, shared;  // without a shared expert, the second has no rows
  bool gated;                // gate and up, and SwiGLU of the two
  int topk;
  float limit;
  int32_t* draws;  // counts the jobs that blocks have drawn; convert_inputs() zeroes it
  // Or null: [num_pairs + any shared expert's], zeroed with `draws`. At a tile's first pair, how
  // many of its rows gate and up have finished. Down then waits for those, and not for the whole
  // kernel.
  int32_t* progress;
  bool follows_routing;  // the kernel just before this one may still be writing ids or tiles
  WgmmaLaunch launch;
  WgmmaHomes homes;  // with any pairs, instead of routed.out
};

// All of a layer's experts for some tokens. It opens the span if asked, and with no homes it ends
// as sum_pairs() does.
struct WgmmaLayer {
  ExpertMatrices routed, shared;
  WgmmaFormat format, format_of_down;
  int hidden;
  float limit;
  Routing routing;
  const char* x;          // [tokens, hidden]
  const float* x_scales;  // if x is in FP8 already
  const float* weights;   // [tokens, topk]
  void* out;              // [tokens, hidden]
  Span span;
  bool opens;
  int route;
  int64_t scratch_limit;  // in bytes; it is kept if there is room for a slab of down's results
  int tile_rows;
  bool even_tiles;
  WgmmaLaunch launch;
  WgmmaHomes homes;  // with any pairs, their unweighted results go there, and nothing to `out`
};

// GGUF's formats come last, in their own order.
inline bool is_gguf(WgmmaFormat format) { return format >= WgmmaFormat::q4_0; }
inline GgufFormat as_gguf(WgmmaFormat format) {
  return static_cast<GgufFormat>(static_cast<int>(format) - static_cast<int>(WgmmaFormat::q4_0));
}

int64_t wgmma_scratch_bytes(const WgmmaLayer& layer);
void wgmma_experts(const WgmmaLayer& layer, uintptr_t scratch, uintptr_t stream);

void convert_inputs(ConvertArgs args, WgmmaFormat format, uintptr_t stream);
void wgmma_matmul(WgmmaArgs args, WgmmaFormat format, uintptr_t stream);
void wgmma_records_matmul(const WgmmaArgs& args, WgmmaFormat format, uintptr_t stream);
void wgmma_gguf_matmul(const WgmmaArgs& args, GgufFormat format, uintptr_t stream);

}  // namespace ep
