/* platform.h for AMD cards: HIP under CUDA's names. */
#ifndef NORIA_ROCM_AMD_H
#define NORIA_ROCM_AMD_H

#include <hip/hip_runtime.h>

#define PLATFORM_NAME "ROCm"

#define cudaError_t hipError_t
#define cudaSuccess hipSuccess
#define cudaErrorNotReady hipErrorNotReady
#define cudaErrorMemoryAllocation hipErrorOutOfMemory
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError

#define cudaDeviceProp hipDeviceProp_t
#define cudaGetDeviceCount hipGetDeviceCount
#define cudaGetDeviceProperties hipGetDeviceProperties
#define cudaSetDevice hipSetDevice
#define cudaDeviceSynchronize hipDeviceSynchronize

#define cudaMemGetInfo hipMemGetInfo
#define cudaMalloc hipMalloc
#define cudaFree hipFree
#define cudaFreeHost hipHostFree
#define cudaHostRegister hipHostRegister
#define cudaHostRegisterDefault hipHostRegisterDefault
#define cudaHostUnregister hipHostUnregister
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyHostToDevice hipMemcpyHostToDevice
#define cudaMemcpyDeviceToHost hipMemcpyDeviceToHost
#define cudaMemcpyDeviceToDevice hipMemcpyDeviceToDevice
#define cudaMemsetAsync hipMemsetAsync

#define cudaStream_t hipStream_t
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaStreamDestroy hipStreamDestroy
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaStreamWaitEvent hipStreamWaitEvent

#define cudaEvent_t hipEvent_t
#define cudaEventCreateWithFlags hipEventCreateWithFlags
#define cudaEventDefault hipEventDefault
#define cudaEventDisableTiming hipEventDisableTiming
#define cudaEventRecord hipEventRecord
#define cudaEventQuery hipEventQuery
#define cudaEventSynchronize hipEventSynchronize
#define cudaEventElapsedTime hipEventElapsedTime
#define cudaEventDestroy hipEventDestroy

#define cudaGraph_t hipGraph_t
#define cudaGraphExec_t hipGraphExec_t
#define cudaStreamBeginCapture hipStreamBeginCapture
#define cudaStreamCaptureModeThreadLocal hipStreamCaptureModeThreadLocal
#define cudaStreamEndCapture hipStreamEndCapture
#define cudaGraphInstantiateWithFlags hipGraphInstantiateWithFlags
#define cudaGraphLaunch hipGraphLaunch
#define cudaGraphDestroy hipGraphDestroy
#define cudaGraphExecDestroy hipGraphExecDestroy

template <class T>
hipError_t cudaMallocHost(T **memory, size_t size) {
    return hipHostMalloc((void **)memory, size, hipHostMallocDefault);
}

inline hipError_t shared_memory_limit(int device, int *bytes) {
    return hipDeviceGetAttribute(bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, device);
}

/* A block may have all of the shared memory without asking. */
template <class Arguments>
hipError_t allow_shared_memory(void (*)(Arguments), int) {
    return hipSuccess;
}

template <class Arguments>
hipError_t launch_kernel(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes, hipStream_t stream,
                         bool /* overlap */, const Arguments &arguments) {
    void *parameters[] = {(void *)&arguments};
    return hipLaunchKernel((const void *)kernel, grid, dim3(threads), parameters, shared_bytes, stream);
}

DEVICE uint8_t *shared_memory() {
    extern __shared__ __attribute__((aligned(1024))) uint8_t dynamic_shared[];
    return dynamic_shared;
}

template <class Arguments>
DEVICE const Arguments &in_place(const Arguments &) {
    return *(const Arguments *)__builtin_amdgcn_kernarg_segment_ptr();
}

DEVICE int opaque(int value) {
    asm volatile("" : "+v"(value));
    return value;
}

#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || \
    defined(__gfx1030__) || defined(__gfx1031__) || defined(__gfx1032__)
#define HAS_SIGNED_DOT4
#elif defined(__GFX11__) || defined(__GFX12__)
#define HAS_MIXED_DOT4
#endif
#if defined(HAS_SIGNED_DOT4) || defined(HAS_MIXED_DOT4)
#define HAS_HALF_DOT2
#endif

#include "device.h"

#endif
