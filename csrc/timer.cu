// Tiny kernels that stand before and after other people's in the stream, to time and watch them.
#include "timer.h"

namespace ep {
namespace {

EP_KERNEL void open_kernel(Span span) { open_span(span); }
EP_KERNEL void close_kernel(Span span) { close_span(span); }

EP_KERNEL void mark_kernel(MarkArgs args) {
  const uint32_t count = ++*args.count;
  store_relaxed(args.position, uint64_t{count} << 32 | args.tag);
  count % 2 ? open_span(args.span) : close_span(args.span);
}

}  // namespace

void stamp(Span span, bool close, uintptr_t stream) {
  launch(close ? close_kernel : open_kernel, 1, 1, stream, span);
}

void mark(MarkArgs args, uintptr_t stream) { launch(mark_kernel, 1, 1, stream, args); }

}  // namespace ep
