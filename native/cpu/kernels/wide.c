/* Wide tiles. They are bound by the dot product instructions. */
#include "dot.h"

INLINE void wide_tile(uint32_t type, int tokens, slab *s, const uint8_t *const *rows, token_sums *out) {
    const format f = format_of(type);
    tile_block tile = {type, true, tokens, (const uint8_t *)s->vectors, s->ahead};
    const uint8_t *inputs[MAX_TILE_TOKENS];
    tile_sums in_registers;
    /* Blocks of several groups need the registers for their own sums. */
    token_sums *sums = groups_in(f) > 1 ? out : in_registers;
    FOR_TOKENS (t) inputs[t] = rows[t] + s->input_offset;
    if (!s->input_offset)
        FOR_TOKENS (t)
            FOR_PANELS (p) sums[t][p] = splat(0);
    else if (sums != out)
        FOR_TOKENS (t)
            FOR_PANELS (p) sums[t][p] = out[t][p];
    for (int b = s->blocks; b; b--) {
        add_block(tile, inputs, sums);
        tile.weights += unpacked_vectors(f) * TILE_PANELS * VECTOR_BYTES;
        tile.ahead.start += tile.ahead.step * spans_in(f);
        FOR_TOKENS (t) inputs[t] += input_block_bytes(f);
    }
    if (sums != out)
        FOR_TOKENS (t)
            FOR_PANELS (p) out[t][p] = sums[t][p];
    s->ahead.start = tile.ahead.start;
}

#define X(name, ...)                                                                               \
    static void wide_##name(slab *s, const uint8_t *const *inputs, int tokens, token_sums *sums) { \
        if (tokens <= 2 && TILE_TOKENS > 2) return wide_tile(TYPE_##name, 2, s, inputs, sums);     \
        if (tokens <= 4 && TILE_TOKENS > 4) return wide_tile(TYPE_##name, 4, s, inputs, sums);     \
        wide_tile(TYPE_##name, TILE_TOKENS, s, inputs, sums);                                      \
    }
ALL_TYPES(X)
#undef X

#define X(name, ...) [TYPE_##name] = wide_##name,
wide_kernel *const TIERED(wide_kernels)[] = {ALL_TYPES(X)};
