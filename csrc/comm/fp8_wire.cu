// Tokens to the FP8 wire, for transports that are not ours, and back, for experts that are not FP8.
#include <algorithm>

#include "comm/comm_api.h"
#include "common/fp8_quantize.h"
#include "metrics/layer_timing.h"

namespace ep {
namespace {

constexpr int kThreads = 256, kMaxBlocks = 2048;

template <class Type>
EP_KERNEL void quantize_kernel(Fp8Rows args) {
  const int width = args.cols / kFp8Unit, parts = ceil_div(width, kWave);
  for (int job = grid_wave_index(); job < args.rows * parts; job += grid_wave_count()) {
    const int64_t row = job / parts;
    const int index = job % parts * kWave + lane_index();
    Unit<Type> unit = {};
    if (index < width) unit = static_cast<const Unit<Type>*>(args.values)[row * width + index];
    const Quantized quantized = quantize_unit(unit, args.encoding);
    if (index < width) store_unit(quantized, args.codes, args.scales, row, width, index);
  }
}

template <class Type>
EP_KERNEL void dequantize_kernel(DequantizeArgs args) {
  const Fp8Rows& rows = args.rows;
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(args.span);
  const int width = rows.cols / kFp8Unit, parts = ceil_div(width, kWave);
  for (int job = grid_wave_index(); job < rows.rows * parts; job += grid_wave_count()) {
    const int64_t row = job / parts;
    const int index = job % parts * kWave + lane_index();
    bool live = false;
    for (int slot = 0; slot < args.topk; ++slot) live |= args.ids[row * args.topk + slot] >= 0;
    if (!live || index >= width) continue;

    const auto codes = static_cast<const Bytes16*>(rows.codes)[row * width + index];
    const float scale = rows.scales[row * ceil_div(width, kUnitsPerScale) + index / kUnitsPerScale];
    uint32_t words[kFp8Unit / 4];
    __builtin_memcpy(words, &codes, sizeof words);
    Unit<Type> unit;
#pragma unroll
    for (int i = 0; i < kFp8Unit; ++i) {
      unit[i] = Type::narrow(decode_fp8(words[i / 4] >> i % 4 * 8 & 0xFF, rows.encoding) * scale);
    }
    static_cast<Unit<Type>*>(rows.values)[row * width + index] = unit;
  }
}

int blocks_for(const Fp8Rows& rows) {
  const int64_t units = int64_t{rows.rows} * rows.cols / kFp8Unit;
  return static_cast<int>(std::clamp<int64_t>(ceil_div<int64_t>(units, kThreads), 1, kMaxBlocks));
}

}  // namespace

void quantize_wire(Fp8Rows rows, DType dtype, uintptr_t stream) {
  with_dtype(dtype, [&](auto type) {
    launch(quantize_kernel<decltype(type)>, blocks_for(rows), kThreads, stream, rows);
  });
}

void dequantize_wire(DequantizeArgs args, DType dtype, uintptr_t stream) {
  with_dtype(dtype, [&](auto type) {
    launch(dequantize_kernel<decltype(type)>, blocks_for(args.rows), kThreads, stream, args);
  });
}

}  // namespace ep
