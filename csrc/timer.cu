// Stamps that time other people's kernels by standing before and after them in the stream.
#include "timer.h"

namespace ep {
namespace {

EP_KERNEL void open_kernel(Span span) { open_span(span); }
EP_KERNEL void close_kernel(Span span) { close_span(span); }

}  // namespace

void stamp(Span span, bool close, uintptr_t stream) {
  launch(close ? close_kernel : open_kernel, 1, 1, stream, span);
}

}  // namespace ep
