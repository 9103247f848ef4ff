/* The register tiles of a matrix product, compiled for each type. A narrow tile computes straight from
 * one panel's quantised bits. A wide tile runs over a slab: some columns of a strip of panels, unpacked. */
#ifndef NORIA_TILES_H
#define NORIA_TILES_H

#include "panels.h"

enum {
    STRIP_ROWS = TILE_PANELS * LANES,
    MAX_TILE_TOKENS = MAX((int)TILE_TOKENS, (int)NARROW_TILE_TOKENS),
    STRIP_TOKENS = 528, /* that share one unpacking */
    SLAB_COLUMNS = 2 * CHUNK_COLUMNS
};

typedef vf32 token_sums[TILE_PANELS];
typedef token_sums tile_sums[MAX_TILE_TOKENS];

typedef struct {
    vu32 slabs[2][SLAB_COLUMNS * TILE_PANELS];
    token_sums sums[2][STRIP_TOKENS];
    const uint8_t *inputs[2][STRIP_TOKENS];
} strip_scratch;

/* Memory to ask for while a tile is computed. */
typedef struct {
    const uint8_t *start;
    int step; /* the bytes for each span of a wide tile */
} lookahead;

typedef struct {
    const vu32 *vectors;
    int blocks;
    size_t input_offset; /* 0 for a row's first slab, whose sums start from zero */
    lookahead ahead;     /* each tile moves it on */
} slab;

/* A few widths of each are compiled. Callers fill `inputs` to the widest by repeating the last. */
typedef void narrow_kernel(const panel *p, const uint8_t *const *inputs, int tokens, token_sums *sums);
typedef void wide_kernel(slab *s, const uint8_t *const *inputs, int tokens, token_sums *sums);

/* Indexed by type. */
extern narrow_kernel *const TIERED(narrow_kernels)[];
extern wide_kernel *const TIERED(wide_kernels)[];

#endif
