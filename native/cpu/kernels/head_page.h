/* A head's page holds its keys, then its values. Keys lie in sets of LANES positions, transposed so that a lane is a
 * position; values lie position by position, padded to whole vectors. Both halves of attention are then the same
 * small product, with no sum across lanes.
 *
 * Bytes come after their F16 scales, which lie block by block, position by position. */
#ifndef NORIA_HEAD_PAGE_H
#define NORIA_HEAD_PAGE_H

#include "tier.h"

enum { PAGE = NORIA_PAGE_POSITIONS, SCALED_VALUES = 32 };

INLINE int padded(int head_size) { return ROUND_UP(head_size, LANES); }
INLINE size_t scale_bytes(int size) { return (size_t)size / SCALED_VALUES * PAGE * sizeof(uint16_t); }
INLINE size_t side_bytes(int size, bool bytes) {
    return bytes ? scale_bytes(size) + (size_t)size * PAGE : (size_t)size * PAGE * sizeof(uint16_t);
}
INLINE size_t key_bytes(head_format format) { return side_bytes(format.size, format.byte_keys); }

#endif
