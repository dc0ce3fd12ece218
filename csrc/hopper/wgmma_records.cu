// The grouped matmul's kernels for INT4 and NVFP4, apart so that they compile beside the others.
#include "hopper/wgmma_matmul.h"

namespace ep {

void wgmma_records_matmul(const WgmmaArgs& args, WgmmaFormat format, uintptr_t stream) {
  with_codes(format, [&](auto* codes) {
    launch_any_shape<Nibbles<std::remove_pointer_t<decltype(codes)>>>(args, stream);
  });
}

}  // namespace ep
