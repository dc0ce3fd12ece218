// Dispatch and combine over peer-mapped memory.
//
// Token t of rank s has row s * bound + t in every rank's arena, so each word has one writer and
// nothing is counted. Dispatch reads the token once, and pushes it to the ranks that hold its
// experts. Combine pulls their results from the same row, and sums them in rank order.
// With overlap, the experts have pushed a row for each slot, and combine weights and sums its own.
//
// A job is one wave's part of a row. In `ll` it is as small as can be, and a phase is one launch.
// In `ht` it is larger, and only a single wave ever waits for other ranks, so the GPU stays free.
//
// No block waits for another block of its own grid.
#include <algorithm>

#include "comm/peer_signals.h"
#include "comm/wire_codecs.h"
#include "common/activation_types.h"
#include "common/device_runtime.h"
#include "common/thread_utils.h"
#include "metrics/layer_timing.h"
#include "metrics/token_counts.h"

namespace ep {
namespace {

static_assert(kMaxTopk <= kTeam && kMaxRanks <= kTeam);  // a lane for each

// Packs that each lane takes in one job.
constexpr int kLowLatencyPacks = 1, kHighThroughputPacks = 4;

// A wire loads a unit of a token, converts it, and stores it to any number of arenas.
struct PlainWire {
  using Loaded = Bytes16;
  static constexpr int kPacks = 1;

  static EP_DEVICE Loaded load(const Loaded* unit) { return load_once(unit); }
  static EP_DEVICE Loaded convert(Loaded unit, Encoding) { return unit; }
  static EP_DEVICE void store(Loaded unit, char* arena, const DispatchArgs& args, int64_t row,
                              int width, int index) {
    reinterpret_cast<Loaded*>(arena + args.x_offset)[row * width + index] = unit;
  }
};

template <class Type, class Codec>
struct QuantizedWire {
  using Loaded = Unit<Type>;
  static constexpr int kPacks = Loaded::kPacks;

  static EP_DEVICE Loaded load(const Loaded* unit) { return *unit; }
  static EP_DEVICE auto convert(Loaded unit, Encoding encoding) {
    return Codec::quantize(unit, encoding);
  }
  template <class Converted>
  static EP_DEVICE void store(const Converted& unit, char* arena, const DispatchArgs& args,
                              int64_t row, int width, int index) {
    Codec::store(unit, arena + args.x_offset, arena + args.scales_offset, row, width, index);
  }
};

template <class Args>
EP_DEVICE int owner_of(const Args& args, int id) {
  return id >= 0 && id < args.num_experts ? args.owners[id] : -1;
}

// One lane for each slot. Slots that are not the receiver's are sent as -1, and so are all slots of
// the rows past this rank's tokens: the receiver never acts on a stale row.
EP_DEVICE void send_slots(const DispatchArgs& args, int slot) {
  const Round& round = args.round;
  if (slot >= round.bound * args.topk) return;
  const bool real = slot < round.num_tokens * args.topk;
  const int id = real ? args.ids[slot] : -1;
  const float weight = real ? args.weights[slot] : 0.f;
  const int owner = owner_of(args, id);
  if (round.span.counters && is_invalid_id(id, args.num_experts)) {
    add_if_any(&round.span.counters->invalid_ids, 1);
  }
  const int64_t to = int64_t{round.rank} * round.bound * args.topk + slot;
  for (int receiver = 0; receiver < round.num_ranks; ++receiver) {
    char* arena = round.arenas[receiver];
    reinterpret_cast<int32_t*>(arena + args.ids_offset)[to] = owner == receiver ? id : -1;
    reinterpret_cast<float*>(arena + args.weights_offset)[to] = owner == receiver ? weight : 0.f;
  }
}

template <class Wire, int kUnits>
EP_DEVICE void send_part(const DispatchArgs& args, int token, int part, int width) {
  using Loaded = typename Wire::Loaded;
  const Round& round = args.round;
  const int lane = lane_index(), first = part * kUnits * kWave + lane;
  const int id = lane < args.topk ? args.ids[token * args.topk + lane] : -1;
  Loaded loaded[kUnits] = {};
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const auto* row = static_cast<const Loaded*>(args.x) + int64_t{token} * width;
    if (first + i * kWave < width) loaded[i] = Wire::load(row + first + i * kWave);
  }
  const int owner = owner_of(args, id);
  decltype(Wire::convert(loaded[0], args.encoding)) units[kUnits];
#pragma unroll
  for (int i = 0; i < kUnits; ++i) units[i] = Wire::convert(loaded[i], args.encoding);

  const int64_t row = int64_t{round.rank} * round.bound + token;
  uint32_t route = 0;
  // Each rank starts at another receiver, so that they do not all load one link.
  for (int n = 0, receiver = round.rank; n < round.num_ranks; ++n) {
    receiver = receiver + 1 == round.num_ranks ? 0 : receiver + 1;
    if (!wave_ballot(owner == receiver)) continue;
    route |= 1u << receiver;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int index = first + i * kWave;
      if (index < width) Wire::store(units[i], round.arenas[receiver], args, row, width, index);
    }
  }
  if (first == 0) round.routes[token] = route;
}

template <class Wire, int kUnits>
EP_KERNEL void dispatch_kernel(DispatchArgs args) {
  const Round& round = args.round;
  const uint64_t flag = flag_value(round);
  if (round.stages & kSend) {
    if (blockIdx.x == 0 && threadIdx.x == 0) open_span(round.span);
    const int width = round.row_bytes / (Wire::kPacks * kPackBytes);
    const int parts = ceil_div(width, kUnits * kWave);
    const int slot_jobs = ceil_div(round.bound * args.topk, kWave);
    const int jobs = slot_jobs + round.num_tokens * parts;
    for (int job = grid_wave_index(); job < jobs; job += grid_wave_count()) {
      if (job < slot_jobs) {
        send_slots(args, job * kWave + lane_index());
      } else {
        send_part<Wire, kUnits>(args, (job - slot_jobs) / parts, (job - slot_jobs) % parts, width);
      }
    }

    EP_SHARED(bool, last, 1);
    barrier_after_writes();
    if (threadIdx.x == 0) {
      fence_system();
      last[0] = count_block(&round.state->finished_blocks);
      if (last[0]) signal_ranks(round, Exchange::dispatch, flag);
    }
    block_barrier();
    if (!last[0]) return;
  }
  if (round.stages & kReceive) {
    wait_for_ranks(round, Exchange::dispatch, flag, true);
    if (threadIdx.x == 0) close_span(round.span);
  }
}

// The experts' kernels have ended, so any block can say that the results are there. All do, and
// then it does not matter which of them are resident.
EP_DEVICE void rendezvous_for_combine(const Round& round) {
  const uint64_t flag = flag_value(round);
  if (round.stages & kSend && threadIdx.x == 0) {
    if (blockIdx.x == 0) open_span(round.span);
    signal_ranks(round, Exchange::combine, flag);
  }
  if (round.stages & kReceive) wait_for_ranks(round, Exchange::combine, flag, blockIdx.x == 0);
}

EP_KERNEL void rendezvous_kernel(Round round) { rendezvous_for_combine(round); }

// The sum, in rank order, of the packs at `offset` in the results that `route` has a bit for.
template <class Type>
EP_DEVICE Pack<Type> gather_pack(const CombineArgs& args, uint32_t route, size_t offset) {
  constexpr int kInFlight = 8, kSize = Pack<Type>::kSize;
  float sum[kSize] = {};
  Pack<Type> pack;
  for (int first = 0; first < args.round.num_ranks; first += kInFlight) {
    Bytes16 loaded[kInFlight] = {};  // as a Pack, each item would take a register
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (route >> (first + i) & 1) {
        loaded[i] = *reinterpret_cast<const Bytes16*>(args.results[first + i] + offset);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      __builtin_memcpy(&pack, &loaded[i], kPackBytes);
#pragma unroll
      for (int j = 0; j < kSize; ++j) sum[j] += Type::widen(pack.items[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < kSize; ++j) pack.items[j] = Type::narrow(sum[j]);
  return pack;
}

// A bit for each of the token's slots that went to an expert. All lanes call this.
EP_DEVICE uint32_t live_slots(const Slots& slots, int token) {
  const int id = lane_index() < slots.topk ? slots.ids[token * slots.topk + lane_index()] : -1;
  return static_cast<uint32_t>(wave_ballot(id >= 0 && id < slots.num_experts));
}

// In the order of the slots, as on one rank, so the bits do not depend on where the experts are.
template <class Type>
EP_DEVICE Pack<Type> weigh_pack(const CombineArgs& args, uint32_t live, int token, int column) {
  constexpr int kInFlight = 8, kSize = Pack<Type>::kSize;
  const int width = args.round.row_bytes / kPackBytes, topk = args.slots.topk;
  float sum[kSize] = {};
  Pack<Type> pack;
  for (int first = 0; first < topk; first += kInFlight) {
    const int pair = token * topk + first;
    const auto* rows = reinterpret_cast<const Bytes16*>(args.results[args.round.rank]) +
                       int64_t{pair} * width + column;
    Bytes16 loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (live >> (first + i) & 1) loaded[i] = rows[i * width];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = live >> (first + i) & 1 ? args.slots.weights[pair + i] : 0.f;
      __builtin_memcpy(&pack, &loaded[i], kPackBytes);
#pragma unroll
      for (int j = 0; j < kSize; ++j) sum[j] = fmaf(weight, Type::widen(pack.items[j]), sum[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < kSize; ++j) pack.items[j] = Type::narrow(sum[j]);
  return pack;
}

// The rows that other ranks' experts have pushed.
EP_DEVICE void count_slots(const Round& round, const Slots& slots) {
  int rows = 0;
  for (int pair = blockIdx.x * blockDim.x + threadIdx.x; pair < round.num_tokens * slots.topk;
       pair += gridDim.x * blockDim.x) {
    const int owner = owner_of(slots, slots.ids[pair]);
    rows += owner >= 0 && owner != round.rank;
  }
  Traffic traffic{};
  traffic.row_back = round.row_bytes;
  add_traffic(*round.span.counters, traffic, rows, false);
}

// From the end of the grid, whose teams have nothing to do while a block's first one signals.
EP_DEVICE void count_routes(const Round& round, const Traffic& traffic) {
  const int threads = gridDim.x * blockDim.x;
  const int first = threads - 1 - static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (first >= kTeam && first / kTeam * kTeam >= round.num_tokens) return;
  int tokens = 0, rows = 0;
  for (int token = first; token < round.num_tokens; token += threads) {
    const uint32_t route = round.routes[token];
    tokens += route != 0;
    rows += count_bits(route & ~(1u << round.rank));
  }
  add_for_team(&round.span.counters->tokens, tokens);
  add_traffic(*round.span.counters, traffic, rows, first < kTeam);
}

// A block that gets here before the first one has opened the span takes its own start instead.
EP_DEVICE PhaseStarts phase_starts_in_combine(const Counters& counters) {
  const uint64_t now = clock_ticks();
  PhaseStarts starts = load_phase_starts(counters);
  if (starts.combine <= starts.experts) starts.combine = now;
  return starts;
}

template <class Type, int kPacks, bool kBySlot = false>
EP_KERNEL void combine_kernel(CombineArgs args) {
  const Round& round = args.round;
  Counters* counters = round.span.counters;
  const int timed = static_cast<int>(threadIdx.x + kTeam - blockDim.x);  // in the last team
  EP_SHARED(PhaseStarts, starts, 1);
  EP_SHARED(bool, last, 1);
  if (counters && timed == 0) starts[0] = phase_starts_in_combine(*counters);
  if (counters) count_routes(round, args.traffic);
  if (counters && kBySlot) count_slots(round, args.slots);
  if (!kBySlot) rendezvous_for_combine(round);
  int nonfinite = 0;
  const int width = round.row_bytes / kPackBytes, parts = ceil_div(width, kPacks * kWave);
  for (int job = grid_wave_index(); job < round.num_tokens * parts; job += grid_wave_count()) {
    const int token = job / parts, first = job % parts * kPacks * kWave;
    const uint32_t sources = kBySlot ? live_slots(args.slots, token) : round.routes[token];
    const int64_t row = int64_t{round.rank} * round.bound + token;
    const int end = min_of(width, first + kPacks * kWave);
#pragma unroll 1
    for (int column = first + lane_index(); column < end; column += kWave) {
      const size_t offset = (row * width + column) * kPackBytes;
      const Pack<Type> sum = kBySlot ? weigh_pack<Type>(args, sources, token, column)
                                     : gather_pack<Type>(args, sources, offset);
      static_cast<Pack<Type>*>(args.out)[int64_t{token} * width + column] = sum;
      if (counters) nonfinite += count_nonfinite(sum);
    }
  }
  if (nonfinite) add_if_any(&counters->nonfinite, nonfinite);

  // Every block works out the times while it learns whether it is the last, whose times count.
  block_barrier();
  const bool times = counters && timed >= 0 && timed < kTimed;
  const Timing timing = times ? time_layer(round.span, starts[0]) : Timing{};
  if (threadIdx.x == 0) last[0] = count_block(&round.state->finished_blocks);
  block_barrier();
  if (!last[0]) return;
  if (times) record_layer(round.span, timing);
  if (threadIdx.x == 0) round.state->round += 1;
}

template <class Args>
struct Kernel {
  void (*function)(Args);
  int packs;  // of each lane, in one job
};

template <class Wire, int kPacks>
Kernel<DispatchArgs> dispatch_with() {
  constexpr int kUnits = ceil_div(kPacks, Wire::kPacks);
  return {dispatch_kernel<Wire, kUnits>, kUnits * Wire::kPacks};
}

template <class Wire>
Kernel<DispatchArgs> dispatch_of(Family family) {
  return family == Family::ll ? dispatch_with<Wire, kLowLatencyPacks>()
                              : dispatch_with<Wire, kHighThroughputPacks>();
}

Kernel<DispatchArgs> dispatch_for(Family family, DType dtype, Encoding encoding) {
  if (encoding == Encoding::plain) return dispatch_of<PlainWire>(family);
  return with_codec(dtype, encoding, [&](auto type, auto codec) {
    return dispatch_of<QuantizedWire<decltype(type), decltype(codec)>>(family);
  });
}

Kernel<CombineArgs> combine_for(Family family, DType dtype) {
  return with_dtype(dtype, [&](auto type) -> Kernel<CombineArgs> {
    using Type = decltype(type);
    if (family == Family::ll) {
      return {combine_kernel<Type, kLowLatencyPacks>, kLowLatencyPacks};
    }
    return {combine_kernel<Type, kHighThroughputPacks>, kHighThroughputPacks};
  });
}

// It never waits, so its blocks need not all be resident.
Kernel<CombineArgs> combine_by_slot() {
  return {combine_kernel<BFloat16, kHighThroughputPacks, true>, kHighThroughputPacks};
}

// Launches no more blocks than the rows and slots give jobs for.
template <class Args>
void launch_jobs(Kernel<Args> kernel, int rows, int slots, Geometry geometry, uintptr_t stream,
                 const Args& args) {
  const int wave = wave_size();
  const int parts = ceil_div(args.round.row_bytes / kPackBytes, kernel.packs * wave);
  const int jobs = rows * parts + ceil_div(slots, wave);
  const int blocks = std::clamp(ceil_div(jobs, geometry.warps), 1, geometry.blocks);
  launch(kernel.function, blocks, geometry.warps * wave, stream, args);
}

}  // namespace

void preload_peer_kernels() {
  preload(rendezvous_kernel);
  preload(combine_by_slot().function);
  for (Family family : {Family::ll, Family::ht}) {
    for (DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
      for (Encoding encoding : {Encoding::plain, Encoding::float8_e4m3fn, Encoding::fp4}) {
        preload(dispatch_for(family, dtype, encoding).function);
      }
      preload(combine_for(family, dtype).function);
    }
  }
}

int resident_peer_blocks(Exchange phase, Family family, DType dtype, Encoding encoding, int warps) {
  const int threads = warps * wave_size();
  return phase == Exchange::dispatch
             ? resident_blocks(dispatch_for(family, dtype, encoding).function, threads)
             : resident_blocks(combine_for(family, dtype).function, threads);
}

void peer_dispatch(DispatchArgs args, DType dtype, Geometry geometry, uintptr_t stream) {
  const Round& round = args.round;
  const bool sends = round.stages & kSend;
  launch_jobs(dispatch_for(geometry.family, dtype, args.encoding), sends ? round.num_tokens : 0,
              sends ? round.bound * args.topk : 0, geometry, stream, args);
}

void peer_combine(CombineArgs args, DType dtype, Geometry geometry, uintptr_t stream) {
  Round& round = args.round;
  const bool receives = round.stages & kReceive, by_slot = args.slots.topk > 0;
  if (geometry.family == Family::ht || by_slot || !receives) {
    launch(rendezvous_kernel, 1, wave_size(), stream, round);
    round.stages = 0;
  }
  if (receives) {
    const auto kernel = by_slot ? combine_by_slot() : combine_for(geometry.family, dtype);
    launch_jobs(kernel, round.num_tokens, 0, geometry, stream, args);
  }
}

}  // namespace ep
