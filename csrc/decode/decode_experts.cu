// A decode step's experts, on Hopper's matrix cores. Its time is that of reading the
// weights, so tiles are small enough to spread even one expert over the whole GPU.
//
// The instruction has a column for each token, so nothing is sorted: each expert that has a token
// is visited once. The first kernel leaves SwiGLU times the router's weight. In the second, a block
// has 16 columns of the output and goes through all visits, so its product is the weighted sum.
// No block waits for another.
#include <algorithm>

#include "common/activation_types.h"
#include "decode/decode_stream.h"
#include "metrics/layer_timing.h"
#include "metrics/token_counts.h"

namespace ep {
namespace {

constexpr int kResidentThreads = 640;  // of a unit

// The first visit is the shared expert's, and has no steps if there is none.
struct Visits {
  int count;
  int experts[1 + kFewPairs];
  uint32_t live[1 + kFewPairs];  // a bit for each token
  int pair_experts[kFewPairs];
  float pair_weights[kFewPairs];
};

// For one team. Every block of both kernels finds the same order.
EP_DEVICE void find_visits(const DecodeArgs& args, Visits& visits) {
  static_assert(kFewPairs == 2 * kTeam);
  const Routing& routing = args.routing;
  const int lane = team_lane();
  int experts[2];
  uint32_t tokens[2], live[2] = {}, real = 0;
  bool opens[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = i * kTeam + lane, id = pair < routing.num_pairs ? routing.ids[pair] : -1;
    if (pair < routing.num_pairs) visits.pair_weights[pair] = args.weights[pair];
    visits.pair_experts[pair] = experts[i] = local_expert(routing, pair);
    tokens[i] = id >= 0 && id < routing.num_global ? 1u << pair / routing.topk : 0;
    opens[i] = experts[i] >= 0;
  }
#pragma unroll 4
  for (int pair = 0; pair < routing.num_pairs; ++pair) {
    const int other = team_read(pair < kTeam ? experts[0] : experts[1], pair % kTeam);
    const uint32_t token = team_read(pair < kTeam ? tokens[0] : tokens[1], pair % kTeam);
    real |= token;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (other != experts[i]) continue;
      live[i] |= token;
      opens[i] &= pair >= i * kTeam + lane;
    }
  }
  int count = 1;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t openers = team_ballot(opens[i]);
    const int visit = count + count_bits(openers & ((1u << lane) - 1));
    if (opens[i]) visits.experts[visit] = experts[i], visits.live[visit] = live[i];
    count += count_bits(openers);
  }
  if (lane == 0) visits.count = count, visits.experts[0] = 0, visits.live[0] = real;
}

// A token may name an expert more than once.
EP_DEVICE float weight_of(const DecodeArgs& args, const Visits& visits, int visit, int token) {
  float weight = visit == 0;
  for (int slot = 0; slot < args.routing.topk && visit > 0; ++slot) {
    const int pair = token * args.routing.topk + slot;
    if (visits.pair_experts[pair] == visits.experts[visit]) weight += visits.pair_weights[pair];
  }
  return weight;
}

EP_DEVICE uint16_t* middle_of(const DecodeArgs& args, int visit) {
  const DecodeExperts& part = args.parts[visit > 0];
  return part.middle + max_of(visit - 1, 0) * args.tokens * part.inner;
}

// A tile is 8 rows of gate and the same of up. Blocks take the tiles in turn, but only as many
// blocks as keep the last turn full: a few alone could not keep the memory busy.
struct SwigluRuns {
  const DecodeArgs& args;
  const Visits& visits;
  int shared_tiles, expert_tiles, blocks, count;

  EP_DEVICE SwigluRuns(const DecodeArgs& args, const Visits& visits) : args(args), visits(visits) {
    shared_tiles = args.parts[0].inner / kHalfRows;
    expert_tiles = args.parts[1].inner / kHalfRows;
    const unsigned tiles = shared_tiles + (visits.count - 1) * expert_tiles;
    blocks = tiles ? ceil_div(tiles, ceil_div(tiles, gridDim.x)) : 0;
    count =
        static_cast<int>(blockIdx.x) < blocks ? ceil_div<unsigned>(tiles - blockIdx.x, blocks) : 0;
  }

  struct Place {
    int visit, row;
  };
  EP_DEVICE Place place(int index) const {
    const int tile = index * blocks + blockIdx.x;
    if (tile < shared_tiles) return {0, tile * kHalfRows};
    const unsigned routed = tile - shared_tiles;
    return {static_cast<int>(1 + routed / expert_tiles),
            static_cast<int>(routed % expert_tiles * kHalfRows)};
  }

  EP_DEVICE int cols(int) const { return args.hidden; }
  EP_DEVICE Run operator[](int index) const {
    const auto [visit, row] = place(index);
    const DecodeExperts& part = args.parts[visit > 0];
    return {{&part.gate, &part.up}, visits.experts[visit], {row, row}, args.x, args.hidden,
            visits.live[visit]};
  }
};

struct DownRuns {
  const DecodeArgs& args;
  const Visits& visits;
  int count;

  EP_DEVICE int cols(int visit) const { return args.parts[visit > 0].inner; }
  EP_DEVICE Run operator[](int visit) const {
    const DecodeExperts& part = args.parts[visit > 0];
    const int row = blockIdx.x * kTileRows;
    return {{&part.down, &part.down},
            visits.experts[visit],
            {row, row + kHalfRows},
            middle_of(args, visit),
            part.inner,
            visits.live[visit]};
  }
};

// For one team of each block, while the router runs: brings the shared expert's first weights into
// L2, and the expert map. More bytes than these would only delay the router.
EP_DEVICE void read_ahead(const DecodeArgs& args) {
  constexpr int kBytes = 2 << 20, kPiece = 2048;  // of gate, and of up
  const DecodeExperts& shared = args.parts[0];
  const int at = (team_lane() * gridDim.x + blockIdx.x) * kPiece;
  if (at < kBytes &&
      at + kPiece <= (shared.inner - 1) * min_of(shared.gate.row_stride, shared.up.row_stride)) {
    prefetch_bytes(shared.gate.data + at, kPiece);
    prefetch_bytes(shared.up.data + at, kPiece);
  }
  const int expert = 8 * (blockIdx.x * kTeam + team_lane());
  if (args.routing.expert_map && expert < args.routing.num_global) {
    prefetch_word(args.routing.expert_map + expert);
  }
}

// The teams' sums of a tile, as [teams, tokens, rows].
class Totals {
 public:
  EP_DEVICE Totals(char* memory, int tokens)
      : sums_(reinterpret_cast<float*>(memory)), size_(tokens * kTileRows) {}

  EP_DEVICE void post(const Sums& sums) const {
    float* own = sums_ + team_index() * size_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = team_lane() % 4 * 2 + i % 2;
      const int index = token * kTileRows + i / 2 * kHalfRows + team_lane() / 4;
      if (index < size_) own[index] = sums[i];
    }
  }

  EP_DEVICE float read(int token, int row) const {
    float sum = 0;
#pragma unroll 4
    for (unsigned team = 0; team < blockDim.x / kTeam; ++team) {
      sum += sums_[team * size_ + token * kTileRows + row];
    }
    return sum;
  }

 private:
  float* const sums_;
  const int size_;
};

// Shared memory starts with two sets of Totals, which take turns, and then has the rings.
EP_ANYWHERE constexpr int totals_bytes(int teams, int tokens) {
  return ceil_div<int>(teams * tokens * kTileRows * sizeof(float), kLineBytes) * kLineBytes;
}

template <class S>
EP_BOUNDED_KERNEL(kResidentThreads, 1)
void swiglu_kernel(const EP_IN_PLACE DecodeArgs args) {
  EP_SHARED(Visits, visits, 1);
  const int teams = blockDim.x / kTeam, set = totals_bytes(teams, args.tokens);
  if (team_index() == teams - 1) read_ahead(args);
  wait_for_last_kernel();
  if (args.down_starts_early) let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) open_span(args.span);
  if (team_index() == 0) find_visits(args, *visits);
  block_barrier();

  const SwigluRuns runs(args, *visits);
  Stream<S, SwigluRuns> stream(runs, block_memory() + 2 * set, args.tokens);
  stream.fill(true, true);
  const int steps = args.hidden / S::kCols;
  int step = team_index();
#pragma unroll 1
  for (int index = 0; index < runs.count; ++index, step -= steps) {
    Sums sums = {};
#pragma unroll 1
    for (; step < steps; step += teams) {
      if (stream.has_ended()) let_next_kernel_start();
      stream.add_step(sums);
    }
    const Totals totals(block_memory() + index % 2 * set, args.tokens);
    totals.post(sums);
    block_barrier();
    const auto [visit, first] = runs.place(index);
    const int token = threadIdx.x / kHalfRows, row = threadIdx.x % kHalfRows;
    if (token >= args.tokens || !(visits->live[visit] >> token & 1)) continue;
    const float value =
        swiglu(totals.read(token, row), totals.read(token, kHalfRows + row), args.limit);
    middle_of(args, visit)[token * args.parts[visit > 0].inner + first + row] =
        S::Format::Input::narrow(value * weight_of(args, *visits, visit, token));
  }
}

// The ids were complete before the first kernel let this one start.
template <class S>
EP_BOUNDED_KERNEL(kResidentThreads, 1)
void down_kernel(const EP_IN_PLACE DecodeArgs args) {
  EP_SHARED(Visits, visits, 1);
  EP_SHARED(PhaseStarts, starts, 1);
  const int teams = blockDim.x / kTeam, set = totals_bytes(teams, args.tokens);
  const Span& span = args.span;
  see_ended_kernels();
  if (team_index() == 0) find_visits(args, *visits);
  if (span.counters && blockIdx.x == 0 && team_index() == 1) {
    count_call(span, args.routing, args.route, {team_lane(), kTeam});
  }
  block_barrier();

  const DownRuns runs{args, *visits, visits->count};
  Stream<S, DownRuns> stream(runs, block_memory() + set, args.tokens);
  stream.fill(true, false);
  wait_for_last_kernel();
  stream.fill(false, true);
  // All blocks run side by side, and end within a microsecond or two.
  const bool finishes = span.alone && blockIdx.x == gridDim.x - 1;
  if (finishes && threadIdx.x == 0) *starts = load_phase_starts(*span.counters);
  Sums sums = {};
  const int steps = (runs.cols(0) + (runs.count - 1) * runs.cols(1)) / S::kCols;
#pragma unroll 1
  for (int step = team_index(); step < steps; step += teams) stream.add_step(sums);
  const Totals totals(block_memory(), args.tokens);
  totals.post(sums);
  block_barrier();
  for (int i = threadIdx.x; i < args.tokens * kTileRows; i += blockDim.x) {
    using Type = typename S::Format::Input;
    const Pack<Type, 1> value{{Type::narrow(totals.read(i / kTileRows, i % kTileRows))}};
    args.out[i / kTileRows * args.hidden + blockIdx.x * kTileRows + i % kTileRows] = value.items[0];
    if (span.alone) add_if_any(&span.counters->nonfinite, count_nonfinite(value));
  }
  if (finishes && threadIdx.x < kTimed) record_layer(span, time_layer(span, *starts));
}

// The sizes of the launches were measured on an H200.
constexpr int kUnitBytes = 228 << 10, kBlockBytes = 2304;  // of shared memory; a block's own

// What each team adds to a block's shared memory, or a little more.
template <class S>
int team_bytes(int tokens) {
  return kStages * S::bytes(tokens) + 2 * totals_bytes(1, tokens);
}

template <class S>
void launch_teams(void (*kernel)(DecodeArgs), int blocks, int teams, const DecodeArgs& args,
                  uintptr_t stream) {
  share_units_with_large_blocks(kernel, kUnitBytes - kBlockBytes);
  launch_early(kernel, blocks, teams * kTeam, stream, args, teams * team_bytes<S>(args.tokens));
}

// BF16 wants few blocks, which read long pieces of a row together. The other formats want all the
// teams that fit, to hide their instructions.
template <class S>
void launch_swiglu(const DecodeArgs& args, uintptr_t stream) {
  const int teams = S::kInputs > 1 ? 4 : args.hidden > 4096 ? 12 : 8;
  const int fitting = kUnitBytes / (kBlockBytes + teams * team_bytes<S>(args.tokens));
  launch_teams<S>(swiglu_kernel<S>,
                  args.units * std::min(fitting, kResidentThreads / kTeam / teams), teams, args,
                  stream);
}

// All blocks are resident at once, unless the hidden size is far above any model's.
template <class S>
void launch_down(const DecodeArgs& args, uintptr_t stream) {
  const int blocks = args.hidden / kTileRows, each = ceil_div(blocks, args.units);
  const int fitting = (kUnitBytes / each - kBlockBytes) / team_bytes<S>(args.tokens);
  launch_teams<S>(down_kernel<S>, blocks, std::max(std::min(fitting, 16 / each), 2), args, stream);
}

template <class Rows>
void launch_both(DecodeArgs args, uintptr_t stream) {
  using Short = Step<Rows, 1>;
  using Long = Step<Rows, Rows::kInputs == 1 ? 1 : 2>;
  // Blocks that start early crowd onto the units with room, which costs more than it saves unless
  // there are few of them or the weights are few bytes.
  args.down_starts_early = Rows::kInputs == 4 || args.hidden / kTileRows <= args.units;
  launch_swiglu<Long>(args, stream);
  const int inners = args.parts[0].inner | args.parts[1].inner;
  (inners % Long::kCols ? launch_down<Short> : launch_down<Long>)(args, stream);
}

}  // namespace

void decode_experts(DecodeArgs args, WgmmaFormat format, uintptr_t stream) {
  if (args.tokens > kFewTokens || args.routing.num_pairs > kFewPairs ||
      args.hidden % (2 * kWgmmaStep) || (args.parts[0].inner | args.parts[1].inner) % kWgmmaStep) {
    throw std::invalid_argument("the decode kernels cannot take this shape");
  }
  if (format == WgmmaFormat::dense) return launch_both<DenseRows>(args, stream);
  if (format == WgmmaFormat::fp8_block) return launch_both<Fp8BlockRows>(args, stream);
  if (format == WgmmaFormat::fp8_channel) return launch_both<Fp8ChannelRows>(args, stream);
  if (!has_records(format)) return launch_both<NibbleRows<Mxfp4Codes>>(args, stream);
  with_codes(format, [&](auto* codes) {
    launch_both<NibbleRows<std::remove_pointer_t<decltype(codes)>>>(args, stream);
  });
}

}  // namespace ep
