/* Vectors of LANES 32-bit values. Arithmetic uses the compiler's own operators; a tier's header
 * adds the few operations that they cannot express, and the tile sizes that fit its registers. */
#ifndef NORIA_VECTOR_H
#define NORIA_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#ifdef SANITIZED /* the checks in unrolled kernels take many minutes to compile */
#define UNROLLED_FOR for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 64") for
#endif

#if defined(__AVX512VNNI__)
#define LANES 16
#define TIER_HEADER "vector_avx512.h"
#elif defined(__AVX2__)
#define LANES 8
#define TIER_HEADER "vector_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#define LANES 4
#define TIER_HEADER "vector_neon.h"
#else
#define LANES 4
#define TIER_HEADER "vector_portable.h"
#endif
#define VECTOR_BYTES (4 * LANES)

typedef float vf32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vu64 __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vi8 __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t byte_table __attribute__((vector_size(16)));
typedef uint16_t vhalf __attribute__((vector_size(VECTOR_BYTES / 2))); /* LANES 16-bit values */

#define DEFINE_ACCESS(name, type)             \
    INLINE type load_##name(const void *at) { \
        type value;                           \
        memcpy(&value, at, sizeof value);     \
        return value;                         \
    }                                         \
    INLINE void store_##name(void *at, type value) { memcpy(at, &value, sizeof value); }
DEFINE_ACCESS(floats, vf32)
DEFINE_ACCESS(words, vu32)
DEFINE_ACCESS(halves, vhalf)
DEFINE_ACCESS(float, float)
DEFINE_ACCESS(word, uint32_t)

INLINE vf32 splat(float value) { return value - (vf32){0}; }
INLINE vu32 splat_word(uint32_t value) { return value + (vu32){0}; }
INLINE vf32 to_floats(vi32 values) { return __builtin_convertvector(values, vf32); }
INLINE vf32 select_floats(vi32 mask, vf32 yes, vf32 no) { return (vf32)((mask & (vi32)yes) | (~mask & (vi32)no)); }

/* LANES rows of bytes, as one pointer for every four rows. That is few enough to stay in registers. */
typedef struct {
    const uint8_t *fours[LANES / 4];
    size_t stride, three_strides;
} row_set;

INLINE const uint8_t *row_in(const row_set *rows, int row) {
    return rows->fours[row / 4] + (row % 4 == 3 ? rows->three_strides : row % 4 * rows->stride);
}

/* The four bits from `first_bit`, which is a multiple of four, each in its own byte. */
INLINE uint32_t bit_masks(int first_bit) { return 0x08040201u << first_bit % 8; }
/* The shuffle_bytes indexes that fill each lane with one of its bytes. */
INLINE vu32 repeating_byte(int which) {
    static const uint32_t lanes[] = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    return (load_words(lanes) + (uint32_t)which) * 0x01010101;
}

#include TIER_HEADER

/* dot_quads adds to a partial sum: the whole sum where a tier has 32-bit dot products, or else two halves of 16 bits.
 */
INLINE int quads_per_partial(int bits) { return !SHORT_PARTIALS || bits <= 4 ? 8 : bits <= 7 ? 128 >> bits : 1; }
INLINE vi32 begin_partial(vi32 sum) { return SHORT_PARTIALS ? (vi32){0} : sum; }
INLINE vi32 end_partial(vi32 sum, vi32 partial) {
    return SHORT_PARTIALS ? dot_pairs(sum, (vu32)partial, splat_word(0x00010001)) : partial;
}

INLINE vi32 lane_indexes(void) {
    static const int32_t indexes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi32)load_words(indexes);
}

/* At most `count` values; the other lanes read as zero and are not written. */
INLINE vf32 load_some(const float *at, int count) { return count >= LANES ? load_floats(at) : load_first(at, count); }
INLINE void store_some(float *at, vf32 values, int count) {
    if (count >= LANES)
        store_floats(at, values);
    else
        store_first(at, values, count);
}

/* Accurate to about two units in the last place. Arguments below -60 give exactly 0, which keeps
 * slow subnormal numbers out of later products. */
INLINE vf32 exponential(vf32 x) {
    const float rounder = 0x1.8p23f;
    vf32 bounded = smaller(splat(88.0f), x);
    vf32 shifted = fused(bounded, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    vf32 r = fused(n, splat(-1.42860677e-6f), fused(n, splat(-0.693145752f), bounded));
    vf32 series = fused(r, splat(1.0f / 720), splat(1.0f / 120));
    series = fused(fused(fused(series, r, splat(1.0f / 24)), r, splat(1.0f / 6)), r, splat(0.5f));
    series = fused(fused(series, r, splat(1.0f)), r, splat(1.0f));
    vf32 power = (vf32)(((vu32)shifted + 127) << 23);
    return (vf32)((vi32)(series * power) & ~(x < -60.0f));
}

#endif
