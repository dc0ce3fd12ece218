// Lays out a call's scratch memory, and launches its kernels in order. A prompt runs outside
// graphs, and its step waits for the host, so none of this is left to Python.
#include <algorithm>

#include "hopper/hopper_api.h"

namespace ep {
namespace {

int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

// Hands out consecutive parts of one buffer. With none, it only adds up their sizes.
struct Scratch {
  static constexpr int kAlignment = 512;
  uintptr_t start;
  int64_t bytes = 0;

  template <class T>
  T* take(int64_t count) {
    const auto part = reinterpret_cast<T*>(start + bytes);
    bytes += pieces(count * sizeof(T), kAlignment) * kAlignment;
    return part;
  }
};

// Rows as a format multiplies them: in 16 bits, or FP8 with scales.
struct Rows {
  char* values;
  float* scales;

  static Rows take(Scratch& scratch, int64_t count, bool in_fp8) {
    if (!in_fp8) return {scratch.take<char>(2 * count), nullptr};
    return {scratch.take<char>(count), scratch.take<float>(count / kFp8Block)};
  }

  Rows after(int64_t count) const {
    return scales ? Rows{values + count, scales + count / kFp8Block} : Rows{values + 2 * count};
  }
};

// Enough for any routing: each expert's first pair can open a tile, then every tile_rows.
int max_tiles(const Routing& routing, int tile_rows) {
  const int opened = std::min(routing.num_pairs, routing.num_local);
  return opened + (routing.num_pairs - opened) / tile_rows;
}

class Call {
 public:
  Call(const WgmmaLayer& layer, uintptr_t scratch) : layer_(layer), scratch_{scratch} {
    const Routing& routing = layer.routing;
    const int64_t pairs = routing.num_pairs, tokens = tokens_ = pairs / routing.topk;
    const WgmmaFormat format = layer.format;
    const bool scaled = format != WgmmaFormat::dense;  // only those need their inputs converted
    const bool in_fp8 = format == WgmmaFormat::fp8_block || format == WgmmaFormat::fp8_channel ||
                        format == WgmmaFormat::mxfp4_fp8;
    // A few pairs are sorted by each block that multiplies, which saves a kernel's latency.
    sorts_ = layer.launch.wide || pairs > kFewPairs;
    converts_ = scaled && !layer.x_scales;
    // A narrow block has only half of the values that share a scale.
    converts_between_ = scaled && !layer.launch.wide;

    grouping_ = {routing.ids,
                 routing.expert_map,
                 scratch_.take<int32_t>(pairs),
                 scratch_.take<int32_t>(pairs),
                 scratch_.take<int32_t>(1),
                 nullptr,
                 routing.num_pairs,
                 routing.num_global,
                 routing.num_local,
                 layer.tile_rows,
                 max_tiles(routing, layer.tile_rows)};
    grouping_.even_tiles = layer.even_tiles;
    if (sorts_) grouping_.tiles = scratch_.take<Tile>(grouping_.max_tiles);
    // One for each matmul, and then the tiles' progress.
    matmuls_ = 1 + pieces(layer.hidden, kWgmmaSlab);
    counters_ = matmuls_ + pairs + (layer.shared.inner ? tokens : 0);
    draws_ = scratch_.take<int32_t>(counters_);
    inputs_ = converts_ ? Rows::take(scratch_, tokens * layer.hidden, in_fp8)
                        : Rows{const_cast<char*>(layer.x), const_cast<float*>(layer.x_scales)};
    ahead_ = pieces(tokens * layer.shared.inner, layer.routed.inner);
    const int64_t values = (ahead_ + pairs) * layer.routed.inner;
    middle_ = Rows::take(scratch_, values, in_fp8);
    gated_ = converts_between_ ? Rows::take(scratch_, values, false) : middle_;

    // Any pair may be live, so down's results would need most of the memory. Summing them a slab of
    // columns at a time reads no weight twice, as chunks of tokens would.
    slab_ = layer.hidden;
    if (layer.homes.pairs) return;
    const int64_t shared_rows = layer.shared.inner ? tokens : 0;
    const int64_t room = layer.scratch_limit - scratch_.bytes - 2 * Scratch::kAlignment;
    constexpr int kUnit = 2 * kWgmmaStep;
    const int64_t fitting = std::max<int64_t>(room / (2 * (pairs + shared_rows)), kWgmmaSlab);
    const int64_t slabs = pieces(layer.hidden, fitting / kUnit * kUnit);
    slab_ = pieces(layer.hidden, slabs * kUnit) * kUnit;
    pair_rows_ = Rows::take(scratch_, pairs * slab_, false);
    if (shared_rows) shared_rows_ = Rows::take(scratch_, shared_rows * slab_, false);
  }

  // An engine measures its largest batch, so no smaller one may ask for more.
  int64_t scratch_bytes() const {
    return std::max(scratch_.bytes, slab_ < layer_.hidden ? layer_.scratch_limit : 0);
  }

  void launch(uintptr_t stream) const {
    const ExpertMatrices &routed = layer_.routed, &shared = layer_.shared;
    const int64_t ahead = int64_t{ahead_} * routed.inner;
    GroupArgs opening = grouping_;
    if (layer_.opens) opening.span = layer_.span;
    if (converts_ || sorts_) {
      convert_inputs({opening, layer_.x, inputs_.values, inputs_.scales, nullptr, draws_,
                      sorts_ ? counters_ : 0, converts_ ? tokens_ : 0, layer_.hidden,
                      shared.inner ? tokens_ : 0},
                     layer_.format, stream);
      opening = grouping_;
    }

    // Unless a kernel comes between them, down starts on each tile as gate and up finish it.
    int32_t* progress = sorts_ && !converts_between_ ? draws_ + matmuls_ : nullptr;
    const int topk = layer_.routing.topk;
    wgmma_matmul({opening, gate_and_up(routed, gated_.after(ahead)), gate_and_up(shared, gated_),
                  true, topk, layer_.limit, draws_, progress, sorts_ || !converts_, layer_.launch},
                 layer_.format, stream);
    if (converts_between_) {
      convert_inputs({{},
                      gated_.values,
                      middle_.values,
                      middle_.scales,
                      grouping_.num_live,
                      nullptr,
                      0,
                      ahead_ + grouping_.num_pairs,
                      routed.inner,
                      ahead_},
                     layer_.format_of_down, stream);
    }
    for (int first = 0, index = 1; first < layer_.hidden; first += slab_, ++index) {
      const int width = std::min(slab_, layer_.hidden - first);
      // A later slab waits for the whole sum before it, whose rows it overwrites.
      wgmma_matmul({grouping_, down(routed, middle_.after(ahead), pair_rows_, first, width),
                    down(shared, middle_, shared_rows_, first, width), false, topk, layer_.limit,
                    draws_ + index, first ? nullptr : progress, false, layer_.launch, layer_.homes},
                   layer_.format_of_down, stream);
      if (!layer_.homes.pairs) sum(first, width, stream);
    }
  }

 private:
  WgmmaPart gate_and_up(const ExpertMatrices& of, Rows out) const {
    if (!of.inner) return {};
    return {{of.gate, of.up}, inputs_.values, inputs_.scales, out.values,
            out.scales,       of.inner,       layer_.hidden};
  }

  // For so many columns of the result, from the `first`.
  WgmmaPart down(const ExpertMatrices& of, Rows inputs, Rows out, int first, int width) const {
    if (!of.inner) return {};
    const int rows_of_a_scale = layer_.format_of_down == WgmmaFormat::fp8_block ? kFp8Block : 1;
    Matrix rest = of.down;
    rest.data += first * rest.row_stride;
    rest.scales += first / rows_of_a_scale * rest.scales_row_stride;
    return {{rest, rest}, inputs.values, inputs.scales, out.values, nullptr, width, of.inner};
  }

  void sum(int first, int width, uintptr_t stream) const {
    const bool is_last = first + width == layer_.hidden;
    sum_pairs({pair_rows_.values, grouping_.pair_expert, static_cast<uint16_t*>(layer_.out) + first,
               tokens_, layer_.routing.topk, width, layer_.hidden, layer_.span, layer_.routing,
               is_last, is_last ? layer_.route : -1, layer_.weights, shared_rows_.values},
              input_dtype(layer_.format), stream);
  }

  const WgmmaLayer& layer_;
  Scratch scratch_;
  int tokens_, matmuls_, counters_, slab_;
  // SwiGLU's results of the shared expert fill so many rows ahead of the pairs', whatever their own
  // width, so that one launch converts both.
  int ahead_;
  bool sorts_, converts_, converts_between_;
  GroupArgs grouping_;
  int32_t* draws_;
  Rows inputs_, gated_, middle_, pair_rows_{}, shared_rows_{};
};

}  // namespace

int64_t wgmma_scratch_bytes(const WgmmaLayer& layer) { return Call(layer, 0).scratch_bytes(); }

void wgmma_experts(const WgmmaLayer& layer, uintptr_t scratch, uintptr_t stream) {
  Call(layer, scratch).launch(stream);
}

}  // namespace ep
