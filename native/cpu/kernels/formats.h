/* Each tensor type, described once.
 *
 * A block is read for LANES rows at once, one row to a lane: its 32-bit words as vectors, then the
 * 16-bit scale that some types have besides. So nothing is ever summed across lanes, and a "quad",
 * four consecutive weights as the bytes of a lane, is one operand of an integer dot product.
 *
 * A quantised weight is scale(group) * (its byte - zero) - minimum_scale * minimum(group). */
#ifndef NORIA_FORMATS_H
#define NORIA_FORMATS_H

#include "types.h"
#include "vector.h"

enum { NO_HALF = -1 };

typedef struct {
    int values, bytes; /* of a block; float types are cut into blocks of 32 */
    int half_at;       /* the offset of the lone 16-bit scale, which is first or last */
    int group;         /* values that share a scale; 0 for float types */
    int bits, zero;
    bool has_minimum;
} format;

typedef struct {
    const uint8_t *words;
    const uint8_t *half;
} block;

#define BYTES(value) ((uint32_t)(value) * 0x01010101u)

INLINE vu32 word(block b, int index) { return load_words(b.words + index * VECTOR_BYTES); }
INLINE vf32 block_scale(block b) { return widen(load_halves(b.half)); }
INLINE vf32 half_in(vu32 words, int which) { return widen(low_halves(words >> 16 * which)); }
INLINE vu32 nibbles(vu32 words, int which) { return words >> 4 * which & BYTES(15); }
INLINE vu32 byte_in(vu32 words, int which) { return words >> 8 * which & 255; }
INLINE vu32 move_bits(vu32 words, int from, int to) { return from > to ? words >> (from - to) : words << (to - from); }

#define F32_FORMAT {32, 128, NO_HALF, 0, 0, 0, false}
INLINE vf32 F32_value(block b, int i) { return (vf32)word(b, i); }

#define F16_FORMAT {32, 64, NO_HALF, 0, 0, 0, false}
INLINE vf32 F16_value(block b, int i) { return half_in(word(b, i / 2), i % 2); }

#define BF16_FORMAT {32, 64, NO_HALF, 0, 0, 0, false}
INLINE vf32 BF16_value(block b, int i) { return (vf32)(i % 2 ? word(b, i / 2) & 0xffff0000 : word(b, i / 2) << 16); }

/* scale | 32 signed bytes */
#define Q8_0_FORMAT {32, 34, 0, 32, 8, BYTE_WEIGHT_BIAS, false}
INLINE vu32 Q8_0_quad(block b, int i) { return word(b, i) ^ BYTES(BYTE_WEIGHT_BIAS); }
INLINE vf32 Q8_0_scale(block b, int group) { return (void)group, block_scale(b); }

/* scale | 16 bytes: low nibbles first */
#define Q4_0_FORMAT {32, 18, 0, 32, 4, 8, false}
INLINE vu32 Q4_0_quad(block b, int i) { return nibbles(word(b, i % 4), i / 4); }
#define Q4_0_scale Q8_0_scale

/* scale | 32 fifth bits | 16 bytes as in Q4_0 */
#define Q5_0_FORMAT {32, 22, 0, 32, 5, 16, false}
INLINE vu32 Q5_0_quad(block b, int i) {
    vu32 fifth_bits = (word(b, 0) >> 4 * i & 15) * 0x02040810 & BYTES(16); /* the product spreads them out */
    return nibbles(word(b, 1 + i % 4), i / 4) | fifth_bits;
}
#define Q5_0_scale Q8_0_scale

/* scale, minimum scale | 12 bytes of 6-bit scales and minimums | 4 x 32 bytes: low nibbles first */
#define Q4_K_FORMAT {256, 144, NO_HALF, 32, 4, 0, true}
INLINE vu32 six_bit_fields(block b, int four, int are_minimums) {
    vu32 first = word(b, 1 + are_minimums);
    return four ? nibbles(word(b, 3), are_minimums) | (first >> 2 & BYTES(48)) : first & BYTES(63);
}
INLINE vu32 paired_nibbles(block b, int start, int i) {
    return nibbles(word(b, start + i / 16 * 8 + i % 8), i / 8 % 2);
}
INLINE vu32 Q4_K_quad(block b, int i) { return paired_nibbles(b, 4, i); }
INLINE vf32 Q4_K_scale(block b, int group) {
    return half_in(word(b, 0), 0) * to_floats((vi32)byte_in(six_bit_fields(b, group / 4, 0), group % 4));
}

/* as Q4_K, with 32 bytes of fifth bits (one bit for each group) before the nibbles */
#define Q5_K_FORMAT {256, 176, NO_HALF, 32, 5, 0, true}
INLINE vu32 Q5_K_quad(block b, int i) {
    return paired_nibbles(b, 12, i) | (move_bits(word(b, 4 + i % 8), i / 8, 4) & BYTES(16));
}
#define Q5_K_scale Q4_K_scale

/* 2 x 64 bytes of nibbles | 2 x 32 bytes of high bit pairs | 16 signed scales | scale */
#define Q6_K_FORMAT {256, 210, 208, 16, 6, 32, false}
INLINE vu32 Q6_K_quad(block b, int i) {
    int half = i / 32, quarter = i / 8 % 4;
    vu32 high = move_bits(word(b, 32 + half * 8 + i % 8), 2 * quarter, 4) & BYTES(48);
    return nibbles(word(b, half * 16 + i % 16), quarter / 2) | high;
}
INLINE vf32 Q6_K_scale(block b, int group) {
    return block_scale(b) * to_floats((vi32)(word(b, 48 + group / 4) << (24 - group % 4 * 8)) >> 24);
}

/* The shared kernels call these with a constant type, so that each switch folds away. */

#define SWITCH_ON_TYPE(types)  \
    switch (type) { types(X) } \
    __builtin_unreachable()

INLINE format format_of(uint32_t type) {
#define X(name, ...)  \
    case TYPE_##name: \
        return (format)name##_FORMAT;
    SWITCH_ON_TYPE(ALL_TYPES);
#undef X
}

INLINE vf32 value_of(uint32_t type, block b, int index) {
#define X(name, ...)  \
    case TYPE_##name: \
        return name##_value(b, index);
    SWITCH_ON_TYPE(FLOAT_TYPES);
#undef X
}

INLINE vu32 quad_of(uint32_t type, block b, int index) {
#define X(name, ...)  \
    case TYPE_##name: \
        return name##_quad(b, index);
    SWITCH_ON_TYPE(QUANT_TYPES);
#undef X
}

INLINE vf32 scale_of(uint32_t type, block b, int group) {
#define X(name, ...)  \
    case TYPE_##name: \
        return name##_scale(b, group);
    SWITCH_ON_TYPE(QUANT_TYPES);
#undef X
}

/* Minimums go in pairs of 16 bits each. Of every four groups, the even ones make a pair, then the odd ones. */
INLINE int minimum_slot(int group) { return group / 4 * 4 + group % 2 * 2 + group / 2 % 2; }
INLINE vu32 minimum_pair_of(block b, int pair) { return six_bit_fields(b, pair / 2, 1) >> pair % 2 * 8 & 0x00ff00ff; }
INLINE vf32 minimum_scale_of(block b) { return half_in(word(b, 0), 1); }

INLINE int words_in(format f) { return f.bytes / 4; }
INLINE int groups_in(format f) { return f.group ? f.values / f.group : 0; }
INLINE int packed_block_bytes(format f) { return f.bytes * LANES; }
INLINE block block_at(format f, const uint8_t *packed) { return (block){packed, packed + words_in(f) * VECTOR_BYTES}; }

/* A prepared input block. For float types it is the 32 floats. Otherwise: one signed byte for each
 * value, their float scale, and for each group either the int32 -zero * (the sum of its bytes) or,
 * where the type has minimums, that sum as an int16. */
INLINE int input_scale_at(format f) { return f.values; }
INLINE int input_sums_at(format f) { return f.values + 4; }
INLINE int input_block_bytes(format f) {
    return f.group ? input_sums_at(f) + groups_in(f) * (f.has_minimum ? 2 : 4) : 4 * f.values;
}

/* An unpacked block, in vectors: for float types the values. Otherwise the minimum scale and pairs,
 * if any, and then each group's quads and scale. */
INLINE int unpacked_header(format f) { return f.has_minimum ? 1 + groups_in(f) / 2 : 0; }
INLINE int unpacked_quad_at(format f, int group, int quad) {
    return unpacked_header(f) + group * (f.group / 4 + 1) + quad;
}
INLINE int unpacked_scale_at(format f, int group) { return unpacked_quad_at(f, group, f.group / 4); }
INLINE int unpacked_vectors(format f) { return f.group ? unpacked_quad_at(f, groups_in(f), 0) : f.values; }

#endif
