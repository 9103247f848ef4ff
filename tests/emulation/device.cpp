/* The device's description, errors, and kernel launches. */
#include "device.h"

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
        case cudaSuccess:
            return "no error";
        case cudaErrorInvalidValue:
            return "invalid argument";
        case cudaErrorMemoryAllocation:
            return "out of memory";
        case cudaErrorInvalidConfiguration:
            return "invalid configuration argument";
        case cudaErrorInvalidDevice:
            return "invalid device ordinal";
        case cudaErrorNotReady:
            return "device not ready";
        case cudaErrorHostMemoryAlreadyRegistered:
            return "the memory is already registered";
    }
    return "unknown error";
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) { return index == 0 ? cudaSuccess : report(cudaErrorInvalidDevice); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
    *properties = {"Emulated " EMULATED_NAME, EMULATED_GENERATION, 4};
    return cudaSetDevice(index);
}

cudaError_t emulation::set_shared_limit(const void *kernel, size_t bytes) {
    auto lock = lock_device();
    if (bytes > MAX_SHARED_BYTES) return report(cudaErrorInvalidValue);
    if (EMULATED_WAVE == 32) shared_limits[kernel] = bytes;
    return cudaSuccess;
}

cudaError_t emulation::queue_kernel(kernel_launch launch, cudaStream_t stream) {
    auto lock = lock_device();
    dim3 grid = launch.grid;
    if (launch.threads < 1 || launch.threads > MAX_BLOCK_THREADS || !grid.x || !grid.y || !grid.z ||
        grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        return report(cudaErrorInvalidConfiguration);
    auto asked = shared_limits.find(launch.kernel);
    if (launch.shared_bytes > (asked == shared_limits.end() ? UNASKED_SHARED_BYTES : asked->second))
        return report(cudaErrorInvalidValue);
    launch.overlap &= EMULATED_GENERATION >= 9;
    queue_work(stream, {nullptr, std::make_shared<kernel_launch>(std::move(launch))});
    return cudaSuccess;
}
