/* The terms in which a tensor type is described.
 *
 * A block is read for LANES rows at once, one row to a lane: its 32-bit words as vectors, and apart from
 * them the lone scale of one or two bytes that some types have. So nothing is ever summed across lanes,
 * and a "quad", four consecutive weights as the bytes of a lane, is one operand of an integer dot product.
 *
 * A quantised weight is scale(group) * (its byte - zero) - minimum_scale * minimum(group). A type NAME gives:
 *   NAME_FORMAT                   the fields of `format` below, from `lone_first` on
 *   NAME_quad(block, span, i)     quad i of a span; a span is 32 values, or 8 quads
 *   NAME_scale(block, group)
 *   NAME_minimum_scale(block) and NAME_minimums(block, four), the bytes of four groups, if it has minimums
 *   NAME_factor(block, group), if it has factors: small integers that multiply a scale common to the whole block.
 * `i` is always a constant, so conditions on it cost nothing. */
#ifndef NORIA_BLOCK_H
#define NORIA_BLOCK_H

#include "vector.h"

enum { SPAN_VALUES = 32, SPAN_QUADS = SPAN_VALUES / 4 };

typedef struct {
    int values, bytes; /* of a block; float types are cut into blocks of one span */
    bool lone_first;   /* whether the lone scale, if there is one, comes before the words or after them */
    int group;         /* values that share a scale; 0 for float types */
    int bits, zero;    /* of the bytes in a quad */
    bool has_minimum;
    int factor_bits; /* where a weight times its factor still fits in a byte, and `zero` is 0; otherwise 0 */
    bool from_grid;  /* costly to unpack, and long in code */
} format;

typedef struct {
    const uint8_t *words;
    const uint8_t *lone;
} block;

#define BYTES(value) ((uint32_t)(value) * 0x01010101u)

INLINE vu32 word(block b, unsigned index) { return load_words(b.words + index * VECTOR_BYTES); }
INLINE vf32 lone_half(block b) { return widen(load_halves(b.lone)); }
INLINE vf32 half_in(vu32 words, unsigned which) { return widen(low_halves(words >> 16 * which)); }
INLINE vu32 nibbles(vu32 words, unsigned which) { return words >> 4 * which & BYTES(15); }
INLINE vu32 byte_in(vu32 words, unsigned which) { return words >> 8 * which & 255; }
INLINE vf32 as_floats(vu32 small_numbers) { return to_floats((vi32)small_numbers); }

/* Shifts bit `from` to bit `to`. The caller masks what it wants. */
INLINE vu32 move_bits(vu32 words, int from, int to) {
    return words >> (from > to ? from - to : 0) << (to > from ? to - from : 0);
}

/* Each byte of `indexes` picks one of sixteen levels. */
INLINE vu32 look_up_levels(byte_table levels, int zero, vu32 indexes) {
    return shuffle_bytes(repeat_table(levels + (int8_t)zero), indexes);
}

#endif
