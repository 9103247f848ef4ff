/* Integers that order as floats do. A NaN is on top, so that it reaches the logits, and nothing has INT32_MIN. */
#ifndef NORIA_RANKING_H
#define NORIA_RANKING_H

#include "vector.h"

INLINE vi32 flip_negative(vi32 bits) { return bits ^ (bits >> 31 & INT32_MAX); }
INLINE vf32 value_of_rank(vi32 ranks) { return (vf32)flip_negative(ranks); }

/* Adding 0 makes the two zeros one. */
INLINE vi32 rank_of(vf32 values) {
    return (vi32)select_floats(values != values, (vf32)splat_word(INT32_MAX), (vf32)flip_negative((vi32)(values + 0)));
}

#endif
