/* The device half of platform.h on AMD's waves of 32 or 64 lanes. Kernels take their portable paths here. */
#ifndef NORIA_ROCM_DEVICE_H
#define NORIA_ROCM_DEVICE_H

#define HAS_MMA false
#define HAS_BULK_COPY false
#define HAS_GROUP_MMA false

/* A wave runs in step, so this only keeps accesses to memory from moving across it. */
DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class T>
DEVICE T shuffle(T value, int lane) {
    return __shfl(value, lane & 31, 32);
}

template <class T>
DEVICE T shuffle_xor(T value, int mask) {
    return __shfl_xor(value, mask, 32);
}

DEVICE uint32_t warp_max(uint32_t value) {
    for (int mask = 16; mask; mask /= 2) {
        uint32_t other = shuffle_xor(value, mask);
        value = other > value ? other : value;
    }
    return value;
}

DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
#if defined(HAS_SIGNED_DOT4)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#elif defined(HAS_MIXED_DOT4)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
#endif
}

DEVICE float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE uint32_t pack_halves(float low, float high) {
    return __builtin_bit_cast(uint16_t, (_Float16)low) | (uint32_t)__builtin_bit_cast(uint16_t, (_Float16)high) << 16;
}

DEVICE float dot2(uint32_t a, uint32_t b, float sum) {
#if defined(HAS_HALF_DOT2)
    typedef _Float16 pair __attribute__((ext_vector_type(2)));
    return __builtin_amdgcn_fdot2(__builtin_bit_cast(pair, a), __builtin_bit_cast(pair, b), sum, false);
#else
    return fmaf(half_to_float(a >> 16), half_to_float(b >> 16), fmaf(half_to_float(a), half_to_float(b), sum));
#endif
}

DEVICE uint32_t halves_sub(uint32_t a, uint32_t b) {
    return pack_halves(half_to_float(a) - half_to_float(b), half_to_float(a >> 16) - half_to_float(b >> 16));
}

DEVICE uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c) {
    return pack_halves(fmaf(half_to_float(a), half_to_float(b), half_to_float(c)),
                       fmaf(half_to_float(a >> 16), half_to_float(b >> 16), half_to_float(c >> 16)));
}

DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t picks = (selector & 7) | (selector & 0x70) << 4 | (selector & 0x700) << 8 | (selector & 0x7000) << 12;
    return __builtin_amdgcn_perm(b, a, picks);
}

DEVICE float fast_exp2(float x) { return exp2f(x); }
DEVICE float fast_divide(float a, float b) { return a / b; }
DEVICE float fast_sine(float x) { return sinf(x); }
DEVICE float fast_cosine(float x) { return cosf(x); }

/* An atomic load passes the caches that are private to a compute unit. */
DEVICE float4 load_coherent(const float4 *pointer) {
    auto load = [&](int i) {
        return __uint_as_float(__atomic_load_n((const uint32_t *)pointer + i, __ATOMIC_RELAXED));
    };
    return {load(0), load(1), load(2), load(3)};
}

DEVICE void prefetch(const void *) {}

/* Copies and launches finish in order, so there is nothing to wait for. */
DEVICE void copy_async(void *shared, const void *global, bool valid) {
    *(uint4 *)shared = valid ? *(const uint4 *)global : uint4{0, 0, 0, 0};
}
DEVICE void commit_copies() {}
template <int PENDING>
DEVICE void wait_copies() {}
DEVICE void release_dependents() {}
DEVICE void await_dependencies() {}

/* Named only in branches that are discarded here. */
__device__ void load_matrices(uint32_t (&r)[4], const void *row);
__device__ void load_matrices_transposed(uint32_t (&r)[4], const void *row);
__device__ void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
__device__ void mma_s8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
__device__ void publish_copies();
__device__ void barrier_init(uint64_t *barrier);
__device__ void bulk_copy(void *shared, const void *global, int bytes, uint64_t *barrier);
__device__ void barrier_wait(uint64_t *barrier, int parity);
__device__ void group_replace(uint32_t &operand, uint32_t next, float sum);
__device__ void group_begin();
__device__ void group_commit();
template <int PENDING, int N>
__device__ void group_wait(float (&c)[N][4]);
template <int N>
__device__ void group_mma(float (&c)[N][4], const uint32_t (&a)[4], const void *tile, int step);

#endif
