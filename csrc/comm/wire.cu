// Tokens to a quantized wire, for transports that are not ours, and back, for experts that need it.
#include <algorithm>

#include "comm/comm_api.h"
#include "comm/wire_codecs.h"
#include "metrics/layer_timing.h"

namespace ep {
namespace {

constexpr int kThreads = 256, kMaxBlocks = 2048;

template <class Type, class Codec>
EP_KERNEL void quantize_kernel(WireRows args) {
  const int width = args.cols / kFp8Unit, parts = ceil_div(width, kWave);
  for (int job = grid_wave_index(); job < args.rows * parts; job += grid_wave_count()) {
    const int64_t row = job / parts;
    const int index = job % parts * kWave + lane_index();
    Unit<Type> unit = {};
    if (index < width) unit = static_cast<const Unit<Type>*>(args.values)[row * width + index];
    const auto quantized = Codec::quantize(unit, args.encoding);
    if (index < width) Codec::store(quantized, args.codes, args.scales, row, width, index);
  }
}

template <class Type, class Codec>
EP_KERNEL void dequantize_kernel(DequantizeArgs args) {
  const WireRows& rows = args.rows;
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(args.span);
  const int width = rows.cols / kFp8Unit, parts = ceil_div(width, kWave);
  for (int job = grid_wave_index(); job < rows.rows * parts; job += grid_wave_count()) {
    const int64_t row = job / parts;
    const int index = job % parts * kWave + lane_index();
    bool live = false;
    for (int slot = 0; slot < args.topk; ++slot) live |= args.ids[row * args.topk + slot] >= 0;
    if (!live || index >= width) continue;

    float values[kFp8Unit];
    Codec::load(values, rows.codes, rows.scales, row, width, index, rows.encoding);
    Unit<Type> unit;
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) unit[i] = Type::narrow(values[i]);
    static_cast<Unit<Type>*>(rows.values)[row * width + index] = unit;
  }
}

int blocks_for(const WireRows& rows) {
  const int64_t units = int64_t{rows.rows} * rows.cols / kFp8Unit;
  return static_cast<int>(std::clamp<int64_t>(ceil_div<int64_t>(units, kThreads), 1, kMaxBlocks));
}

}  // namespace

void quantize_wire(WireRows rows, DType dtype, uintptr_t stream) {
  with_codec(dtype, rows.encoding, [&](auto type, auto codec) {
    launch(quantize_kernel<decltype(type), decltype(codec)>, blocks_for(rows), kThreads, stream,
           rows);
  });
}

void dequantize_wire(DequantizeArgs args, DType dtype, uintptr_t stream) {
  with_codec(dtype, args.rows.encoding, [&](auto type, auto codec) {
    launch(dequantize_kernel<decltype(type), decltype(codec)>, blocks_for(args.rows), kThreads,
           stream, args);
  });
}

}  // namespace ep
