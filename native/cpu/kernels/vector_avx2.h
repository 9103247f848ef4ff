/* AVX2 with FMA and F16C, with or without AVX-VNNI: 16 registers of 8 lanes. vector_avx512.h explains each name. */
#include <immintrin.h>

enum {
    TILE_PANELS = 2,
    TILE_TOKENS = 3,
    NARROW_TILE_TOKENS = 4,
    NARROW_TOKENS = 8,
    TRANSPOSED_WORDS = 4,
    ATTENTION_QUERIES = 6,
    ATTENTION_VECTORS = 2,
    QUADS_PER_DOT = 1,
#ifdef __AVXVNNI__
    SHORT_PARTIALS = false,
    BYTE_WEIGHT_BIAS = 128
#else
    SHORT_PARTIALS = true,
    BYTE_WEIGHT_BIAS = 0
#endif
};

INLINE vf32 fused(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf32 smaller(vf32 a, vf32 b) { return _mm256_min_ps(a, b); }
INLINE vf32 larger(vf32 a, vf32 b) { return _mm256_max_ps(a, b); }
INLINE vi32 larger_ints(vi32 a, vi32 b) { return (vi32)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi32 round_to_ints(vf32 values) { return (vi32)_mm256_cvtps_epi32(values); }

INLINE vf32 widen(vhalf halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE vhalf narrow(vf32 values) { return (vhalf)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
INLINE vhalf low_halves(vu32 words) {
    __m256i low = (__m256i)(words & 0xffff);
    return (vhalf)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
INLINE void store_bytes(void *at, vi32 values) {
    __m256i wide = (__m256i)values;
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    _mm_storel_epi64(at, _mm_packs_epi16(shorts, shorts));
}

INLINE __m256i first_lanes(int count) { return (__m256i)((vi32){0, 1, 2, 3, 4, 5, 6, 7} < count); }
INLINE void store_past_cache(float *at, vf32 values) { _mm256_stream_ps(at, values); }
INLINE vf32 load_first(const float *at, int count) { return _mm256_maskload_ps(at, first_lanes(count)); }
INLINE void store_first(float *at, vf32 values, int count) { _mm256_maskstore_ps(at, first_lanes(count), values); }

INLINE vi32 even_lanes(vi32 a, vi32 b) {
    return (vi32)_mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((vf32)a, (vf32)b, 0x88), 0xd8);
}
INLINE vi32 odd_lanes(vi32 a, vi32 b) {
    return (vi32)_mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((vf32)a, (vf32)b, 0xdd), 0xd8);
}
INLINE float sum_lanes(vf32 values) {
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
INLINE float largest_lane(vf32 values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE vu32 load_bytes(const void *at) { return (vu32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }
INLINE vi32 load_signed_bytes(const void *at) { return (vi32)_mm256_cvtepi8_epi32(_mm_loadl_epi64(at)); }
INLINE vu32 repeat_table(byte_table table) { return (vu32)_mm256_broadcastsi128_si256((__m128i)table); }
INLINE vu32 shuffle_bytes(vu32 tables, vu32 indexes) {
    return (vu32)_mm256_shuffle_epi8((__m256i)tables, (__m256i)indexes);
}

INLINE vu32 select_bytes(vu32 flags, int first_bit, vu32 yes, vu32 no) {
    vi8 masks = (vi8)splat_word(bit_masks(first_bit)),
        repeated = (vi8)shuffle_bytes(flags, repeating_byte(first_bit / 8));
    return (vu32)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)((repeated & masks) == masks));
}

INLINE vu32 look_up_pairs(const uint16_t *table, int size, vu32 pairs) {
    (void)size;
    vu32 low = (vu32)_mm256_i32gather_epi32((const int *)table, (__m256i)(pairs & 0xffff), 2);
    vu32 high = (vu32)_mm256_i32gather_epi32((const int *)table, (__m256i)(pairs >> 16), 2);
    return (vu32)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
}

#ifdef __AVXVNNI__
INLINE vi32 dot_pairs(vi32 sum, vu32 weights, vu32 inputs) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
}

INLINE vi32 dot_quads(vi32 sum, const vu32 *weights, const uint8_t *inputs, int bits, bool shared) {
    (void)bits, (void)shared;
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights[0]), "x"(splat_word(load_word(inputs))));
    return sum;
}
#else
INLINE vi32 dot_pairs(vi32 sum, vu32 weights, vu32 inputs) {
    sum += (vi32)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
    __asm__ volatile("" : "+x"(sum)); /* or GCC regroups the additions, and spills their terms */
    return sum;
}

INLINE vi32 dot_quads(vi32 sum, const vu32 *weights, const uint8_t *inputs, int bits, bool shared) {
    (void)shared;
    __m256i w = (__m256i)weights[0], x = (__m256i)splat_word(load_word(inputs));
    /* Unsigned 8-bit weights could saturate, so those stay signed and lend their signs. */
    __m256i products =
        bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)) : _mm256_maddubs_epi16(w, x);
    sum = (vi32)_mm256_add_epi16((__m256i)sum, products);
    __asm__ volatile("" : "+x"(sum));
    return sum;
}
#endif

INLINE __m256i load_two_rows(const row_set *rows, int row, int at) {
    return _mm256_loadu2_m128i((const void *)(row_in(rows, row + 4) + at), (const void *)(row_in(rows, row) + at));
}

INLINE void transpose_words(const row_set *rows, int at, int count, vu32 *out) {
    (void)count;
    __m256i a = load_two_rows(rows, 0, at), b = load_two_rows(rows, 1, at);
    __m256i c = load_two_rows(rows, 2, at), d = load_two_rows(rows, 3, at);
    __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    out[0] = (vu32)_mm256_unpacklo_epi64(ab_low, cd_low);
    out[1] = (vu32)_mm256_unpackhi_epi64(ab_low, cd_low);
    out[2] = (vu32)_mm256_unpacklo_epi64(ab_high, cd_high);
    out[3] = (vu32)_mm256_unpackhi_epi64(ab_high, cd_high);
}
