/* The device's description, errors, and kernel launches. */
#include "device.h"

#include <cstdio>
#include <cstdlib>
#include <map>

using namespace emulation;

static cudaError_t last_error;
static std::map<const void *, size_t> shared_limits;

cudaError_t emulation::report(cudaError_t error) { return last_error = error; }

size_t emulation::setting(const char *variable, size_t otherwise) {
    const char *value = getenv(variable);
    return value ? strtoull(value, nullptr, 10) : otherwise;
}

cudaError_t cudaGetLastError() {
    auto lock = lock_device();
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaSuccess: return "no error";
        case cudaErrorInvalidValue: return "invalid argument";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorInvalidConfiguration: return "invalid configuration argument";
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        case cudaErrorNotReady: return "device not ready";
        case cudaErrorHostMemoryAlreadyRegistered: return "the memory is already registered";
    }
    return "unknown error";
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) { return index == 0 ? cudaSuccess : report(cudaErrorInvalidDevice); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
    size_t free_bytes, total_bytes;
    cudaMemGetInfo(&free_bytes, &total_bytes);
    *properties = {"", 8, 0, EMULATED_WAVE, 4, total_bytes, DEFAULT_SHARED_BYTES, MAX_SHARED_BYTES};
    snprintf(properties->name, sizeof properties->name, "Emulated GPU, wave %d", EMULATED_WAVE);
    return cudaSetDevice(index);
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int shared_bytes) {
    auto lock = lock_device();
    if ((size_t)shared_bytes > MAX_SHARED_BYTES) return report(cudaErrorInvalidValue);
    shared_limits[kernel] = shared_bytes;
    return cudaSuccess;
}

cudaError_t emulation::queue_kernel(const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                                    std::function<void()> thread) {
    auto lock = lock_device();
    size_t threads = (size_t)block.x * block.y * block.z;
    if (!threads || threads > MAX_BLOCK_THREADS || block.z > 64 || !grid.x || !grid.y || !grid.z ||
        grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        return report(cudaErrorInvalidConfiguration);
    if (shared_bytes > (shared_limits.count(kernel) ? shared_limits[kernel] : DEFAULT_SHARED_BYTES))
        return report(cudaErrorInvalidValue);
    if (setting("NORIA_EMULATED_BROKEN", 0)) return cudaSuccess; /* A device whose kernels silently do nothing. */
    queue_work(stream, [=] { run_grid(kernel, grid, block, shared_bytes, thread); });
    return cudaSuccess;
}
