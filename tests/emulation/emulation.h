/* native/cuda/platform.h for a CPU: the kernel language in plain C++. Only tests use it. */
#ifndef NORIA_EMULATION_H
#define NORIA_EMULATION_H

#include <math.h>

#include "half.h"
#include "runtime.h"

#define PLATFORM_NAME "emulated GPU"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

/* Aligned as on the device, where a misaligned access traps; here the alignment sanitiser finds it. */
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) int2 {
    int32_t x, y;
};
struct alignas(16) int4 {
    int32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

/* The device saturates, and gives 0 for NaN. */
inline int __float2int_rn(float value) {
    return value != value ? 0 : value >= 0x1p31f ? INT32_MAX : value <= -0x1p31f ? INT32_MIN : (int)rintf(value);
}

inline void __syncthreads() { emulation::block_barrier(); }
inline void __threadfence() {}

template <class T>
T atomicAdd(T *target, std::common_type_t<T> value) {
    T old = *target;
    *target += value;
    return old;
}

inline cudaError_t shared_memory_limit(int, int *bytes) {
    *bytes = EMULATED_SHARED_KIB << 10;
    return cudaSuccess;
}

template <class Arguments>
cudaError_t allow_shared_memory(void (*kernel)(Arguments), int bytes) {
    return emulation::set_shared_limit((const void *)kernel, bytes);
}

template <class Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes, cudaStream_t stream,
                          bool overlap, const Arguments &arguments) {
    static_assert(sizeof arguments <= 4096 && std::is_trivially_copyable_v<Arguments>);
    auto thread = [kernel, arguments] { kernel(arguments); };
    return emulation::queue_kernel({(const void *)kernel, grid, threads, shared_bytes, overlap, thread}, stream);
}

template <class Arguments>
const Arguments &in_place(const Arguments &arguments) {
    return arguments;
}

inline int opaque(int value) { return value; }
inline uint8_t *shared_memory() { return emulation::block_shared_memory; }

inline int dot_signed_bytes(uint32_t a, uint32_t b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

#if EMULATED_WAVE == 64
#include "amd_instructions.h"
#else
#include "nvidia_instructions.h"
#endif

#endif
