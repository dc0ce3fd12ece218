// The grouped matmul's kernels for GGUF weights. All are wide, as csrc/gguf takes small batches.
#include "hopper/wgmma_matmul.h"

namespace ep {

void wgmma_gguf_matmul(const WgmmaArgs& args, GgufFormat format, uintptr_t stream) {
  if (!args.launch.wide) throw std::invalid_argument("GGUF weights need a wide wgmma launch");
  with_format(format, [&](auto traits) {
    using Format = Gguf<decltype(traits)>;
    (args.gated ? launch_matmul<Format, Shape<Format, 2, true>>
                : launch_matmul<Format, Shape<Format, 2, false>>)(args, stream);
  });
}

}  // namespace ep
