// Dispatch and combine over peer-mapped memory.
//
// Token t of rank s has row s * bound + t in every rank's arena, so each word has one writer and
// nothing is counted. Dispatch pushes the token to the ranks that hold its experts. Combine pulls
// their results from the same row, and sums them in rank order.
//
// No block waits for another block of its own grid, so any geometry is free of deadlock.
#include <algorithm>

#include "block.h"
#include "flags.h"
#include "pack.h"
#include "timer.h"

namespace ep {
namespace {

// One wave, with several loads in flight for each lane.
EP_DEVICE void copy_row(void* to, const void* from, int bytes) {
  constexpr int kInFlight = 4;
  const int width = bytes / kPackBytes;
  for (int first = lane_index(); first < width; first += kInFlight * kWave) {
    Bytes16 packs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWave < width)
        packs[i] = static_cast<const Bytes16*>(from)[first + i * kWave];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWave < width) static_cast<Bytes16*>(to)[first + i * kWave] = packs[i];
    }
  }
}

// One wave, one lane for each slot. Slots that are not the peer's are sent as -1, and so are all
// slots of the rows past this rank's tokens: the peer never acts on a stale row.
EP_DEVICE void send_token(const DispatchArgs& args, int token, int peer) {
  const Round& round = args.round;
  char* arena = round.arenas[peer];
  const int64_t row = int64_t{round.rank} * round.bound + token;
  const int slot = lane_index();
  const bool real = token < round.num_tokens;

  bool wanted = false;
  if (slot < args.topk) {
    const int64_t from = int64_t{token} * args.topk + slot, to = row * args.topk + slot;
    const int id = real ? args.ids[from] : -1;
    wanted = id >= 0 && id < args.num_experts && args.owners[id] == peer;
    reinterpret_cast<int32_t*>(arena + args.ids_offset)[to] = wanted ? id : -1;
    reinterpret_cast<float*>(arena + args.weights_offset)[to] = wanted ? args.weights[from] : 0.f;
  }
  const bool routed = wave_ballot(wanted) != 0;
  if (real && slot == 0) round.routes[token * round.num_ranks + peer] = routed;
  if (routed) {
    copy_row(arena + args.x_offset + row * round.row_bytes,
             static_cast<const char*>(args.x) + int64_t{token} * round.row_bytes, round.row_bytes);
  }
}

EP_KERNEL void dispatch_kernel(DispatchArgs args) {
  const Round& round = args.round;
  const uint64_t flag = flag_value(round);
  if (round.stages & kSend) {
    if (blockIdx.x == 0 && threadIdx.x == 0) open_span(round.span);
    const int jobs = round.bound * round.num_ranks;
    for (int job = grid_wave_index(); job < jobs; job += grid_wave_count()) {
      send_token(args, job / round.num_ranks, (job + round.rank) % round.num_ranks);
    }
    fence_system();
    if (!is_last_block(&round.state->finished_blocks)) return;
    signal_peers(round, kDispatch, flag);
  }
  if (round.stages & kReceive) {
    wait_for_peers(round, kDispatch, flag);
    if (threadIdx.x == 0) close_span(round.span);
  }
}

// One wave, one pack for each lane.
template <class Type>
EP_DEVICE void gather_part(const CombineArgs& args, int token, int part) {
  using Items = Pack<Type>;
  const Round& round = args.round;
  const int lane = lane_index(), width = round.row_bytes / kPackBytes;
  uint64_t peers =
      wave_ballot(lane < round.num_ranks && round.routes[token * round.num_ranks + lane]);
  const int column = part * kWave + lane;
  if (column >= width) return;
  const int64_t index = (int64_t{round.rank} * round.bound + token) * width + column;
  static_cast<Items*>(args.out)[int64_t{token} * width + column] =
      sum_packs<Type, Items::kSize>(count_bits(peers), [&](int) {
        const int lowest = count_bits(~peers & (peers - 1));
        peers &= peers - 1;
        return reinterpret_cast<const Items*>(round.arenas[lowest] + args.results_offset) + index;
      });
}

template <class Type>
EP_KERNEL void combine_kernel(CombineArgs args) {
  const Round& round = args.round;
  const uint64_t flag = flag_value(round);
  if (round.stages & kSend) {
    // The experts' kernels have ended, so whichever block starts first can say so.
    EP_SHARED(bool, first, 1);
    if (threadIdx.x == 0) {
      first[0] = atomic_add(&round.state->started_blocks, 1u) == 0;
      if (first[0]) open_span(round.span);
    }
    block_barrier();
    if (first[0]) signal_peers(round, kCombine, flag);
  }
  if (round.stages & kReceive) {
    wait_for_peers(round, kCombine, flag);
    const int parts = (round.row_bytes / kPackBytes + kWave - 1) / kWave;
    for (int job = grid_wave_index(); job < round.num_tokens * parts; job += grid_wave_count()) {
      gather_part<Type>(args, job / parts, job % parts);
    }
    if (is_last_block(&round.state->finished_blocks) && threadIdx.x == 0) {
      round.state->started_blocks = 0;
      round.state->round += 1;
      close_span(round.span);
    }
  }
}

// Launches no more blocks than there are waves' worth of jobs for.
template <class Args>
void launch_waves(void (*kernel)(Args), int64_t jobs, Geometry geometry, int wave_size,
                  uintptr_t stream, const Args& args) {
  const int64_t blocks =
      std::clamp<int64_t>(ceil_div<int64_t>(jobs, geometry.warps), 1, geometry.blocks);
  launch(kernel, static_cast<int>(blocks), geometry.warps * wave_size, stream, args);
}

}  // namespace

void preload_peer_kernels() {
  preload(dispatch_kernel);
  for (DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    with_dtype(dtype, [](auto type) { preload(combine_kernel<decltype(type)>); });
  }
}

void peer_dispatch(DispatchArgs args, Geometry geometry, uintptr_t stream) {
  const Round& round = args.round;
  const int64_t jobs = round.stages & kSend ? int64_t{round.bound} * round.num_ranks : 0;
  launch_waves(dispatch_kernel, jobs, geometry, wave_size(), stream, args);
}

void peer_combine(CombineArgs args, DType dtype, Geometry geometry, uintptr_t stream) {
  const Round& round = args.round;
  const int wave = wave_size();
  const int parts = ceil_div(round.row_bytes / kPackBytes, wave);
  const int64_t jobs = round.stages & kReceive ? int64_t{round.num_tokens} * parts : 0;
  with_dtype(dtype, [&](auto type) {
    launch_waves(combine_kernel<decltype(type)>, jobs, geometry, wave, stream, args);
  });
}

}  // namespace ep
