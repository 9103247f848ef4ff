/* Blocks of 256 values that pick entries of four or eight values from a grid. block.h explains the terms. */
#include "block.h"
#include "codebooks.h"

/* The entries of codebooks.h, with their middle nibbles swapped to suit `spread_entry`. */
extern const uint16_t iq1_grid[], iq2_xxs_grid[], iq2_xs_grid[], iq2_s_grid[], iq3_xxs_grid[], iq3_s_grid[];

/* Entries are looked up two to a lane. This gives the nibbles of one of them a byte each. */
INLINE vu32 spread_entry(vu32 pair, unsigned which) {
    return which ? (pair >> 16 & 0x0f0f) | (pair >> 4 & 0x0f0f0000) : (pair & 0x0f0f) | (pair << 12 & 0x0f0f0000);
}

/* One of four entries. `lows` holds the low bytes of their indexes, and `highs` the rest, `step` bits apart. */
INLINE vu32 entry_of_four(const uint16_t *grid, int size, vu32 lows, vu32 highs, int step, unsigned entry) {
    const uint32_t high_mask = (uint32_t)size - 256;
    const int first = entry % 2;
    vu32 indexes = (lows >> 8 * first & 0x00ff00ff) | (move_bits(highs, first * step, 8) & high_mask) |
                   (move_bits(highs, (first + 2) * step, 24) & high_mask << 16);
    return spread_entry(look_up_pairs(grid, size, indexes), entry / 2);
}

/* Seven sign bits in each byte get the eighth, which makes the count of minus signs even. */
INLINE vu32 with_parity(vu32 sevens) {
    const byte_table is_odd = {0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0};
    return sevens | look_up_levels(is_odd * -128, 0, (sevens ^ sevens >> 4) & BYTES(15));
}

/* The signs of a span, from four fields of seven bits. */
INLINE vu32 packed_signs(vu32 bits) {
    vu32 fourteens = (bits & 0x3fff) | (bits << 2 & 0x3fff0000);
    return with_parity((fourteens & 0x007f007f) | (fourteens << 1 & 0x7f007f00));
}

INLINE vu32 signed_levels(byte_table levels, int zero, vu32 indexes, vu32 signs, int first_sign) {
    vu32 positive = look_up_levels(levels, zero, indexes);
    return select_bytes(signs, first_sign, (vu32)((int8_t)(2 * zero) - (vi8)positive), positive);
}

/* 2 s + 1, for the field s at bit `from`. */
INLINE vf32 odd_scale(vu32 words, unsigned from, uint32_t mask) { return as_floats((words >> from & mask) * 2 + 1); }

/* A nibble of an IQ2 entry holds a level of each of two quads. */
enum { IQ2_ZERO = 43 };
INLINE vu32 iq2_quad(vu32 entry, unsigned which, vu32 signs, int first_sign) {
    const byte_table l = {IQ2_LEVELS};
    const byte_table first = {l[0], l[1], l[2], 0, l[0], l[1], l[2], 0, l[0], l[1], l[2]};
    const byte_table second = {l[0], l[0], l[0], 0, l[1], l[1], l[1], 0, l[2], l[2], l[2]};
    return signed_levels(which ? second : first, IQ2_ZERO, entry, signs, first_sign);
}

/* scale | for each span: 4 indexes, then 4 x 7 signs and a 4-bit scale */
#define IQ2_XXS_FORMAT .lone_first = true, .group = 32, .bits = 7, .zero = IQ2_ZERO, .from_grid = true
INLINE vu32 IQ2_XXS_quad(block b, unsigned span, unsigned i) {
    vu32 entry = entry_of_four(iq2_xxs_grid, 256, word(b, 2 * span), (vu32){0}, 0, i / 2);
    return iq2_quad(entry, i % 2, packed_signs(word(b, 2 * span + 1)), 4 * i);
}
INLINE vf32 IQ2_XXS_scale(block b, unsigned group) {
    return lone_half(b) * 0.125f * odd_scale(word(b, 2 * group + 1), 28, 15);
}

/* scale | 32 x (a 9-bit index, 7 signs) | 16 4-bit scales */
#define IQ2_XS_FORMAT .lone_first = true, .group = 16, .bits = 7, .zero = IQ2_ZERO, .from_grid = true
INLINE vu32 IQ2_XS_quad(block b, unsigned span, unsigned i) {
    vu32 fields = word(b, 2 * span + i / 4), signs = with_parity(fields >> 9 & 0x007f007f);
    vu32 entry = spread_entry(look_up_pairs(iq2_xs_grid, 512, fields & 0x01ff01ff), i / 2 % 2);
    return iq2_quad(entry, i % 2, signs, i / 2 % 2 * 16 + i % 2 * 4);
}
INLINE vf32 iq2_scale(block b, unsigned start, unsigned group) {
    return lone_half(b) * 0.125f * odd_scale(word(b, start + group / 8), group % 8 * 4, 15);
}
INLINE vf32 IQ2_XS_scale(block b, unsigned group) { return iq2_scale(b, 16, group); }

/* scale | 32 low bytes of indexes | 256 signs | 32 high bit pairs | 16 4-bit scales */
#define IQ2_S_FORMAT IQ2_XS_FORMAT
INLINE vu32 IQ2_S_quad(block b, unsigned span, unsigned i) {
    vu32 entry = entry_of_four(iq2_s_grid, 1024, word(b, span), word(b, 16 + span / 4) >> span % 4 * 8, 2, i / 2);
    return iq2_quad(entry, i % 2, word(b, 8 + span), 4 * i);
}
INLINE vf32 IQ2_S_scale(block b, unsigned group) { return iq2_scale(b, 18, group); }

/* scale | 64 indexes | for each span: 4 x 7 signs and a 4-bit scale. The levels are even, and halved here. */
#define IQ3_XXS_FORMAT .lone_first = true, .group = 32, .bits = 6, .zero = 31, .from_grid = true
INLINE vu32 IQ3_XXS_quad(block b, unsigned span, unsigned i) {
    vu32 entry = entry_of_four(iq3_xxs_grid, 256, word(b, 2 * span + i / 4), (vu32){0}, 0, i % 4);
    return signed_levels((byte_table){IQ3_XXS_LEVELS} / 2, 31, entry, packed_signs(word(b, 16 + span)), 4 * i);
}
INLINE vf32 IQ3_XXS_scale(block b, unsigned group) {
    return lone_half(b) * 0.5f * odd_scale(word(b, 16 + group), 28, 15);
}

/* scale | 64 low bytes of indexes | 64 high bits | 256 signs | 8 4-bit scales */
#define IQ3_S_FORMAT .lone_first = true, .group = 32, .bits = 5, .zero = 15, .from_grid = true
INLINE vu32 IQ3_S_quad(block b, unsigned span, unsigned i) {
    vu32 highs = word(b, 16 + span / 4) >> (span % 4 * 8 + i / 4 * 4);
    vu32 entry = entry_of_four(iq3_s_grid, 512, word(b, 2 * span + i / 4), highs, 1, i % 4);
    return signed_levels((byte_table){IQ3_S_LEVELS}, 15, entry, word(b, 18 + span), 4 * i);
}
INLINE vf32 IQ3_S_scale(block b, unsigned group) { return lone_half(b) * odd_scale(word(b, 26), 4 * group, 15); }

/* An IQ1 value is -1, 0 or 1, and then an eighth more or less. These count it in eighths, from -9/8. */
INLINE vu32 iq1_fields(block b, unsigned span) { return word(b, 8 + span / 2) >> span % 2 * 16; }
INLINE vu32 iq1_quad(block b, unsigned span, unsigned i, int step, int minus_bit) {
    vu32 fields = iq1_fields(b, span), entry = entry_of_four(iq1_grid, 2048, word(b, span), fields, step, i / 2);
    vu32 is_minus = (vu32)((vi32)(fields << (31 - minus_bit)) >> 31);
    return (move_bits(entry, i % 2 * 2, 3) & BYTES(24)) | (~is_minus & BYTES(2));
}

/* scale | 32 low bytes of indexes | for each span: 4 x 3 high bits, a 3-bit scale, the eighth's sign */
#define IQ1_S_FORMAT .lone_first = true, .group = 32, .bits = 5, .zero = 9, .from_grid = true
INLINE vu32 IQ1_S_quad(block b, unsigned span, unsigned i) { return iq1_quad(b, span, i, 3, 15); }
INLINE vf32 IQ1_S_scale(block b, unsigned group) {
    return lone_half(b) * 0.125f * odd_scale(iq1_fields(b, group), 12, 7);
}

/* 32 low bytes of indexes | 32 x (3 high bits, the eighth's sign) | 4 x (4 3-bit scales, a nibble of the scale) */
#define IQ1_M_FORMAT .group = 16, .bits = 5, .zero = 9, .from_grid = true
INLINE vu32 IQ1_M_quad(block b, unsigned span, unsigned i) { return iq1_quad(b, span, i, 4, i / 2 * 4 + 3); }
INLINE vf32 IQ1_M_scale(block b, unsigned group) {
    vu32 tops = (word(b, 12) >> 12 & 0x000f000f) | (word(b, 13) >> 4 & 0x0f000f00);
    vu32 fields = word(b, 12 + group / 8) >> group / 4 % 2 * 16;
    return half_in(tops | tops >> 12, 0) * 0.125f * odd_scale(fields, group % 4 * 3, 7);
}
