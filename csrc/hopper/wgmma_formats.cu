// The grouped matmul's kernels for each format of wgmma_formats.h.
#include "hopper/wgmma_matmul.h"

namespace ep {

void wgmma_matmul(WgmmaArgs args, WgmmaFormat format, uintptr_t stream) {
  if (is_gguf(format)) return wgmma_gguf_matmul(args, as_gguf(format), stream);
  with_format(format, [&](auto traits) {
    using Format = decltype(traits);
    const bool wide = args.launch.wide;
    if (!args.gated) {
      (wide ? launch_matmul<Format, Shape<Format, 2, false>>
            : launch_matmul<Format, Shape<Format, 1, false>>)(args, stream);
    } else {
      (wide ? launch_matmul<Format, Shape<Format, 2, true>>
            : launch_matmul<Format, Shape<Format, 1, true>>)(args, stream);
    }
  });
}

}  // namespace ep
