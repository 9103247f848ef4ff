/* The float types, and the quantised types with blocks of 32 or 64 values. block.h explains the terms. */
#ifndef NORIA_TYPES_SMALL_H
#define NORIA_TYPES_SMALL_H

#include "block.h"
#include "codebooks.h"

#define F32_FORMAT .group = 0
INLINE vf32 F32_value(block b, unsigned i) { return (vf32)word(b, i); }

#define F16_FORMAT .group = 0
INLINE vf32 F16_value(block b, unsigned i) { return half_in(word(b, i / 2), i % 2); }

#define BF16_FORMAT .group = 0
INLINE vf32 BF16_value(block b, unsigned i) {
    return (vf32)(i % 2 ? word(b, i / 2) & 0xffff0000 : word(b, i / 2) << 16);
}

/* Sixteen bytes from word `start`: the low nibbles are a span's first half. */
INLINE vu32 split_nibbles(block b, unsigned start, unsigned i) { return nibbles(word(b, start + i % 4), i / 4); }
/* The same, after a word with the fifth bit of each value. */
INLINE vu32 five_bits(block b, unsigned start, unsigned i) {
    vu32 low = split_nibbles(b, start + 1, i);
    return select_bytes(word(b, start), 4 * i, (vu32)((vi8)low + 16), low);
}

/* scale | 32 signed bytes */
#define Q8_0_FORMAT .lone_first = true, .group = 32, .bits = 8, .zero = BYTE_WEIGHT_BIAS
INLINE vu32 Q8_0_quad(block b, unsigned span, unsigned i) { return word(b, i) ^ BYTES(BYTE_WEIGHT_BIAS); }
INLINE vf32 Q8_0_scale(block b, unsigned group) { return lone_half(b); }

/* scale | nibbles */
#define Q4_0_FORMAT .lone_first = true, .group = 32, .bits = 4, .zero = 8
INLINE vu32 Q4_0_quad(block b, unsigned span, unsigned i) { return split_nibbles(b, 0, i); }
#define Q4_0_scale Q8_0_scale

/* scale | fifth bits | nibbles */
#define Q5_0_FORMAT .lone_first = true, .group = 32, .bits = 5, .zero = 16
INLINE vu32 Q5_0_quad(block b, unsigned span, unsigned i) { return five_bits(b, 0, i); }
#define Q5_0_scale Q8_0_scale

/* scale, offset | nibbles. A block of one group has a minimum of 1. */
#define Q4_1_FORMAT .group = 32, .bits = 4, .has_minimum = true
INLINE vu32 Q4_1_quad(block b, unsigned span, unsigned i) { return split_nibbles(b, 1, i); }
INLINE vf32 Q4_1_scale(block b, unsigned group) { return half_in(word(b, 0), 0); }
INLINE vf32 Q4_1_minimum_scale(block b) { return -half_in(word(b, 0), 1); }

/* scale, offset | fifth bits | nibbles */
#define Q5_1_FORMAT .group = 32, .bits = 5, .has_minimum = true
INLINE vu32 Q5_1_quad(block b, unsigned span, unsigned i) { return five_bits(b, 1, i); }
#define Q5_1_scale Q4_1_scale
#define Q5_1_minimum_scale Q4_1_minimum_scale

/* scale | nibbles that pick uneven levels */
#define IQ4_NL_FORMAT Q8_0_FORMAT
INLINE vu32 iq4_levels(vu32 indexes) { return look_up_levels((byte_table){IQ4_LEVELS}, BYTE_WEIGHT_BIAS, indexes); }
INLINE vu32 IQ4_NL_quad(block b, unsigned span, unsigned i) { return iq4_levels(split_nibbles(b, 0, i)); }
#define IQ4_NL_scale Q8_0_scale

/* an exponent byte | E2M1 nibbles. The levels are doubled to make them integers, so scales are halved. */
enum { FP4_ZERO = 12 };
#define MXFP4_FORMAT .lone_first = true, .group = 32, .bits = 5, .zero = FP4_ZERO
INLINE vu32 fp4_levels(vu32 indexes) { return look_up_levels((byte_table){FP4_LEVELS}, FP4_ZERO, indexes); }
INLINE vu32 MXFP4_quad(block b, unsigned span, unsigned i) { return fp4_levels(split_nibbles(b, 0, i)); }
INLINE vf32 MXFP4_scale(block b, unsigned group) { return (vf32)(load_bytes(b.lone) << 23) * 0.5f; }

/* 4 unsigned E4M3 scales | 4 x 8 bytes of E2M1 nibbles, the low ones first */
#define NVFP4_FORMAT .group = 16, .bits = 5, .zero = FP4_ZERO
INLINE vu32 NVFP4_quad(block b, unsigned span, unsigned i) {
    return fp4_levels(nibbles(word(b, 1 + 4 * span + i / 4 * 2 + i % 2), i / 2 % 2));
}
INLINE vf32 NVFP4_scale(block b, unsigned group) {
    /* As a half float it is 256 times too small. The format's NaN counts as zero. */
    vu32 bits = byte_in(word(b, 0), group);
    return select_floats(bits == 0x7f, splat(0), half_in((bits & 0x7f) << 7, 0) * 128);
}

#endif
