/* The tensor types that every back end computes with. */
#ifndef NORIA_TYPES_H
#define NORIA_TYPES_H

#include <stddef.h>
#include <stdint.h>

/* X(name, GGUF id, values in a block, bytes in a block) */
#define FLOAT_TYPES(X) X(F32, 0, 1, 4) X(F16, 1, 1, 2) X(BF16, 30, 1, 2)
#define QUANT_TYPES(X)      \
    X(Q4_0, 2, 32, 18)      \
    X(Q5_0, 6, 32, 22)      \
    X(Q8_0, 8, 32, 34)      \
    X(Q4_K, 12, 256, 144)   \
    X(Q5_K, 13, 256, 176)   \
    X(Q6_K, 14, 256, 210)   \
    X(Q4_1, 3, 32, 20)      \
    X(Q5_1, 7, 32, 24)      \
    X(Q2_K, 10, 256, 84)    \
    X(Q3_K, 11, 256, 110)   \
    X(IQ2_XXS, 16, 256, 66) \
    X(IQ2_XS, 17, 256, 74)  \
    X(IQ3_XXS, 18, 256, 98) \
    X(IQ1_S, 19, 256, 50)   \
    X(IQ4_NL, 20, 32, 18)   \
    X(IQ3_S, 21, 256, 110)  \
    X(IQ2_S, 22, 256, 82)   \
    X(IQ4_XS, 23, 256, 136) \
    X(IQ1_M, 29, 256, 56)   \
    X(MXFP4, 39, 32, 17)    \
    X(NVFP4, 40, 64, 36)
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
