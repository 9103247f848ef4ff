/* How matrices lie in device memory: as strips of 8 rows, and each strip as tiles of 256 columns, padded with zeros.
 * A type cuts its block into fields. A tile holds the first field of all its blocks, then the second, and so on, so
 * that what a lane reads is aligned and lies beside what its neighbours read. */
#ifndef NORIA_CUDA_LAYOUT_H
#define NORIA_CUDA_LAYOUT_H

#include "platform.h"
#include "types.h"

constexpr int STRIP_ROWS = 8, TILE_COLUMNS = 256, GROUP_VALUES = 32, MOST_FIELDS = 8;

HOST_DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
HOST_DEVICE constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

/* The place in its tile of a row's block. Warps read half of a tile at a time, so each half's blocks lie together. */
HOST_DEVICE int block_place(int row, int block, int row_blocks) {
    unsigned in_half = row_blocks > 1 ? row_blocks / 2 : 1;
    return (block / in_half * STRIP_ROWS + row) * in_half + block % in_half;
}

#define X(name, ...) type == TYPE_##name ||
HOST_DEVICE bool is_float(int type) { return FLOAT_TYPES(X) false; }
#undef X

inline int tile_bytes_of(int type) { return STRIP_ROWS * (int)row_bytes(type, TILE_COLUMNS); }

inline size_t tiled_bytes(int type, int columns, int rows) {
    return (size_t)ceil_div(rows, STRIP_ROWS) * ceil_div(columns, TILE_COLUMNS) * tile_bytes_of(type);
}

#endif
