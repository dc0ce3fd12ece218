// Times a layer from inside its kernels. They only store the clock, which nothing waits for, and
// the layer's last kernel turns those moments into histograms.
#pragma once

#include "api.h"
#include "block.h"

namespace ep {

EP_DEVICE void open_span(const Span& span) {
  if (span.start) store_relaxed(span.start, clock_ticks());
}

EP_DEVICE void close_span(const Span& span) {
  if (span.end) store_relaxed(span.end, clock_ticks());
}

// The driver may step the clock back.
EP_DEVICE uint64_t ticks_between(uint64_t from, uint64_t to) { return to > from ? to - from : 0; }

EP_DEVICE int bucket_of(uint64_t ns) {
  const uint64_t units = ns ? (ns - 1) / kBucketUnitNs : 0;
  const uint32_t value = units >> 32 ? ~0u : static_cast<uint32_t>(units);
  const int shift = max_of(bit_length(value) - (kOctaveBits + 1), 0);
  return (shift << kOctaveBits) + static_cast<int>(value >> shift);
}

struct Moments {
  uint64_t began, delivered, computed, ns_per_tick_q16;
};

// The steps of ending a layer are apart, so that a kernel can take each beside other work.
EP_DEVICE Moments load_moments(const Counters& counters) {
  return {load_relaxed(&counters.began), load_relaxed(&counters.delivered),
          load_relaxed(&counters.computed), load_relaxed(&counters.ns_per_tick_q16)};
}

struct Timing {
  uint64_t now, ns;
  int bucket;
};

// For the first kTimed lanes of a team, each of which has one of the layer's times.
EP_DEVICE Timing time_layer(const Span& span, Moments at) {
  const int timed = team_lane();
  const uint64_t now = clock_ticks();
  if (span.alone) {
    at.delivered = at.began;
    at.computed = now;
  }
  const uint64_t from = timed == kTimedExperts   ? at.delivered
                        : timed == kTimedCombine ? at.computed
                                                 : at.began;
  const uint64_t to = timed == kTimedDispatch  ? at.delivered
                      : timed == kTimedExperts ? at.computed
                                               : now;
  const uint64_t ns = ticks_between(from, to) * at.ns_per_tick_q16 >> 16;
  return {now, ns, bucket_of(ns)};
}

// For the same lanes.
EP_DEVICE void record_layer(const Span& span, Timing timing) {
  const int timed = team_lane();
  if (span.alone && (timed == kTimedDispatch || timed == kTimedCombine)) return;
  Counters& counters = *span.counters;
  Series& series = counters.series[timed][span.batch];
  atomic_add(&series.buckets[timing.bucket], uint64_t{1});
  atomic_add(&series.total_ns, timing.ns);
  atomic_add(&counters.layers[span.layer].totals[timed], timed == kTimedLayer ? 1 : timing.ns);
  if (timed == kTimedLayer) store_relaxed(&counters.ended, timing.now);
}

}  // namespace ep
