#include "type_table.h"

#include "noria.h"
#include "types.h"

/* The types that files may hold and no back end computes with, in the form of ALL_TYPES. */
#define OTHER_TYPES(X)    \
    X(Q8_1, 9, 32, 36)    \
    X(Q8_K, 15, 256, 292) \
    X(I8, 24, 1, 1)       \
    X(I16, 25, 1, 2)      \
    X(I32, 26, 1, 4)      \
    X(I64, 27, 1, 8)      \
    X(F64, 28, 1, 8)      \
    X(TQ1_0, 34, 256, 54) \
    X(TQ2_0, 35, 256, 66) \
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

int32_t noria_type_block_values(uint32_t type) { return block_values(type); }
