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
    QUADS_PER_DOT = 1,
    SHORT_PARTIALS = false,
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

/* To an aligned address, without reading its line first. A task's closing atomic operation completes the store. */
INLINE void store_past_cache(float *at, vf32 values) { _mm512_stream_ps(at, values); }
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

/* LANES bytes, one to a lane. */
INLINE vu32 load_bytes(const void *at) { return (vu32)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }
INLINE vi32 load_signed_bytes(const void *at) { return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128(at)); }
/* The table in every sixteen bytes; and a look-up within each sixteen bytes. */
INLINE vu32 repeat_table(byte_table table) { return (vu32)_mm512_broadcast_i32x4((__m128i)table); }
INLINE vu32 shuffle_bytes(vu32 tables, vu32 indexes) {
    return (vu32)_mm512_shuffle_epi8((__m512i)tables, (__m512i)indexes);
}

/* A lane's byte i comes from `yes` where its `flags` have bit first_bit + i set. */
INLINE vu32 select_bytes(vu32 flags, int first_bit, vu32 yes, vu32 no) {
    __m512i repeated = (__m512i)shuffle_bytes(flags, repeating_byte(first_bit / 8));
    __mmask64 chosen = _mm512_test_epi8_mask(repeated, (__m512i)splat_word(bit_masks(first_bit)));
    return (vu32)_mm512_mask_mov_epi8((__m512i)no, chosen, (__m512i)yes);
}

/* Replaces each 16-bit index with the table's entry. `size` is a power of two from 256. Word permutes
 * cover 64 entries each, and beat gathers on all but the largest tables. */
INLINE vu32 look_up_pairs(const uint16_t *table, int size, vu32 pairs) {
    const __m512i indexes = (__m512i)pairs;
    if (size > 1024) {
        __m512i low = _mm512_i32gather_epi32((__m512i)(pairs & 0xffff), table, 2);
        __m512i high = _mm512_i32gather_epi32((__m512i)(pairs >> 16), table, 2);
        return ((vu32)low & 0xffff) | (vu32)high << 16;
    }
    const __m512i *parts = (const __m512i *)table;
    const __m512i bit = _mm512_set1_epi16(64);
    __mmask32 first = _mm512_testn_epi16_mask(indexes, bit), second = _mm512_test_epi16_mask(indexes, bit);
    __m512i found[8];
    UNROLLED_FOR (int i = 0; i < size / 128; i++) {
        __m512i half_done = _mm512_mask2_permutex2var_epi16(parts[4 * i], indexes, first, parts[4 * i + 1]);
        found[i] = _mm512_mask2_permutex2var_epi16(parts[4 * i + 2], half_done, second, parts[4 * i + 3]);
    }
    UNROLLED_FOR (int level = 0; level < 3; level++) {
        __mmask32 upper = _mm512_test_epi16_mask(indexes, _mm512_set1_epi16((short)(128 << level)));
        UNROLLED_FOR (int i = 0; i < size / 256 >> level; i++)
            found[i] = _mm512_mask_mov_epi16(found[2 * i], upper, found[2 * i + 1]);
    }
    return (vu32)found[0];
}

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
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        out[i] = (vu32)(count == 8 ? _mm512_shuffle_i32x4(first[i], second[i], 0x88) : first[i]);
        if (count == 8) out[i + 4] = (vu32)_mm512_shuffle_i32x4(first[i], second[i], 0xdd);
    }
}
