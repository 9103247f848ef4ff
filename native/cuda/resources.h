/* The runtime's objects, owned. Inside the plug-in a failure is an exception, which stops at backend.cu. */
#ifndef NORIA_CUDA_RESOURCES_H
#define NORIA_CUDA_RESOURCES_H

#include <memory>
#include <type_traits>

#include "error.h"
#include "platform.h"

struct Failure {
    noria_status status;
    noria_error error;
};

template <class... Values>
[[noreturn]] void refuse(const char *format, Values... values) {
    Failure failure = {NORIA_FAILED, {}};
    snprintf(failure.error.message, sizeof failure.error.message, format, values...);
    throw failure;
}

inline void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    (void)cudaGetLastError();
    refuse(PLATFORM_NAME ": %s", cudaGetErrorString(status));
}

template <auto RELEASE>
struct Releaser {
    template <class T>
    void operator()(T *object) const {
        (void)RELEASE(object);
    }
};

template <class Handle, auto RELEASE>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<RELEASE>>;

using DeviceMemory = Owned<uint8_t *, cudaFree>;
using PinnedMemory = Owned<uint8_t *, cudaFreeHost>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

inline void check_allocation(cudaError_t status, const char *kind, size_t bytes, const char *purpose) {
    if (status != cudaErrorMemoryAllocation) return check(status);
    (void)cudaGetLastError();
    refuse("out of %s memory: no room for %.1f MiB of %s", kind, bytes / 1048576.0, purpose);
}

inline DeviceMemory device_memory(size_t bytes, const char *purpose) {
    uint8_t *memory = nullptr;
    if (bytes) check_allocation(cudaMalloc(&memory, bytes), "GPU", bytes, purpose);
    return DeviceMemory(memory);
}

inline PinnedMemory pinned_memory(size_t bytes, const char *purpose) {
    uint8_t *memory = nullptr;
    if (bytes) check_allocation(cudaMallocHost(&memory, bytes), "pinned", bytes, purpose);
    return PinnedMemory(memory);
}

inline Stream new_stream() {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return Stream(stream);
}

inline Event new_event(unsigned flags = cudaEventDisableTiming) {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, flags));
    return Event(event);
}

/* What the parts of one allocation are aligned to. */
inline size_t aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

#endif
