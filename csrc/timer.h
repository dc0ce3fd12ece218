// Phase timing from inside a kernel. One thread opens a span and one closes it; the phases of a
// rank run one after another, so they share one start time.
#pragma once

#include "api.h"
#include "platform.h"

namespace ep {

EP_DEVICE void open_span(const Span& span) {
  if (span.timers) store_relaxed(&span.timers->opened, clock_ticks());
}

EP_DEVICE void close_span(const Span& span) {
  if (!span.timers) return;
  const uint64_t opened = load_relaxed(&span.timers->opened);
  const uint64_t now = clock_ticks();
  const uint64_t ticks = now > opened ? now - opened : 0;  // the driver may step the clock back
  const uint64_t ns = ticks * span.timers->ns_per_tick_q16 >> 16;
  int bucket = 0;
  while (bucket < kBuckets - 1 && ns > kFirstEdgeNs << bucket) ++bucket;
  Series& series = reinterpret_cast<Series*>(span.timers + 1)[span.series];
  atomic_add(&series.buckets[bucket], uint64_t{1});
  atomic_add(&series.total_ns, ns);
}

}  // namespace ep
