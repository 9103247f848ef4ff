/* The arithmetic of every matrix product, for a register tile of panels by tokens. It fixes the one
 * order of float operations that all paths share: exact integer sums for each group, then groups and
 * blocks from left to right. */
#ifndef NORIA_DOT_H
#define NORIA_DOT_H

#include "tiles.h"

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

#define FOR_PANELS(p) UNROLLED_FOR (int p = 0; p < panels_in(tile); p++)
#define FOR_TOKENS(t) UNROLLED_FOR (int t = 0; t < tile.tokens; t++)

/* Each span of a packed block asks for its own size of memory ahead, evenly: a burst of requests would
 * stall the arithmetic, and then leave the memory idle. This is the share of step `step` of `steps`. */
INLINE void fetch_evenly(tile_block tile, int span, int step, int steps) {
    if (tile.unpacked) return;
    const format f = format_of(tile.type);
    const int bytes = packed_block_bytes(f) / spans_in(f), lines = CEIL_DIV(bytes, CACHE_LINE);
    UNROLLED_FOR (int line = step * lines / steps; line < (step + 1) * lines / steps; line++)
        __builtin_prefetch(tile.ahead.start + span * bytes + CACHE_LINE * line);
}

/* Each span of an unpacked block asks for `ahead.step` bytes. */
INLINE void fetch_with_span(tile_block tile, int span) {
    if (!tile.unpacked) return;
    const uint8_t *start = tile.ahead.start + span * tile.ahead.step;
    int at = 0;
    do __builtin_prefetch(start + at, 0, 2);
    while ((at += CACHE_LINE) < tile.ahead.step);
}

INLINE void add_float_block(tile_block tile, const uint8_t *const *inputs, tile_sums sums) {
    tile_sums block_sums;
    FOR_TOKENS (t)
        FOR_PANELS (p) block_sums[t][p] = splat(0);
    fetch_with_span(tile, 0);
    UNROLLED_FOR (int i = 0; i < SPAN_VALUES; i++) {
        vf32 weights[TILE_PANELS];
        fetch_evenly(tile, 0, i, SPAN_VALUES);
        FOR_PANELS (p)
            weights[p] = tile.unpacked ? (vf32)unpacked_vector(tile, i, p) : value_of(tile.type, packed_block(tile), i);
        FOR_TOKENS (t)
            FOR_PANELS (p) block_sums[t][p] = fused(weights[p], splat(load_float(inputs[t] + 4 * i)), block_sums[t][p]);
    }
    FOR_TOKENS (t)
        FOR_PANELS (p) sums[t][p] += block_sums[t][p];
}

typedef vi32 tile_dots[MAX_TILE_TOKENS][TILE_PANELS];

INLINE int group_at(format f, int span, int part) { return span * (SPAN_VALUES / f.group) + part; }

/* dots += the integer dot product of a span's group. */
INLINE void add_dots(tile_block tile, int span, int part, const uint8_t *const *inputs, tile_dots dots) {
    const format f = format_of(tile.type);
    const int bits = f.bits + (tile.unpacked ? f.factor_bits : 0);
    const int quads = f.group / 4, run = QUADS_PER_DOT, group = group_at(f, span, part);
    const int per_partial = MIN(quads, quads_per_partial(bits));
    tile_dots partials;
    UNROLLED_FOR (int first = 0; first < quads; first += run) {
        vu32 weights[TILE_PANELS][QUADS_PER_DOT];
        fetch_evenly(tile, span, (part * quads + first) / run, SPAN_QUADS / run);
        FOR_PANELS (p)
            UNROLLED_FOR (int i = 0; i < run; i++)
                weights[p][i] = tile.unpacked ? unpacked_vector(tile, unpacked_quad_at(f, group, first + i), p)
                                              : quad_of(tile.type, packed_block(tile), span, part * quads + first + i);
        FOR_TOKENS (t)
            FOR_PANELS (p) {
                vi32 partial = first % per_partial ? partials[t][p] : begin_partial(dots[t][p]);
                partials[t][p] =
                    dot_quads(partial, weights[p], inputs[t] + group * f.group + 4 * first, bits, tile.unpacked);
                if ((first + run) % per_partial == 0) dots[t][p] = end_partial(dots[t][p], partials[t][p]);
            }
    }
}

/* sums += scale * dots. A block of one group takes the input's scale here too. */
INLINE void add_scaled_dots(tile_block tile, int group, const uint8_t *const *inputs, tile_dots dots, tile_sums sums) {
    const format f = format_of(tile.type);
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

/* A type with factors stays in integers, in `block_dots`, to the block's end. Any other adds to `sums`. */
INLINE void add_group(tile_block tile, int span, int part, const uint8_t *const *inputs, tile_dots block_dots,
                      tile_sums sums) {
    const format f = format_of(tile.type);
    const int group = group_at(f, span, part);
    if (f.factor_bits && tile.unpacked) return add_dots(tile, span, part, inputs, block_dots);
    tile_dots dots;
    FOR_TOKENS (t)
        FOR_PANELS (p) dots[t][p] = (vi32)splat_word(f.zero ? load_word(inputs[t] + input_sums_at(f) + 4 * group) : 0);
    add_dots(tile, span, part, inputs, dots);
    if (!f.factor_bits) return add_scaled_dots(tile, group, inputs, dots, sums);
    vu32 factor = factor_of(tile.type, packed_block(tile), group); /* the group's sum fits in 16 bits */
    FOR_TOKENS (t) block_dots[t][0] = dot_pairs(block_dots[t][0], factor, (vu32)dots[t][0]);
}

INLINE void add_span(tile_block tile, int span, const uint8_t *const *inputs, tile_dots block_dots, tile_sums sums) {
    fetch_with_span(tile, span);
    UNROLLED_FOR (int part = 0; part < SPAN_VALUES / format_of(tile.type).group; part++)
        add_group(tile, span, part, inputs, block_dots, sums);
}

INLINE vf32 negated_minimum_scale(tile_block tile, int panel) {
    return tile.unpacked ? (vf32)unpacked_vector(tile, 0, panel) : -minimum_scale_of(tile.type, packed_block(tile));
}

INLINE void start_from_minimums(tile_block tile, const uint8_t *const *inputs, tile_sums sums) {
    const format f = format_of(tile.type);
    tile_dots dots;
    FOR_TOKENS (t)
        FOR_PANELS (p) dots[t][p] = (vi32){0};
    UNROLLED_FOR (int pair = 0; pair < groups_in(f) / 2; pair++) {
        vu32 minimums[TILE_PANELS];
        FOR_PANELS (p)
            minimums[p] = tile.unpacked ? unpacked_vector(tile, 1 + pair, p)
                                        : minimum_pair_of(tile.type, packed_block(tile), pair);
        FOR_TOKENS (t)
            FOR_PANELS (p)
                dots[t][p] =
                    dot_pairs(dots[t][p], minimums[p], splat_word(load_word(inputs[t] + input_sums_at(f) + 4 * pair)));
    }
    FOR_PANELS (p) {
        vf32 scale = negated_minimum_scale(tile, p);
        FOR_TOKENS (t) sums[t][p] = to_floats(dots[t][p]) * scale;
    }
}

INLINE void add_block(tile_block tile, const uint8_t *const *inputs, tile_sums sums) {
    const format f = format_of(tile.type);
    if (!f.group) return add_float_block(tile, inputs, sums);
    if (groups_in(f) == 1) {
        if (f.has_minimum)
            FOR_PANELS (p) {
                vf32 scale = negated_minimum_scale(tile, p);
                FOR_TOKENS (t) sums[t][p] = fused(scale, splat(load_float(inputs[t] + input_sums_at(f))), sums[t][p]);
            }
        return add_span(tile, 0, inputs, NULL, sums);
    }
    tile_sums block_sums;
    tile_dots block_dots;
    FOR_TOKENS (t)
        FOR_PANELS (p) block_dots[t][p] = (vi32){0};
    if (f.has_minimum)
        start_from_minimums(tile, inputs, block_sums);
    else
        FOR_TOKENS (t)
            FOR_PANELS (p) block_sums[t][p] = splat(0);
    /* Unrolling makes the shifts constant. That pays only where unpacking is most of the work. */
    if (!tile.unpacked && tile.tokens == 1 && !f.from_grid)
        UNROLLED_FOR (int span = 0; span < spans_in(f); span++) add_span(tile, span, inputs, block_dots, block_sums);
    else
        ROLLED_FOR (int span = 0; span < spans_in(f); span++) add_span(tile, span, inputs, block_dots, block_sums);
    if (f.factor_bits) add_scaled_dots(tile, 0, inputs, block_dots, block_sums);
    FOR_TOKENS (t)
        FOR_PANELS (p)
            sums[t][p] = fused(block_sums[t][p], splat(load_float(inputs[t] + input_scale_at(f))), sums[t][p]);
}

#endif
