// Device facts and memory, through the CUDA or HIP runtime.
#include <cstring>

#include "common/device_runtime.h"
#include "common/platform.h"

namespace ep {
namespace {

int current_device() {
  int device = 0;
  check(EP_GPU(GetDevice)(&device), "asking for the current GPU");
  return device;
}

}  // namespace

const char* backend() { return kBackend; }
int runtime_major() { return kRuntimeMajor; }
const char* device_type() { return "cuda"; }
int clock_khz() { return clock_rate_khz(current_device()); }

int wave_size() {
  int size = 0;
  check(EP_GPU(DeviceGetAttribute)(&size, kWaveSizeAttribute, current_device()),
        "asking for the wave size");
  return size;
}

void* allocate_shared(size_t bytes) {
  void* memory = nullptr;
  check(malloc_for_ipc(&memory, bytes), "allocating the peer buffers");
  check(EP_GPU(Memset)(memory, 0, bytes), "clearing the peer buffers");
  check(EP_GPU(DeviceSynchronize)(), "clearing the peer buffers");
  return memory;
}

void free_shared(void* memory) { check(EP_GPU(Free)(memory), "freeing the peer buffers"); }

std::string export_shared(void* memory) {
  EP_GPU(IpcMemHandle_t) handle;
  check(EP_GPU(IpcGetMemHandle)(&handle, memory), "exporting the peer buffers");
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

void* import_shared(const std::string& bytes) {
  EP_GPU(IpcMemHandle_t) handle;
  if (bytes.size() != sizeof handle)
    throw std::runtime_error("another rank sent a malformed handle");
  std::memcpy(&handle, bytes.data(), sizeof handle);
  void* memory = nullptr;
  check(EP_GPU(IpcOpenMemHandle)(&memory, handle, EP_GPU(IpcMemLazyEnablePeerAccess)),
        "mapping another rank's buffers");
  return memory;
}

void close_imported(void* memory) {
  check(EP_GPU(IpcCloseMemHandle)(memory), "unmapping another rank's buffers");
}

void* allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(malloc_pinned(&memory, bytes), "allocating pinned host memory");
  return std::memset(memory, 0, bytes);
}

void free_pinned(void* memory) { check(free_pinned_memory(memory), "freeing pinned host memory"); }

void copy_to_host(void* host, const void* device, size_t bytes, uintptr_t stream) {
  const auto queue = reinterpret_cast<EP_GPU(Stream_t)>(stream);
  auto mode = EP_GPU(StreamCaptureModeRelaxed);
  check(EP_GPU(ThreadExchangeStreamCaptureMode)(&mode), "relaxing the capture mode");
  auto status = EP_GPU(MemcpyAsync)(host, device, bytes, EP_GPU(MemcpyDeviceToHost), queue);
  if (status == EP_GPU(Success)) status = EP_GPU(StreamSynchronize)(queue);
  check(EP_GPU(ThreadExchangeStreamCaptureMode)(&mode), "restoring the capture mode");
  check(status, "copying to the host");
}

}  // namespace ep
