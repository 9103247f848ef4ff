/* AVX-512 with VNNI: 32 registers of 16 lanes. */
#include <immintrin.h>

enum {
    TILE_PANELS = 2, /* a wide product's register tile */
    TILE_TOKENS = 6,
    NARROW_TILE_TOKENS = 8,
    NARROW_TOKENS = 16,
    TRANSPOSED_WORDS = 8,
    ATTENTION_QUERIES = 6, /* attention's register tile */
    ATTENTION_VECTORS = 4,
    BYTE_WEIGHT_BIAS = 128 /* the dot product wants unsigned weights */
};

INLINE vf32 fused(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }
/* These two return `b` if either is a NaN. */
INLINE vf32 smaller(vf32 a, vf32 b) { return _mm512_min_ps(a, b); }
INLINE vf32 larger(vf32 a, vf32 b) { return _mm512_max_ps(a, b); }
INLINE vi32 larger_ints(vi32 a, vi32 b) { return (vi32)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vi32 round_to_ints(vf32 values) { return (vi32)_mm512_cvtps_epi32(values); }

INLINE vf32 widen(vhalf halves) { return _mm512_cvtph_ps((__m256i)halves); }
INLINE vhalf narrow(vf32 values) { return (vhalf)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
INLINE vhalf low_halves(vu32 words) { return (vhalf)_mm512_cvtepi32_epi16((__m512i)words); }
INLINE void store_bytes(void *at, vi32 values) { _mm_storeu_si128(at, _mm512_cvtepi32_epi8((__m512i)values)); }

INLINE vf32 load_first(const float *at, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, at); }
INLINE void store_first(float *at, vf32 values, int count) { _mm512_mask_storeu_ps(at, (1u << count) - 1, values); }

/* The even, or odd, lanes of `a` and then of `b`. */
INLINE vi32 even_lanes(vi32 a, vi32 b) {
    __m512i picks = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return (vi32)_mm512_permutex2var_epi32((__m512i)a, picks, (__m512i)b);
}
INLINE vi32 odd_lanes(vi32 a, vi32 b) {
    __m512i picks = _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    return (vi32)_mm512_permutex2var_epi32((__m512i)a, picks, (__m512i)b);
}
INLINE float sum_lanes(vf32 values) { return _mm512_reduce_add_ps(values); }
INLINE float largest_lane(vf32 values) { return _mm512_reduce_max_ps(values); }

/* How many quads of `bits`-bit weights one dot_quads call takes. */
INLINE int quads_per_dot(int bits) { return (void)bits, 1; }

/* Adds to each lane its weights' four bytes times the four signed bytes at `inputs`, quad by quad.
 * `shared` says that other panels use the same inputs. With the intrinsic, GCC copies the accumulator
 * and lets all of a block's prefetches gather at its start; hence the volatile assembly. */
INLINE vi32 dot_quads(vi32 sum, const vu32 *weights, const uint8_t *inputs, int bits, bool shared) {
    (void)bits;
    if (shared)
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights[0]), "v"(splat_word(load_word(inputs))));
    else
        __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0"
                         : "+v"(sum)
                         : "v"(weights[0]), "m"(*(const uint8_t (*)[4])inputs));
    return sum;
}

/* The same for two signed 16-bit values in each lane. */
INLINE vi32 dot_pairs(vi32 sum, vu32 weights, vu32 inputs) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}

/* `count` words from each of 16 / `count` rows: `row`, and every fourth after it. */
INLINE __m512i load_rows(const row_set *rows, int row, int at, int count) {
    if (count == 8)
        return _mm512_inserti32x8(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)(row_in(rows, row) + at))),
                                  _mm256_loadu_si256((const void *)(row_in(rows, row + 4) + at)), 1);
    __m512i all = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(row_in(rows, row) + at)));
    all = _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(row_in(rows, row + 4) + at)), 1);
    all = _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(row_in(rows, row + 8) + at)), 2);
    return _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(row_in(rows, row + 12) + at)), 3);
}

INLINE void transpose_quarters(const row_set *rows, int row, int at, int count, __m512i out[4]) {
    __m512i a = load_rows(rows, row, at, count), b = load_rows(rows, row + 1, at, count);
    __m512i c = load_rows(rows, row + 2, at, count), d = load_rows(rows, row + 3, at, count);
    __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    out[0] = _mm512_unpacklo_epi64(ab_low, cd_low);
    out[1] = _mm512_unpackhi_epi64(ab_low, cd_low);
    out[2] = _mm512_unpacklo_epi64(ab_high, cd_high);
    out[3] = _mm512_unpackhi_epi64(ab_high, cd_high);
}

/* out[i] = the word at byte `at` + 4 i of each row, for i below `count`: 4 or TRANSPOSED_WORDS. */
INLINE void transpose_words(const row_set *rows, int at, int count, vu32 *out) {
    __m512i first[4], second[4];
    transpose_quarters(rows, 0, at, count, first);
    if (count == 8) transpose_quarters(rows, 8, at, count, second);
    UNROLL for (int i = 0; i < 4; i++) {
        out[i] = (vu32)(count == 8 ? _mm512_shuffle_i32x4(first[i], second[i], 0x88) : first[i]);
        if (count == 8) out[i + 4] = (vu32)_mm512_shuffle_i32x4(first[i], second[i], 0xdd);
    }
}
