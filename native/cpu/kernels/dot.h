/* The arithmetic of every matrix product, for a register tile of panels by tokens. It fixes the one
 * order of float operations that all paths share: exact integer sums for each group, then groups and
 * blocks from left to right. */
#ifndef NORIA_DOT_H
#define NORIA_DOT_H

#include "tiles.h"

enum { MAX_QUADS_PER_DOT = 4 };

/* The first three are constants wherever this is used. The weights are one packed panel's
 * block, or TILE_PANELS unpacked ones with their vectors interleaved. */
typedef struct {
    uint32_t type;
    bool unpacked;
    int tokens;
    const uint8_t *weights;
    lookahead ahead;
} tile_block;

INLINE int panels_in(tile_block t) { return t.unpacked ? TILE_PANELS : 1; }
INLINE block packed_block(tile_block t) { return block_at(format_of(t.type), t.weights); }
INLINE vu32 unpacked_vector(tile_block t, int index, int panel) {
    return load_words(t.weights + (index * TILE_PANELS + panel) * VECTOR_BYTES);
}

#define FOR_PANELS(p) UNROLL for (int p = 0; p < panels_in(tile); p++)
#define FOR_TOKENS(t) UNROLL for (int t = 0; t < tile.tokens; t++)

/* A packed block asks for its own size of memory ahead, evenly: a burst of requests would stall the
 * arithmetic, and then leave the memory idle. This is the share of step `step` of `steps`. */
INLINE void fetch_evenly(tile_block tile, int step, int steps) {
    if (tile.unpacked) return;
    const int lines = CEIL_DIV(packed_block_bytes(format_of(tile.type)), CACHE_LINE);
    UNROLL for (int line = step * lines / steps; line < (step + 1) * lines / steps; line++)
        __builtin_prefetch(tile.ahead.start + CACHE_LINE * line);
}

/* An unpacked block asks for `ahead.step` bytes with each group. */
INLINE void fetch_with_group(tile_block tile, int group) {
    if (!tile.unpacked) return;
    const uint8_t *start = tile.ahead.start + group * tile.ahead.step;
    int at = 0;
    do __builtin_prefetch(start + at, 0, 2);
    while ((at += CACHE_LINE) < tile.ahead.step);
}

INLINE void add_float_block(tile_block tile, const uint8_t *const *inputs, tile_sums sums) {
    tile_sums block_sums;
    FOR_TOKENS (t)
        FOR_PANELS (p) block_sums[t][p] = splat(0);
    UNROLL for (int i = 0; i < format_of(tile.type).values; i++) {
        vf32 weights[TILE_PANELS];
        fetch_evenly(tile, i, format_of(tile.type).values);
        FOR_PANELS (p)
            weights[p] = tile.unpacked ? (vf32)unpacked_vector(tile, i, p) : value_of(tile.type, packed_block(tile), i);
        FOR_TOKENS (t)
            FOR_PANELS (p) block_sums[t][p] = fused(weights[p], splat(load_float(inputs[t] + 4 * i)), block_sums[t][p]);
    }
    FOR_TOKENS (t)
        FOR_PANELS (p) sums[t][p] += block_sums[t][p];
}

/* sums += scale * (the group's dot product). A block of one group takes the input's scale here too. */
INLINE void add_group(tile_block tile, int group, const uint8_t *const *inputs, tile_sums sums) {
    const format f = format_of(tile.type);
    const int quads = f.group / 4, run = quads_per_dot(f.bits);
    vi32 dots[MAX_TILE_TOKENS][TILE_PANELS];
    FOR_TOKENS (t)
        FOR_PANELS (p) dots[t][p] = (vi32)splat_word(f.zero ? load_word(inputs[t] + input_sums_at(f) + 4 * group) : 0);
    UNROLL for (int first = 0; first < quads; first += run) {
        vu32 weights[TILE_PANELS][MAX_QUADS_PER_DOT];
        fetch_evenly(tile, (group * quads + first) / run, f.values / 4 / run);
        FOR_PANELS (p)
            UNROLL for (int i = 0; i < run; i++) weights[p][i] =
                tile.unpacked ? unpacked_vector(tile, unpacked_quad_at(f, group, first + i), p)
                              : quad_of(tile.type, packed_block(tile), group * quads + first + i);
        FOR_TOKENS (t)
            FOR_PANELS (p)
                dots[t][p] =
                    dot_quads(dots[t][p], weights[p], inputs[t] + group * f.group + 4 * first, f.bits, tile.unpacked);
    }
    vf32 scales[TILE_PANELS];
    FOR_PANELS (p)
        scales[p] = tile.unpacked ? (vf32)unpacked_vector(tile, unpacked_scale_at(f, group), p)
                                  : scale_of(tile.type, packed_block(tile), group);
    FOR_TOKENS (t)
        FOR_PANELS (p) {
            vf32 scale = groups_in(f) == 1 ? scales[p] * load_float(inputs[t] + input_scale_at(f)) : scales[p];
            sums[t][p] = fused(to_floats(dots[t][p]), scale, sums[t][p]);
        }
}

INLINE void start_from_minimums(tile_block tile, const uint8_t *const *inputs, tile_sums sums) {
    const format f = format_of(tile.type);
    vi32 dots[MAX_TILE_TOKENS][TILE_PANELS];
    FOR_TOKENS (t)
        FOR_PANELS (p) dots[t][p] = (vi32){0};
    UNROLL for (int pair = 0; pair < groups_in(f) / 2; pair++) {
        vu32 minimums[TILE_PANELS];
        FOR_PANELS (p)
            minimums[p] =
                tile.unpacked ? unpacked_vector(tile, 1 + pair, p) : minimum_pair_of(packed_block(tile), pair);
        FOR_TOKENS (t)
            FOR_PANELS (p)
                dots[t][p] =
                    dot_pairs(dots[t][p], minimums[p], splat_word(load_word(inputs[t] + input_sums_at(f) + 4 * pair)));
    }
    FOR_PANELS (p) {
        vf32 scale = -(tile.unpacked ? (vf32)unpacked_vector(tile, 0, p) : minimum_scale_of(packed_block(tile)));
        FOR_TOKENS (t) sums[t][p] = to_floats(dots[t][p]) * scale;
    }
}

INLINE void add_block(tile_block tile, const uint8_t *const *inputs, tile_sums sums) {
    const format f = format_of(tile.type);
    if (groups_in(f) <= 1) {
        fetch_with_group(tile, 0);
        return f.group ? add_group(tile, 0, inputs, sums) : add_float_block(tile, inputs, sums);
    }
    tile_sums block_sums;
    if (f.has_minimum)
        start_from_minimums(tile, inputs, block_sums);
    else
        FOR_TOKENS (t)
            FOR_PANELS (p) block_sums[t][p] = splat(0);
    if (tile.unpacked) {
        _Pragma("GCC unroll 1") for (int group = 0; group < groups_in(f); group++) {
            fetch_with_group(tile, group);
            add_group(tile, group, inputs, block_sums);
        }
    } else {
        UNROLL for (int group = 0; group < groups_in(f); group++) add_group(tile, group, inputs, block_sums);
    }
    FOR_TOKENS (t)
        FOR_PANELS (p)
            sums[t][p] = fused(block_sums[t][p], splat(load_float(inputs[t] + input_scale_at(f))), sums[t][p]);
}

#endif
