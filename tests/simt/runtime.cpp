// csrc/common/device_runtime.cu for a CPU, and the Python module. Memory for other ranks is a
// memfd, which another process of the same user opens through /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>

#include "bindings.h"
#include "common/device_runtime.h"
#include "simt.h"

namespace ep {
namespace {

struct Mapping {
  int file;
  size_t bytes;
};

std::mutex mutex;
std::map<void*, Mapping> mappings;

void* map_file(int file) {
  struct stat status;
  if (fstat(file, &status) != 0)
    throw std::runtime_error("mapping another rank's buffers: no such file");
  void* memory = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) throw std::runtime_error("mapping another rank's buffers: mmap failed");
  std::lock_guard lock(mutex);
  mappings[memory] = {file, static_cast<size_t>(status.st_size)};
  return memory;
}

}  // namespace

const char* backend() { return "simt"; }
int runtime_major() { return 0; }
const char* device_type() { return "cpu"; }
int wave_size() { return kWave; }
int clock_khz() { return simt::kClockKhz; }

void* allocate_shared(size_t bytes) {
  const int file = memfd_create("simt", MFD_CLOEXEC);
  if (ftruncate(file, bytes) != 0) throw std::runtime_error("allocating the peer buffers failed");
  return map_file(file);
}

void free_shared(void* memory) {
  std::lock_guard lock(mutex);
  munmap(memory, mappings.at(memory).bytes);
  close(mappings.at(memory).file);
  mappings.erase(memory);
}

std::string export_shared(void* memory) {
  std::lock_guard lock(mutex);
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(mappings.at(memory).file);
}

void* import_shared(const std::string& handle) { return map_file(open(handle.c_str(), O_RDWR)); }
void close_imported(void* memory) { free_shared(memory); }
void* allocate_pinned(size_t bytes) { return std::calloc(1, bytes); }
void free_pinned(void* memory) { std::free(memory); }

void copy_to_host(void* host, const void* device, size_t bytes, uintptr_t) {
  std::memcpy(host, device, bytes);
}

}  // namespace ep

PYBIND11_MODULE(SIMT_MODULE, module) {
  namespace py = pybind11;
  ep::bind(module);
  module.def("seed", &simt::seed);
  module.def("freeze_clock", &simt::freeze_clock);
  module.def("begin_capture", &simt::begin_capture);
  module.def("end_capture", [] {
    return py::cpp_function([replay = simt::end_capture()] { replay(); },
                            py::call_guard<py::gil_scoped_release>());
  });
}
