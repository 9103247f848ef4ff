#include "type_table.h"

#include "noria.h"
#include "types.h"

/* The types that files may hold and no back end computes with, in the form of ALL_TYPES. */
#define OTHER_TYPES(X)      \
    X(Q4_1, 3, 32, 20)      \
    X(Q5_1, 7, 32, 24)      \
    X(Q8_1, 9, 32, 36)      \
    X(Q2_K, 10, 256, 84)    \
    X(Q3_K, 11, 256, 110)   \
    X(Q8_K, 15, 256, 292)   \
    X(IQ2_XXS, 16, 256, 66) \
    X(IQ2_XS, 17, 256, 74)  \
    X(IQ3_XXS, 18, 256, 98) \
    X(IQ1_S, 19, 256, 50)   \
    X(IQ4_NL, 20, 32, 18)   \
    X(IQ3_S, 21, 256, 110)  \
    X(IQ2_S, 22, 256, 82)   \
    X(IQ4_XS, 23, 256, 136) \
    X(I8, 24, 1, 1)         \
    X(I16, 25, 1, 2)        \
    X(I32, 26, 1, 4)        \
    X(I64, 27, 1, 8)        \
    X(F64, 28, 1, 8)        \
    X(IQ1_M, 29, 256, 56)   \
    X(TQ1_0, 34, 256, 54)   \
    X(TQ2_0, 35, 256, 66)   \
    X(MXFP4, 39, 32, 17)    \
    X(NVFP4, 40, 64, 36)    \
    X(Q1_0, 41, 128, 18)

#define X(name, id, values, bytes) [id] = {#name, values, bytes},
static const type_layout LAYOUTS[] = {ALL_TYPES(X) OTHER_TYPES(X)};
#undef X

const type_layout *find_type_layout(uint32_t type) {
    return type < sizeof LAYOUTS / sizeof *LAYOUTS && LAYOUTS[type].name ? &LAYOUTS[type] : NULL;
}

const char *noria_type_name(uint32_t type) {
    const type_layout *layout = find_type_layout(type);
    return layout ? layout->name : NULL;
}

bool noria_type_supported(uint32_t type) { return block_values(type) != 0; }
