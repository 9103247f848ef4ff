/* Every tensor type that GGUF defines, whether or not Noria computes with it. */
#ifndef NORIA_TYPE_TABLE_H
#define NORIA_TYPE_TABLE_H

#include <stdint.h>

typedef struct {
    const char *name;
    uint32_t block_values, block_bytes;
} type_layout;

/* NULL for an id that GGUF does not define. */
const type_layout *find_type_layout(uint32_t type);

#endif
