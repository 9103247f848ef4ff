/* Plain C on four lanes, which compilers map to SSE2 or NEON. vector_avx512.h explains each name. */

enum {
    TILE_PANELS = 2,
    TILE_TOKENS = 2,
    NARROW_TILE_TOKENS = 1,
    NARROW_TOKENS = 1,
    TRANSPOSED_WORDS = 4,
    ATTENTION_QUERIES = 6,
    ATTENTION_VECTORS = 2,
    QUADS_PER_DOT = 1,
    SHORT_PARTIALS = true,
    BYTE_WEIGHT_BIAS = 0
};

typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));

/* Rounded twice: the processor may lack a fused instruction, and a library call would be slow. */
INLINE vf32 fused(vf32 a, vf32 b, vf32 c) { return a * b + c; }
INLINE vf32 smaller(vf32 a, vf32 b) { return select_floats(a < b, a, b); }
INLINE vf32 larger(vf32 a, vf32 b) { return select_floats(a > b, a, b); }
INLINE vi32 select_ints(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }
INLINE vi32 larger_ints(vi32 a, vi32 b) { return select_ints(a > b, a, b); }
INLINE vi32 round_to_ints(vf32 values) { return (vi32)((vu32)(values + 0x1.8p23f) - (vu32)splat(0x1.8p23f)); }

INLINE vhalf low_halves(vu32 words) { return __builtin_convertvector(words, vhalf); }

INLINE vf32 widen(vhalf halves) {
    vu32 bits = __builtin_convertvector(halves, vu32);
    vi32 size = (vi32)(bits & 0x7fff);
    vi32 normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
    vi32 subnormal = (vi32)(to_floats(size) * 0x1p-24f);
    return (vf32)((vu32)select_ints(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}

INLINE vhalf narrow(vf32 values) {
    vu32 bits = (vu32)values & 0x7fffffff;
    vi32 size = (vi32)bits;
    vi32 normal = (vi32)((bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    vi32 subnormal = round_to_ints((vf32)bits * 0x1p24f);
    vi32 beyond = 0x7c00 | ((size > 0x7f800000) & 0x200);
    vi32 half = select_ints(size < 113 << 23, subnormal, select_ints(size < 143 << 23, normal, beyond));
    return low_halves((vu32)half | ((vu32)values >> 16 & 0x8000));
}

INLINE void store_bytes(void *at, vi32 values) {
    UNROLLED_FOR (int i = 0; i < LANES; i++) ((int8_t *)at)[i] = (int8_t)values[i];
}

INLINE vi32 even_lanes(vi32 a, vi32 b) { return (vi32){a[0], a[2], b[0], b[2]}; }
INLINE vi32 odd_lanes(vi32 a, vi32 b) { return (vi32){a[1], a[3], b[1], b[3]}; }

#include "vector_four.h"

INLINE float sum_lanes(vf32 values) { return (values[0] + values[2]) + (values[1] + values[3]); }
INLINE float largest_lane(vf32 values) {
    vf32 two = larger(values, (vf32){values[2], values[3], values[0], values[1]});
    return two[0] > two[1] ? two[0] : two[1];
}

/* Not inline: the kernels call it hundreds of times, and the build would be slow. */
static __attribute__((noinline, const, unused)) vu32 shuffle_bytes(vu32 table, vu32 indexes) {
    uint8_t entries[16];
    store_words(entries, table);
    vu32 found = {0};
    UNROLLED_FOR (int i = 0; i < 32; i += 8) {
        vu32 at = indexes >> i & 15;
        found |= (vu32){entries[at[0]], entries[at[1]], entries[at[2]], entries[at[3]]} << i;
    }
    return found;
}

INLINE vu32 select_bytes(vu32 flags, int first_bit, vu32 yes, vu32 no) {
    vu32 twice = flags >> first_bit & 15;
    twice |= twice << 8;
    return (vu32)select_ints((vi32)((vi8)((twice | twice << 16) & bit_masks(0)) == 0), (vi32)no, (vi32)yes);
}

INLINE vi32 low_shorts(vu32 words) { return (vi32)(words << 16) >> 16; }
INLINE vi16 low_bytes(vu32 words) { return (vi16)((vu16)words << 8) >> 8; }

INLINE vi32 dot_pairs(vi32 sum, vu32 weights, vu32 inputs) {
    return sum + low_shorts(weights) * low_shorts(inputs) + ((vi32)weights >> 16) * ((vi32)inputs >> 16);
}

INLINE vi32 dot_quads(vi32 sum, const vu32 *weights, const uint8_t *inputs, int bits, bool shared) {
    (void)bits, (void)shared;
    vu32 x = splat_word(load_word(inputs));
    return (vi32)((vi16)sum + low_bytes(weights[0]) * low_bytes(x) + ((vi16)weights[0] >> 8) * ((vi16)x >> 8));
}
