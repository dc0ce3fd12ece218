// Memory and facts of the current device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace ep {

const char* backend();
int runtime_major();
const char* device_type();  // torch's name for the memory that the kernels work on
int wave_size();
int clock_khz();  // zero if unknown

void* allocate_shared(size_t bytes);  // zeroed, and fit for other ranks to map
void free_shared(void* memory);
std::string export_shared(void* memory);
void* import_shared(const std::string& handle);
void close_imported(void* memory);

void* allocate_pinned(size_t bytes);  // zeroed host memory that kernels can reach
void free_pinned(void* memory);

// Waits for `stream` alone, and leaves another thread's graph capture intact.
void copy_to_host(void* host, const void* device, size_t bytes, uintptr_t stream);

}  // namespace ep
