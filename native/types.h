/* The tensor types that every back end computes with. */
#ifndef NORIA_TYPES_H
#define NORIA_TYPES_H

#include <stddef.h>
#include <stdint.h>

/* X(name, GGUF id, values in a block, bytes in a block) */
#define FLOAT_TYPES(X) X(F32, 0, 1, 4) X(F16, 1, 1, 2) X(BF16, 30, 1, 2)
#define QUANT_TYPES(X)    \
    X(Q4_0, 2, 32, 18)    \
    X(Q5_0, 6, 32, 22)    \
    X(Q8_0, 8, 32, 34)    \
    X(Q4_K, 12, 256, 144) \
    X(Q5_K, 13, 256, 176) \
    X(Q6_K, 14, 256, 210)
#define ALL_TYPES(X) FLOAT_TYPES(X) QUANT_TYPES(X)

#define X(name, id, values, bytes) TYPE_##name = id,
enum { ALL_TYPES(X) };
#undef X

/* Both are 0 for a type that is not listed above. */
static inline int block_values(uint32_t type) {
#define X(name, id, values, bytes) type == id ? values:
    return ALL_TYPES(X) 0;
#undef X
}

static inline int block_bytes(uint32_t type) {
#define X(name, id, values, bytes) type == id ? bytes:
    return ALL_TYPES(X) 0;
#undef X
}

static inline size_t row_bytes(uint32_t type, int columns) {
    return (size_t)(columns / block_values(type)) * (size_t)block_bytes(type);
}

#endif
