/* What the emulated runtime's own files share. */
#ifndef NORIA_EMULATION_DEVICE_H
#define NORIA_EMULATION_DEVICE_H

#include <mutex>

#include "runtime.h"

#pragma GCC visibility push(hidden)
namespace emulation {

enum : size_t {
    POISON = 0xff, /* NaN as a float or a half, and -1 as an integer */
    /* Shared memory, as on an A100 or an MI200. */
    DEFAULT_SHARED_BYTES = EMULATED_WAVE == 32 ? 48 << 10 : 64 << 10,
    MAX_SHARED_BYTES = EMULATED_WAVE == 32 ? 163 << 10 : 64 << 10
};

/* Poisoned memory between two pages that trap, as near the later one as its alignment allows. */
struct guarded_memory {
    guarded_memory(size_t size, size_t alignment);
    guarded_memory(const guarded_memory &) = delete;
    ~guarded_memory();

    unsigned char *mapping, *data;
    size_t mapped_bytes, size;
};

/* Held by every runtime call, so that the device does one thing at a time. */
inline std::unique_lock<std::recursive_mutex> lock_device() {
    static std::recursive_mutex mutex;
    return std::unique_lock(mutex);
}

/* Remembers the error for cudaGetLastError, and returns it. */
cudaError_t report(cudaError_t error);
size_t setting(const char *variable, size_t otherwise);
void queue_work(cudaStream_t stream, std::function<void()> work);
void forbid_during_capture(const char *call);

}  // namespace emulation
#pragma GCC visibility pop
#endif
