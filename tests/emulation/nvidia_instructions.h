/* The device half of native/cuda/nvidia.h, by the PTX manual's account of each instruction. */
#ifndef NORIA_EMULATION_NVIDIA_INSTRUCTIONS_H
#define NORIA_EMULATION_NVIDIA_INSTRUCTIONS_H

#define HAS_MMA true
#define HAS_BULK_COPY (EMULATED_GENERATION >= 9)
#define HAS_GROUP_MMA (EMULATED_GENERATION == 9)

#pragma GCC visibility push(hidden)
inline void sync_warp() { emulation::exchange("sync_warp", 0); }

template <class T>
T shuffle(T value, int lane) {
    return emulation::exchange("shuffle", value)[lane & 31];
}

template <class T>
T shuffle_xor(T value, int mask) {
    return emulation::exchange("shuffle_xor", value)[(threadIdx.x ^ mask) & 31];
}

inline uint32_t warp_max(uint32_t value) {
    const uint32_t *lanes = emulation::exchange("warp_max", value);
    for (int lane = 0; lane < emulation::WARP_LANES; lane++) value = lanes[lane] > value ? lanes[lane] : value;
    return value;
}

inline int dot4(uint32_t a, uint32_t b, int sum) { return dot_signed_bytes(a, b, sum); }
inline float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

inline uint32_t pack_halves(float low, float high) {
    return __builtin_bit_cast(uint16_t, (_Float16)low) | (uint32_t)__builtin_bit_cast(uint16_t, (_Float16)high) << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float fast_sine(float x) { return sinf(x); }
inline float fast_cosine(float x) { return cosf(x); }
inline float4 load_coherent(const float4 *pointer) { return *pointer; }
inline void prefetch(const void *) {}
inline void release_dependents() {}
inline void await_dependencies() { emulation::wait_for_previous_kernel(); }

void copy_async(void *shared, const void *global, bool valid);
inline void commit_copies() { emulation::commit_group(emulation::COPIES); }

template <int PENDING>
void wait_copies() {
    emulation::finish_groups(emulation::COPIES, PENDING);
}

void load_matrices(uint32_t (&r)[4], const void *row);
void load_matrices_transposed(uint32_t (&r)[4], const void *row);
void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_s8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
float dot2(uint32_t a, uint32_t b, float sum);

inline void publish_copies() {}
void barrier_init(uint64_t *barrier);
void bulk_copy(void *shared, const void *global, int bytes, uint64_t *barrier);
void barrier_wait(uint64_t *barrier, int parity);

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector);
uint32_t halves_sub(uint32_t a, uint32_t b);
uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c);

void queue_group_product(float (*c)[4], int n, const uint32_t (&a)[4], const void *tile, int step);
inline void group_replace(uint32_t &operand, uint32_t next, float) { operand = next; }
inline void group_begin() {}
inline void group_commit() { emulation::commit_group(emulation::PRODUCTS); }

template <int N>
void group_mma(float (&c)[N][4], const uint32_t (&a)[4], const void *tile, int step) {
    queue_group_product(c, N, a, tile, step);
}

template <int PENDING, int N>
void group_wait(float (&)[N][4]) {
    emulation::finish_groups(emulation::PRODUCTS, PENDING);
    sync_warp();
}
#pragma GCC visibility pop

#endif
