/* The descriptions of all tensor types behind one set of functions, and the layouts that follow from them. */
#ifndef NORIA_FORMATS_H
#define NORIA_FORMATS_H

#include "types.h"

/* The descriptions share their signatures, whether or not they need each argument. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "types_grid.h"
#include "types_k.h"
#include "types_small.h"
#pragma GCC diagnostic pop

#define TYPES_WITH_FACTORS(X) X(Q2_K)
#define TYPES_WITH_GROUP_MINIMUMS(X) X(Q2_K) X(Q4_K) X(Q5_K)
#define TYPES_WITH_MINIMUMS(X) X(Q4_1) X(Q5_1) TYPES_WITH_GROUP_MINIMUMS(X)

/* The shared kernels call these with a constant type, so that each switch folds away. */
#define SWITCH_ON_TYPE(types)  \
    switch (type) { types(X) } \
    __builtin_unreachable()

#define X(name, id, values, bytes) \
    [id] = {values == 1 ? SPAN_VALUES : values, values == 1 ? SPAN_VALUES * bytes : bytes, name##_FORMAT},
static const format FORMATS[] = {ALL_TYPES(X)};
#undef X
#define format_of(type) FORMATS[type]

INLINE vf32 value_of(uint32_t type, block b, int index) {
#define X(name, ...)  \
    case TYPE_##name: \
        return name##_value(b, index);
    SWITCH_ON_TYPE(FLOAT_TYPES);
#undef X
}

INLINE vu32 quad_of(uint32_t type, block b, int span, int index) {
#define X(name, ...)  \
    case TYPE_##name: \
        return name##_quad(b, span, index);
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

INLINE vu32 factor_of(uint32_t type, block b, int group) {
#define X(name)       \
    case TYPE_##name: \
        return name##_factor(b, group);
    SWITCH_ON_TYPE(TYPES_WITH_FACTORS);
#undef X
}

INLINE vf32 minimum_scale_of(uint32_t type, block b) {
#define X(name)       \
    case TYPE_##name: \
        return name##_minimum_scale(b);
    SWITCH_ON_TYPE(TYPES_WITH_MINIMUMS);
#undef X
}

/* Minimums go in pairs of 16 bits each. Of every four groups, the even ones make a pair, then the odd ones. */
INLINE int minimum_slot(int group) { return group / 4 * 4 + group % 2 * 2 + group / 2 % 2; }
INLINE vu32 minimum_pair_of(uint32_t type, block b, int pair) {
#define X(name)       \
    case TYPE_##name: \
        return name##_minimums(b, pair / 2) >> pair % 2 * 8 & 0x00ff00ff;
    SWITCH_ON_TYPE(TYPES_WITH_GROUP_MINIMUMS);
#undef X
}

INLINE int words_in(format f) { return f.bytes / 4; }
INLINE int spans_in(format f) { return f.values / SPAN_VALUES; }
INLINE int groups_in(format f) { return f.group ? f.values / f.group : 0; }
INLINE int packed_block_bytes(format f) { return f.bytes * LANES; }
INLINE block block_at(format f, const uint8_t *packed) { return (block){packed, packed + words_in(f) * VECTOR_BYTES}; }

/* A prepared input block. For float types it is the 32 floats. Otherwise: one signed byte for each value,
 * their float scale, and the sum of each group's bytes. That sum is an int32 multiplied by -zero, or an int16
 * for group minimums, or a float multiplied by the scale for a block's one minimum. */
INLINE bool has_group_minimums(format f) { return f.has_minimum && groups_in(f) > 1; }
INLINE int input_scale_at(format f) { return f.values; }
INLINE int input_sums_at(format f) { return f.values + 4; }
INLINE int input_block_bytes(format f) {
    return f.group ? input_sums_at(f) + groups_in(f) * (has_group_minimums(f) ? 2 : 4) : 4 * f.values;
}

/* An unpacked block, in vectors: for float types the values. Otherwise the negated minimum scale and pairs,
 * if any, and then each group's quads, times its factor if any, and its scale. */
INLINE int unpacked_header(format f) { return f.has_minimum ? 1 + groups_in(f) / 2 : 0; }
INLINE int unpacked_quad_at(format f, int group, int quad) {
    return unpacked_header(f) + group * (f.group / 4 + 1) + quad;
}
INLINE int unpacked_scale_at(format f, int group) { return unpacked_quad_at(f, group, f.group / 4); }
INLINE int unpacked_vectors(format f) { return f.group ? unpacked_quad_at(f, groups_in(f), 0) : f.values; }

#endif
