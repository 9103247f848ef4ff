/* Arm NEON with dot products: 32 registers of 4 lanes. vector_avx512.h explains each name. */
#include <arm_neon.h>

enum {
    TILE_PANELS = 2,
    TILE_TOKENS = 4,
    NARROW_TILE_TOKENS = 4,
    NARROW_TOKENS = 8,
    TRANSPOSED_WORDS = 4,
    ATTENTION_QUERIES = 6,
    ATTENTION_VECTORS = 4,
    QUADS_PER_DOT = 4,
    SHORT_PARTIALS = false,
    BYTE_WEIGHT_BIAS = 0
};

INLINE vf32 fused(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }
INLINE vf32 smaller(vf32 a, vf32 b) { return select_floats(a < b, a, b); }
INLINE vf32 larger(vf32 a, vf32 b) { return select_floats(a > b, a, b); }
INLINE vi32 larger_ints(vi32 a, vi32 b) { return vmaxq_s32(a, b); }
INLINE vi32 round_to_ints(vf32 values) { return vcvtnq_s32_f32(values); }

INLINE vf32 widen(vhalf halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
INLINE vhalf narrow(vf32 values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }
INLINE vhalf low_halves(vu32 words) { return vmovn_u32(words); }
INLINE void store_bytes(void *at, vi32 values) {
    int16x4_t shorts = vmovn_s32(values);
    store_word(at, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE vi32 even_lanes(vi32 a, vi32 b) { return vuzp1q_s32(a, b); }
INLINE vi32 odd_lanes(vi32 a, vi32 b) { return vuzp2q_s32(a, b); }
INLINE float sum_lanes(vf32 values) { return vaddvq_f32(values); }
INLINE float largest_lane(vf32 values) { return vmaxvq_f32(values); }

INLINE vu32 shuffle_bytes(vu32 table, vu32 indexes) { return (vu32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indexes); }

INLINE vu32 select_bytes(vu32 flags, int first_bit, vu32 yes, vu32 no) {
    uint8x16_t repeated = (uint8x16_t)shuffle_bytes(flags, repeating_byte(first_bit / 8));
    return vbslq_u32((vu32)vtstq_u8(repeated, (uint8x16_t)splat_word(bit_masks(first_bit))), yes, no);
}

/* One load of inputs serves four quads. */
INLINE vi32 dot_quads(vi32 sum, const vu32 *weights, const uint8_t *inputs, int bits, bool shared) {
    (void)bits, (void)shared;
    int8x16_t quads = vld1q_s8((const int8_t *)inputs);
    sum = vdotq_laneq_s32(sum, (int8x16_t)weights[0], quads, 0);
    sum = vdotq_laneq_s32(sum, (int8x16_t)weights[1], quads, 1);
    sum = vdotq_laneq_s32(sum, (int8x16_t)weights[2], quads, 2);
    return vdotq_laneq_s32(sum, (int8x16_t)weights[3], quads, 3);
}

INLINE vi32 dot_pairs(vi32 sum, vu32 weights, vu32 inputs) {
    int16x8_t w = (int16x8_t)weights, x = (int16x8_t)inputs;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)), vmull_high_s16(w, x));
}

#include "vector_four.h"
