/* A panel is LANES rows of a matrix. These read one in chunks, whichever layout it is in. */
#ifndef NORIA_PANELS_H
#define NORIA_PANELS_H

#include "formats.h"
#include "tier.h"

enum { CHUNK_COLUMNS = 256, MAX_CHUNK_BYTES = CHUNK_COLUMNS * VECTOR_BYTES, CACHE_LINE = 64 };

typedef struct {
    const uint8_t *data, *ahead; /* as many bytes as the panel has are fetched from `ahead` while it is read */
    size_t row_bytes;
    int columns, rows; /* the last panel may be short */
    bool packed;
} panel;

INLINE panel panel_of(const matrix *m, int first_row) {
    size_t stride = row_bytes(m->type, m->columns);
    const uint8_t *data = m->data + (size_t)first_row * stride;
    return (panel){data, data + LANES * stride, stride, m->columns, MIN(LANES, m->rows - first_row), m->packed};
}

/* Packs some blocks of a file-layout panel, from `offset` in each row, `spacing` bytes apart.
 * Missing rows and columns read as zero. */
void TIERED(pack_chunk)(uint32_t type, const panel *p, size_t offset, int blocks, uint8_t *out, int spacing);
/* Unpacks a chunk of a panel in either layout. Its vectors land TILE_PANELS apart. */
void TIERED(unpack_chunk)(uint32_t type, const panel *p, int column, vu32 *out);

INLINE size_t offset_of(format f, int column) { return (size_t)(column / f.values) * (size_t)f.bytes; }
INLINE int blocks_in_chunk(format f, const panel *p, int column) {
    return CEIL_DIV(MIN(CHUNK_COLUMNS, p->columns - column), f.values);
}

/* In a buffer each block is aligned, since stores that straddle cache lines are slow. */
INLINE int block_spacing(format f, const panel *p) {
    return p->packed ? packed_block_bytes(f) : ROUND_UP(packed_block_bytes(f), VECTOR_BYTES);
}

/* The chunk in the packed layout: where it lies, or else in `buffer`. */
INLINE const uint8_t *packed_chunk(uint32_t type, const panel *p, int column, uint8_t *buffer) {
    format f = format_of(type);
    if (p->packed) return p->data + LANES * offset_of(f, column);
    TIERED(pack_chunk)(type, p, offset_of(f, column), blocks_in_chunk(f, p, column), buffer, block_spacing(f, p));
    return buffer;
}

#endif
