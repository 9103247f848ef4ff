/* Blocks of 256 values whose groups have small integer scales. block.h explains the terms. */
#include "types_small.h"

/* Rows of 32 bytes from word `start`, each with two bits of four spans. */
INLINE vu32 bit_pairs(block b, unsigned start, unsigned span, unsigned i, int to) {
    return move_bits(word(b, start + span / 4 * 8 + i), span % 4 * 2, to) & BYTES(3 << to);
}
/* Rows of 32 bytes, each with a nibble of two spans. */
INLINE vu32 paired_nibbles(block b, unsigned start, unsigned span, unsigned i) {
    return nibbles(word(b, start + span / 2 * 8 + i), span % 2);
}
/* 32 bytes, with one bit of each span. */
INLINE vu32 high_bits(block b, unsigned start, unsigned span, unsigned i, int to) {
    return move_bits(word(b, start + i), span, to) & BYTES(1 << to);
}

/* 16 bytes of 4-bit scales and minimums | bit pairs | scale, minimum scale */
#define Q2_K_FORMAT .group = 16, .bits = 2, .has_minimum = true, .factor_bits = 4
INLINE vu32 Q2_K_quad(block b, unsigned span, unsigned i) { return bit_pairs(b, 4, span, i, 0); }
INLINE vf32 Q2_K_scale(block b, unsigned group) { return half_in(word(b, 20), 0); }
INLINE vu32 Q2_K_factor(block b, unsigned group) { return word(b, group / 4) >> group % 4 * 8 & 15; }
INLINE vf32 Q2_K_minimum_scale(block b) { return half_in(word(b, 20), 1); }
INLINE vu32 Q2_K_minimums(block b, unsigned four) { return nibbles(word(b, four), 1); }

/* third bits | bit pairs | 8 bytes with the scales' nibbles | 4 with their high bits | scale */
#define Q3_K_FORMAT .group = 16, .bits = 3, .zero = 4
INLINE vu32 Q3_K_quad(block b, unsigned span, unsigned i) {
    return bit_pairs(b, 8, span, i, 0) | high_bits(b, 0, span, i, 2);
}
INLINE vf32 Q3_K_scale(block b, unsigned group) {
    unsigned four = group / 4;
    vu32 scales = nibbles(word(b, 24 + four % 2), four / 2) | (move_bits(word(b, 26), 2 * four, 4) & BYTES(48));
    return lone_half(b) * to_floats((vi32)byte_in(scales, group % 4) - 32);
}

/* scale, minimum scale | 12 bytes of 6-bit scales and minimums | paired nibbles */
#define Q4_K_FORMAT .group = 32, .bits = 4, .has_minimum = true
INLINE vu32 six_bit_fields(block b, unsigned four, unsigned are_minimums) {
    vu32 first = word(b, 1 + are_minimums);
    return four ? nibbles(word(b, 3), are_minimums) | (first >> 2 & BYTES(48)) : first & BYTES(63);
}
INLINE vu32 Q4_K_quad(block b, unsigned span, unsigned i) { return paired_nibbles(b, 4, span, i); }
INLINE vf32 Q4_K_scale(block b, unsigned group) {
    return half_in(word(b, 0), 0) * as_floats(byte_in(six_bit_fields(b, group / 4, 0), group % 4));
}
INLINE vf32 Q4_K_minimum_scale(block b) { return half_in(word(b, 0), 1); }
INLINE vu32 Q4_K_minimums(block b, unsigned four) { return six_bit_fields(b, four, 1); }

/* as Q4_K, with fifth bits before the nibbles */
#define Q5_K_FORMAT .group = 32, .bits = 5, .has_minimum = true
INLINE vu32 Q5_K_quad(block b, unsigned span, unsigned i) {
    return paired_nibbles(b, 12, span, i) | high_bits(b, 4, span, i, 4);
}
#define Q5_K_scale Q4_K_scale
#define Q5_K_minimum_scale Q4_K_minimum_scale
#define Q5_K_minimums Q4_K_minimums

/* 2 x 64 bytes of nibbles, the low ones first | high bit pairs | 16 signed scales | scale */
#define Q6_K_FORMAT .group = 16, .bits = 6, .zero = 32
INLINE vu32 Q6_K_quad(block b, unsigned span, unsigned i) {
    return nibbles(word(b, span / 4 * 16 + span % 2 * 8 + i), span / 2 % 2) | bit_pairs(b, 32, span, i, 4);
}
INLINE vf32 Q6_K_scale(block b, unsigned group) {
    return lone_half(b) * to_floats((vi32)(word(b, 48 + group / 4) << (24 - group % 4 * 8)) >> 24);
}

/* scale, the high bit pairs of 6-bit scales | their nibbles | each span as in IQ4_NL */
#define IQ4_XS_FORMAT .group = 32, .bits = 8, .zero = BYTE_WEIGHT_BIAS
INLINE vu32 IQ4_XS_quad(block b, unsigned span, unsigned i) { return iq4_levels(split_nibbles(b, 2 + 4 * span, i)); }
INLINE vf32 IQ4_XS_scale(block b, unsigned group) {
    vu32 scale = (word(b, 1) >> 4 * group & 15) | (word(b, 0) >> (12 + 2 * group) & 48);
    return half_in(word(b, 0), 0) * to_floats((vi32)scale - 32);
}
