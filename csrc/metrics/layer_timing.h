// Times a layer from inside its kernels. They only store the clock, which nothing waits for, and
// the layer's last kernel turns those times into histograms.
#pragma once

#include "common/thread_utils.h"
#include "metrics/metrics_api.h"

namespace ep {

// A layer's times: one for each phase, and then at kWholeLayer its own.
constexpr int kTimedDispatch = static_cast<int>(Phase::dispatch);
constexpr int kTimedExperts = static_cast<int>(Phase::experts);
constexpr int kTimedCombine = static_cast<int>(Phase::combine);
constexpr int kTimed = kWholeLayer + 1;

EP_DEVICE void open_span(const Span& span) {
  if (span.start) store_relaxed(span.start, clock_ticks());
}

EP_DEVICE void close_span(const Span& span) {
  if (span.end) store_relaxed(span.end, clock_ticks());
}

// The driver may step the clock back.
EP_DEVICE uint64_t ticks_between(uint64_t from, uint64_t to) { return to > from ? to - from : 0; }

// The largest 32-bit number of units falls in the last bucket.
static_assert(kBuckets == (32 - kOctaveBits + 1) << kOctaveBits);

EP_DEVICE int bucket_of(uint64_t ns) {
  const uint64_t units = ns ? (ns - 1) / kBucketUnitNs : 0;
  const uint32_t value = units >> 32 ? ~0u : static_cast<uint32_t>(units);
  const int shift = max_of(bit_length(value) - (kOctaveBits + 1), 0);
  return (shift << kOctaveBits) + static_cast<int>(value >> shift);
}

struct PhaseStarts {
  uint64_t dispatch, experts, combine, ns_per_tick_q16;
};

// The steps of ending a layer are apart, so that a kernel can take each beside other work.
EP_DEVICE PhaseStarts load_phase_starts(const Counters& counters, const uint64_t* starts) {
  return {load_relaxed(&starts[kTimedDispatch]), load_relaxed(&starts[kTimedExperts]),
          load_relaxed(&starts[kTimedCombine]), load_relaxed(&counters.ns_per_tick_q16)};
}

EP_DEVICE PhaseStarts load_phase_starts(const Counters& counters) {
  return load_phase_starts(counters, counters.phase_starts);
}

struct Timing {
  uint64_t now, ns;
  int bucket;
};

// For the first kTimed lanes of a team, each of which has one of the layer's times.
EP_DEVICE Timing time_layer(const Span& span, PhaseStarts at) {
  const int timed = team_lane();
  const uint64_t now = clock_ticks();
  if (span.alone) {
    at.experts = at.dispatch;
    at.combine = now;
  }
  const uint64_t from = timed == kTimedExperts   ? at.experts
                        : timed == kTimedCombine ? at.combine
                                                 : at.dispatch;
  const uint64_t to = timed == kTimedDispatch  ? at.experts
                      : timed == kTimedExperts ? at.combine
                                               : now;
  const uint64_t ns = ticks_between(from, to) * at.ns_per_tick_q16 >> 16;
  return {now, ns, bucket_of(ns)};
}

// For the same lanes.
EP_DEVICE void record_layer(const Span& span, Timing timing) {
  const int timed = team_lane();
  if (span.alone && (timed == kTimedDispatch || timed == kTimedCombine)) return;
  Counters& counters = *span.counters;
  atomic_add(&counters.buckets[timed][span.batch][timing.bucket], uint64_t{1});
  atomic_add(&counters.total_ns[timed][span.batch], timing.ns);
  atomic_add(&counters.layer_totals[span.layer][timed], timed == kWholeLayer ? 1 : timing.ns);
  if (timed == kWholeLayer) store_relaxed(&counters.ended, timing.now);
}

}  // namespace ep
