/* Small pieces that many kernels share. */
#ifndef NORIA_CUDA_WARP_H
#define NORIA_CUDA_WARP_H

#include "layout.h"
#include "noria.h"

constexpr int WARP = 32, CACHE_LINE = 128;
constexpr float LOG2_E = 1.44269504f;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }
DEVICE int warp_count() { return blockDim.x / WARP; }

HOST_DEVICE constexpr uint32_t each_byte(uint32_t value) { return value * 0x01010101u; }
DEVICE void spread(uint4 words, uint32_t *out) {
    out[0] = words.x, out[1] = words.y, out[2] = words.z, out[3] = words.w;
}

/* Over each run of LANES lanes. They all get the same bits. */
template <int LANES = WARP, class T>
DEVICE T lanes_sum(T value) {
    UNROLLED_FOR (int mask = 1; mask < LANES; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

/* Magnitudes order as these do, with a NaN on top, so that a NaN reaches the logits. */
DEVICE int magnitude_bits(float value) { return __float_as_int(value) & 0x7fffffff; }

/* Values order as these do. No number has the key 0. */
DEVICE uint32_t order_key(float value) {
    uint32_t bits = __float_as_uint(value + 0.0f);
    return value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float value_of_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

/* The cosine and the sine of (position + evicted) * frequency. */
DEVICE float2 turn_at(float frequency, int position, int evicted = 0) {
    constexpr float TURN = 6.28318548f, TURN_REST = -1.74845553e-7f; /* together, 2 pi */
    float angle = position * frequency;
    if (evicted) { /* they have no end, and single precision would lose the distance between neighbours */
        double circles = evicted * (frequency * (0.5 / M_PI));
        angle = fmaf(circles - rint(circles), TURN, angle);
    }
    float whole = rintf(angle * (1 / TURN));
    angle = fmaf(-whole, TURN_REST, fmaf(-whole, TURN, angle));
    return {fast_cosine(angle), fast_sine(angle)};
}

/* Of the lanes' candidates, the largest key with its lowest index. */
DEVICE uint2 best_of_warp(uint2 candidate) {
    uint32_t key = warp_max(candidate.x);
    return {key, ~warp_max(candidate.x == key ? ~candidate.y : 0)};
}

DEVICE float inverse_rms(float squares, int count, float epsilon) {
    return rsqrtf(fast_divide(squares, count) + epsilon);
}

/* Every gate is x times a sigmoid. */
DEVICE float apply_gate(noria_gate gate, float limit, float x, float up) {
    if (limit) x = x > limit ? limit : x, up = up > limit ? limit : up < -limit ? -limit : up;
    float argument = gate == NORIA_GELU ? 1.59576912f * fmaf(0.044715f * x * x, x, x) : x;
    if (gate == NORIA_SHIFTED_SILU) argument = 1.702f * x, up += 1;
    return fast_divide(x, 1 + fast_exp2(-LOG2_E * argument)) * up;
}

#endif
