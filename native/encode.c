/* Floats to quantised blocks, for conversion. The loops have fixed lengths and no float sums across a block, so
 * that compilers vectorise them. */
#include <math.h>
#include <string.h>

#include "error.h"
#include "types.h"

enum { BLOCK = 32, FP4_GROUP = 16, FP4_GROUPS = 4, FP4_TRIALS = 8, LARGEST_E4M3_CODE = 126 };

enum { LANES = 4 }; /* what every processor has */
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

static inline int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The nearest code, ties to even, in a small float format without a sign. */
static inline int32_t small_float_code(float size, int bias, int mantissa_bits) {
    int32_t lowest = 128 - bias, exponent = bits_of(size) >> 23;
    exponent = exponent < lowest ? lowest : exponent;
    /* Adding a number whose last bit is worth one step does the rounding. */
    float pivot = float_of((exponent + 23 - mantissa_bits) << 23);
    return ((exponent - lowest) << mantissa_bits) + (bits_of(size + pivot) - bits_of(pivot));
}

static inline void store_half(float value, uint8_t *out) {
    uint16_t half = (uint16_t)(small_float_code(fabsf(value), 15, 10) | (signbit(value) ? 0x8000 : 0));
    memcpy(out, &half, sizeof half);
}

static inline float largest_size(const float *values, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        int32_t size = bits_of(values[i]) & INT32_MAX;
        largest = size > largest ? size : largest;
    }
    return float_of(largest);
}

/* A scale too small to invert is stored as 0 anyway. */
static inline float inverse_of(float scale) { return fabsf(scale) < 1e-30f ? 0 : 1 / scale; }

static void encode_q8_0(const float *restrict values, uint8_t *restrict out) {
    float scale = largest_size(values, BLOCK) / 127, inverse = inverse_of(scale);
    store_half(scale, out);
    for (int i = 0; i < BLOCK; i++) { /* ties go away from zero */
        out[2 + i] = (uint8_t)(int32_t)(values[i] * inverse + copysignf(0x1.fffffep-2f, values[i]));
    }
}

static void encode_q4_0(const float *restrict values, uint8_t *restrict out) {
    float largest = largest_size(values, BLOCK);
    int peak = 0;
    while (peak < BLOCK - 1 && fabsf(values[peak]) != largest) peak++;
    float scale = values[peak] / -8, inverse = inverse_of(scale);
    store_half(scale, out);
    uint8_t codes[BLOCK];
    for (int i = 0; i < BLOCK; i++) codes[i] = (uint8_t)(int32_t)(values[i] * inverse + 8.5f);
    for (int i = 0; i < BLOCK; i++) codes[i] = codes[i] > 15 ? 15 : codes[i];
    for (int i = 0; i < BLOCK / 2; i++) out[2 + i] = (uint8_t)(codes[i] | codes[i + BLOCK / 2] << 4);
}

static inline float e4m3_value(int32_t code) {
    return code < 8 ? (float)code * 0x1p-9f : float_of((code + (120 << 3)) << 20);
}

static inline floats lesser(floats a, floats b) { return (floats)(((a < b) & (ints)a) | (~(a < b) & (ints)b)); }

/* What to add to a size of up to 6, so that the sum's last bit is worth one step of E2M1. */
static inline floats e2m1_pivots(floats sizes) {
    ints small = sizes < 1;
    return (floats)((small & bits_of(1)) | (~small & (ints)sizes & 0x7f800000)) * 0x1p22f;
}

static inline floats within_e2m1(floats sizes) { return lesser(sizes, (floats){0} + 6); }

/* E2M1 has nothing between 4 and 6, so the best scale often maps the peak to 4, or clips it a little.
 * This tries each scale of that octave, one to a lane. */
static int32_t best_fp4_scale(const float *values) {
    int32_t first = small_float_code(largest_size(values, FP4_GROUP) / 6, 7, 3) - 2;
    int32_t last_first = LARGEST_E4M3_CODE + 1 - FP4_TRIALS;
    first = first < 1 ? 1 : first > last_first ? last_first : first;
    int32_t best = first;
    float least = INFINITY;
    for (int32_t code = first; code < first + FP4_TRIALS; code += LANES) {
        floats scales = {e4m3_value(code), e4m3_value(code + 1), e4m3_value(code + 2), e4m3_value(code + 3)};
        floats inverses = 1 / scales, errors = {0};
        for (int i = 0; i < FP4_GROUP; i++) {
            floats sizes = within_e2m1(fabsf(values[i]) * inverses), pivots = e2m1_pivots(sizes);
            floats misses = fabsf(values[i]) - scales * (sizes + pivots - pivots);
            errors += misses * misses;
        }
        for (int lane = 0; lane < LANES; lane++) {
            best = errors[lane] < least ? code + lane : best;
            least = errors[lane] < least ? errors[lane] : least;
        }
    }
    return best;
}

static void encode_nvfp4(const float *restrict values, uint8_t *restrict out) {
    for (int group = 0; group < FP4_GROUPS; group++, values += FP4_GROUP) {
        out[group] = (uint8_t)best_fp4_scale(values);
        float inverse = 1 / e4m3_value(out[group]);
        int32_t codes[FP4_GROUP];
        for (int i = 0; i < FP4_GROUP; i += LANES) {
            ints bits;
            memcpy(&bits, values + i, sizeof bits);
            floats sizes = within_e2m1((floats)(bits & INT32_MAX) * inverse), pivots = e2m1_pivots(sizes);
            ints octaves = ((ints)pivots - bits_of(0x1p22f)) >> 23;
            ints found = (2 * octaves + (ints)(sizes + pivots) - (ints)pivots) | ((bits < 0) & 8);
            memcpy(codes + i, &found, sizeof found);
        }
        uint8_t *nibbles = out + FP4_GROUPS + group * FP4_GROUP / 2;
        for (int i = 0; i < FP4_GROUP / 2; i++) nibbles[i] = (uint8_t)(codes[i] | codes[i + FP4_GROUP / 2] << 4);
    }
}

static void encode_bf16(const float *restrict value, uint8_t *restrict out) {
    uint32_t bits = (uint32_t)bits_of(*value);
    uint16_t rounded = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    memcpy(out, &rounded, sizeof rounded);
}

noria_status noria_encode(uint32_t type, const float *values, uint64_t count, uint8_t *out, noria_error *error) {
    void (*encode)(const float *, uint8_t *) = type == TYPE_BF16    ? encode_bf16
                                               : type == TYPE_Q8_0  ? encode_q8_0
                                               : type == TYPE_Q4_0  ? encode_q4_0
                                               : type == TYPE_NVFP4 ? encode_nvfp4
                                                                    : NULL;
    uint64_t step = (uint64_t)block_values(type), size = (uint64_t)block_bytes(type);
    if (!encode || count % step) return fail(error, "cannot encode these values as type %u", type);
    for (; count; count -= step, values += step, out += size) encode(values, out);
    return NORIA_OK;
}
