// The grouped matmul's kernels for each format of wgmma_formats.h.
#include "hopper/wgmma_matmul.h"

namespace ep {

void wgmma_matmul(WgmmaArgs args, WgmmaFormat format, uintptr_t stream) {
  if (is_gguf(format)) return wgmma_gguf_matmul(args, as_gguf(format), stream);
  if (has_records(format)) return wgmma_records_matmul(args, format, stream);
  with_format(format, [&](auto traits) { launch_any_shape<decltype(traits)>(args, stream); });
}

}  // namespace ep
