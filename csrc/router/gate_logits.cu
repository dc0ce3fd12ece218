// The gate's matmul for a few tokens, whose time is latency: each thread asks for all that it needs
// at once, and for the weights before the last kernel has ended.
#include "common/activation_types.h"
#include "common/thread_utils.h"
#include "router/router_api.h"

namespace ep {
namespace {

constexpr int kThreads = 512, kRows = 2;  // of a block
constexpr int kPackSize = Pack<BFloat16>::kSize, kPacks = kMaxGateCols / kPackSize / kThreads;

EP_DEVICE float add_products(Bytes16 a, Bytes16 b, float sum) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t left = word_of(a, i), right = word_of(b, i);
    sum = fmaf(bits_to_float(left << 16), bits_to_float(right << 16), sum);
    sum = fmaf(bits_to_float(left & 0xFFFF0000), bits_to_float(right & 0xFFFF0000), sum);
  }
  return sum;
}

// Rows past the last one repeat it, so that the loads take no branch.
template <int Rows>
EP_DEVICE void load_rows(Bytes16 (&packs)[Rows][kPacks], const void* matrix, int first, int rows,
                         int cols) {
  const int width = cols / kPackSize;
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    const Bytes16* source =
        static_cast<const Bytes16*>(matrix) + min_of(first + row, rows - 1) * width;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int index = i * kThreads + threadIdx.x;
      packs[row][i] = index < width ? source[index] : Bytes16{};
    }
  }
}

template <int Tokens>
EP_BOUNDED_KERNEL(kThreads, 1)
void gate_kernel(GateArgs args) {
  constexpr int kTeams = kThreads / kTeam, kSums = Tokens * kRows;
  EP_SHARED(float, parts, kSums* kTeams);
  Bytes16 weights[kRows][kPacks], inputs[Tokens][kPacks];
  let_next_kernel_start();
  load_rows(weights, args.gate, blockIdx.x * kRows, args.experts, args.hidden);
  wait_for_last_kernel();
  load_rows(inputs, args.x, 0, args.tokens, args.hidden);
#pragma unroll
  for (int index = 0; index < kSums; ++index) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      sum = add_products(weights[index % kRows][i], inputs[index / kRows][i], sum);
    }
    sum = team_total(sum);
    if (team_lane() == 0) parts[threadIdx.x / kTeam * kSums + index] = sum;
  }
  block_barrier();
  const int token = threadIdx.x / kRows, expert = blockIdx.x * kRows + threadIdx.x % kRows;
  if (token >= args.tokens || expert >= args.experts) return;
  float sum = 0;
#pragma unroll
  for (int team = 0; team < kTeams; ++team) sum += parts[team * kSums + threadIdx.x];
  store_as(args.dtype, args.logits, token * args.experts + expert, sum);
}

}  // namespace

void gate_logits(GateArgs args, uintptr_t stream) {
  if (args.tokens > kFewTokens || args.hidden > kMaxGateCols || args.hidden % kPackSize) {
    throw std::invalid_argument("the gate kernel cannot take this shape");
  }
  const auto kernel = args.tokens == 1                ? gate_kernel<1>
                      : args.tokens <= kFewTokens / 2 ? gate_kernel<kFewTokens / 2>
                                                      : gate_kernel<kFewTokens>;
  share_units_with_large_blocks(kernel);
  launch_early(kernel, ceil_div(args.experts, kRows), kThreads, stream, args);
}

}  // namespace ep
