/* Narrow tiles. They are bound by memory, so the work is to keep it busy. */
#include "dot.h"

INLINE void narrow_tile(uint32_t type, int tokens, const panel *p, const uint8_t *const *rows, token_sums *out) {
    const format f = format_of(type);
    tile_block tile = {type, false, tokens, NULL, {p->ahead, 0}};
    _Alignas(VECTOR_BYTES) uint8_t buffer[MAX_CHUNK_BYTES];
    const uint8_t *inputs[MAX_TILE_TOKENS];
    const int spacing = block_spacing(f, p);
    tile_sums sums;
    FOR_TOKENS (t) inputs[t] = rows[t], sums[t][0] = splat(0);
    for (int column = 0; column < p->columns; column += CHUNK_COLUMNS) {
        tile.weights = packed_chunk(type, p, column, buffer);
        for (int b = blocks_in_chunk(f, p, column); b; b--) {
            add_block(tile, inputs, sums);
            tile.weights += spacing;
            tile.ahead.start += packed_block_bytes(f);
            FOR_TOKENS (t) inputs[t] += input_block_bytes(f);
        }
    }
    FOR_TOKENS (t) out[t][0] = sums[t][0];
}

#define X(name, ...)                                                                                        \
    static void narrow_##name(const panel *p, const uint8_t *const *inputs, int tokens, token_sums *sums) { \
        if (tokens == 1 && NARROW_TILE_TOKENS > 1) return narrow_tile(TYPE_##name, 1, p, inputs, sums);     \
        if (tokens <= 4 && NARROW_TILE_TOKENS > 4) return narrow_tile(TYPE_##name, 4, p, inputs, sums);     \
        narrow_tile(TYPE_##name, NARROW_TILE_TOKENS, p, inputs, sums);                                      \
    }
ALL_TYPES(X)
#undef X

#define X(name, ...) [TYPE_##name] = narrow_##name,
narrow_kernel *const TIERED(narrow_kernels)[] = {ALL_TYPES(X)};
