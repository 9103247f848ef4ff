/* The HIP built-ins of a 64-wide wave, under which the real AMD layer is compiled. */
#ifndef NORIA_EMULATION_AMD_INSTRUCTIONS_H
#define NORIA_EMULATION_AMD_INSTRUCTIONS_H

/* A wave's halves may diverge, so a lane can count only on the values of its own half. */
template <class T>
T read_wave_lane(T value, unsigned source) {
    if (source % 64 / 32 != threadIdx.x % 64 / 32) emulation::fault("a shuffle reads the other half of its wave");
    return emulation::exchange("a shuffle", value)[source % 32];
}

/* As in HIP, and unlike CUDA, `lane` does not wrap at `width`. */
template <class T>
T __shfl(T value, int lane, int width = 64) {
    return read_wave_lane(value, lane + (threadIdx.x % 64 & ~(width - 1)));
}

template <class T>
T __shfl_xor(T value, int mask, int width = 64) {
    int self = threadIdx.x % 64, source = self ^ mask;
    return read_wave_lane(value, source >= ((self + width) & ~(width - 1)) ? self : source);
}

#define __builtin_amdgcn_fence(order, scope)
inline void __builtin_amdgcn_wave_barrier() { emulation::exchange("a wave barrier", 0); }
inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) { return dot_signed_bytes(a, b, sum); }
#define HAS_SIGNED_DOT4

/* Each byte of `picks` names one of the eight, counted from the low end of `low`. */
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t picks) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (picks >> 8 * i & 7) & 0xff) << 8 * i;
    return result;
}

#include "rocm/device.h"

#endif
