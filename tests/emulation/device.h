/* What the emulated runtime's own files share. */
#ifndef NORIA_EMULATION_DEVICE_H
#define NORIA_EMULATION_DEVICE_H

#include <algorithm>
#include <memory>
#include <mutex>

#include "runtime.h"

#pragma GCC visibility push(hidden)
namespace emulation {

enum : size_t {
    MAX_SHARED_BYTES = EMULATED_SHARED_KIB << 10,
    UNASKED_SHARED_BYTES = EMULATED_WAVE == 32 ? 48 << 10 : MAX_SHARED_BYTES
};

inline bool is_poison(const uint8_t *begin, const uint8_t *end) {
    return std::all_of(begin, end, [](uint8_t byte) { return byte == POISON; });
}

/* Poisoned memory between two pages that trap, as near the later one as its alignment allows. */
struct guarded_memory {
    guarded_memory(size_t size, size_t alignment);
    guarded_memory(const guarded_memory &) = delete;
    ~guarded_memory();

    uint8_t *mapping, *data;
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

/* An entry in a stream: a kernel, or else any other action. */
struct work {
    std::function<void()> action;
    std::shared_ptr<kernel_launch> kernel = nullptr;
};

void queue_work(cudaStream_t stream, work next);
void forbid_during_capture(const char *call);

}  // namespace emulation
#pragma GCC visibility pop
#endif
