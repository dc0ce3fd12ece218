// How ranks signal and wait for each other. Every flag has one writer, and every wait a deadline.
//
// A flag holds the round number above the round's tag. A rank cannot signal a phase of round n + 1
// until all ranks have seen that phase's flag of round n, because it waits for them in the other
// phase. So a wait can test for equality, and round numbers may wrap.
#pragma once

#include "comm/comm_api.h"
#include "metrics/layer_timing.h"

namespace ep {

EP_DEVICE uint64_t flag_value(const Round& round) {
  return uint64_t{round.state->round} << 32 | round.tag;
}

EP_DEVICE uint64_t* flag_address(char* arena, Exchange phase, int writer) {
  return reinterpret_cast<uint64_t*>(arena +
                                     (static_cast<int>(phase) * kMaxRanks + writer) * kFlagStride);
}

// One thread tells every rank that this one has done its part. Whatever is to be seen with the flag
// must have been fenced by its blocks. Never waits.
EP_DEVICE void signal_ranks(const Round& round, Exchange phase, uint64_t flag) {
  fence_system();
  for (int rank = 0; rank < round.num_ranks; ++rank) {
    store_relaxed(flag_address(round.arenas[rank], phase, round.rank), flag);
  }
}

// Ends the step before anything can be sampled from it. A trap may take the whole process with it
// (it does on ROCm), so the host first gets a moment to report the cause.
EP_DEVICE void fail(const Round& round, int fault, Exchange phase, int other_rank,
                    uint64_t own_flag, uint64_t other_flag) {
  Mailbox* mailbox = round.mailbox;
  if (atomic_add(&round.state->faults, 1u) == 0) {
    store_relaxed(&mailbox->phase, static_cast<int>(phase));
    store_relaxed(&mailbox->other_rank, other_rank);
    store_relaxed(&mailbox->own_flag, own_flag);
    store_relaxed(&mailbox->other_flag, other_flag);
    fence_system();
    store_relaxed(&mailbox->fault, fault);
    fence_system();
  }
  const uint64_t start = clock_ticks(), grace = load_relaxed(&mailbox->grace_ticks);
  while (!load_relaxed(&mailbox->reported) && clock_ticks() - start < grace) backoff();
  trap();
}

// For a block's first team, whose lane p looked for rank p's flag `misses` times in vain.
EP_DEVICE void count_wait(const Round& round, uint64_t start, uint32_t misses) {
  constexpr uint32_t kMostMisses = (1u << 31) / kMaxRanks - 1;
  const int rank = threadIdx.x;
  const auto lateness = static_cast<int>(misses < kMostMisses ? misses : kMostMisses);
  const int last = team_max(misses && rank != round.rank ? lateness * kMaxRanks + rank : -1);
  if (last >= 0 && rank == 0) {
    atomic_add(&round.span.counters->wait_ticks[last % kMaxRanks],
               ticks_between(start, clock_ticks()));
  }
}

// Returns, in all threads of the block, once every rank has signalled this phase of this round.
// One of the blocks that wait has `counts_wait`, and counts it against the rank that came last.
EP_DEVICE void wait_for_ranks(const Round& round, Exchange phase, uint64_t flag, bool counts_wait) {
  // The deadline is across the host bus, so only a wait that is long already looks at it.
  constexpr uint32_t kPollsPerDeadlineCheck = 1024, kPollsOfLongWait = 16 * 1024;
  const int rank = threadIdx.x;
  block_barrier();  // or waiting lanes could keep the one that signals from running
  uint64_t start = 0;
  uint32_t polls = 1;
  if (rank < round.num_ranks) {
    const uint64_t* word = flag_address(round.arenas[round.rank], phase, rank);
    start = clock_ticks();
    uint64_t seen = load_relaxed(word);
    bool expired = false, announced = false;
    for (; seen >> 32 != flag >> 32 && !expired; ++polls) {
      backoff();
      if (polls % kPollsPerDeadlineCheck == 0) {
        const auto waited = static_cast<int64_t>(clock_ticks() - start);
        expired = waited > static_cast<int64_t>(load_relaxed(&round.mailbox->timeout_ticks));
        if (polls % kPollsOfLongWait == 0) {
          store_relaxed(&round.mailbox->long_wait,
                        static_cast<uint64_t>(static_cast<int>(phase) + 1) << 32 | round.tag);
          announced = true;
        }
      }
      seen = load_relaxed(word);
    }
    if (seen != flag) {
      fail(round, seen >> 32 == flag >> 32 ? kFaultDisagreement : kFaultTimeout, phase, rank, flag,
           seen);
    }
    if (announced) store_relaxed(&round.mailbox->long_wait, 0);
    load_acquire(word);
  }
  block_barrier();
  if (counts_wait && round.span.counters && rank < kTeam) count_wait(round, start, polls - 1);
}

}  // namespace ep
