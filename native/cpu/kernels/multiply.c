/* Matrix products. A narrow one is bound by memory and computes straight from the quantised bits.
 * A wide one unpacks a strip of rows once and runs register tiles of tokens over it. */
#include "dot.h"
#include "panels.h"

#ifndef PFDIST
#define PFDIST 2048
#endif

enum { STRIP_ROWS = TILE_PANELS * LANES };

INLINE void narrow_tile(uint32_t type, int tokens, const panel *p, const uint8_t *const *rows, tile_sums out) {
    const format f = format_of(type);
    tile_block tile = {type, false, tokens, NULL};
    _Alignas(VECTOR_BYTES) uint8_t buffer[MAX_CHUNK_BYTES];
    const uint8_t *inputs[MAX_TILE_TOKENS];
    tile_sums sums;
    FOR_TOKENS(t) inputs[t] = rows[t], sums[t][0] = splat(0);
    lookahead ahead = {p->data + (p->packed ? PFDIST : LANES * p->row_bytes), packed_block_bytes(f)};
    for (int column = 0; column < p->columns; column += CHUNK_COLUMNS) {
        tile.weights = packed_chunk(type, p, column, buffer);
        for (int b = blocks_in_chunk(f, p, column); b; b--) {
            add_block(tile, inputs, ahead, sums);
            tile.weights += packed_block_bytes(f);
            ahead.start += packed_block_bytes(f);
            FOR_TOKENS(t) inputs[t] += input_block_bytes(f);
        }
    }
    FOR_TOKENS(t) out[t][0] = sums[t][0];
}

/* One line of `*next` is fetched for each group, and `*next` moves on. */
INLINE void wide_tile(uint32_t type, int tokens, const uint8_t *strip, int columns, const uint8_t *const *rows,
                      const uint8_t *next, int next_step, tile_sums out) {
    const format f = format_of(type);
    tile_block tile = {type, true, tokens, strip};
    const uint8_t *inputs[MAX_TILE_TOKENS];
    tile_sums in_registers;
    /* Blocks of several groups need the registers for their own sums. */
    vf32(*sums)[TILE_PANELS] = groups_in(f) > 1 ? out : in_registers;
    FOR_TOKENS(t) inputs[t] = rows[t];
    FOR_TOKENS(t) FOR_PANELS(p) sums[t][p] = splat(0);
    for (int column = 0; column < columns; column += f.values) {
        add_block(tile, inputs, (lookahead){next, groups_in(f) > 1 ? next_step * 8 : 1}, sums);
        tile.weights += unpacked_vectors(f) * TILE_PANELS * VECTOR_BYTES;
        next += next_step * (f.values / 32);
        FOR_TOKENS(t) inputs[t] += input_block_bytes(f);
    }
    if (sums != out) FOR_TOKENS(t) FOR_PANELS(p) out[t][p] = sums[t][p];
}

typedef void narrow_kernel(const panel *p, const uint8_t *const *rows, int tokens, tile_sums out);
typedef void wide_kernel(const uint8_t *strip, int columns, const uint8_t *const *rows, int tokens, const uint8_t *next, int next_step, tile_sums out);

/* A few tile widths are compiled; callers fill `rows` to the widest by repeating the last. */
#define X(name, ...) \
    static void narrow_##name(const panel *p, const uint8_t *const *rows, int tokens, tile_sums out) { \
        if (tokens == 1) return narrow_tile(TYPE_##name, 1, p, rows, out); \
        if (tokens == 2 && NARROW_TILE_TOKENS > 2) return narrow_tile(TYPE_##name, 2, p, rows, out); \
        if (tokens <= 4 && NARROW_TILE_TOKENS > 4) return narrow_tile(TYPE_##name, 4, p, rows, out); \
        narrow_tile(TYPE_##name, NARROW_TILE_TOKENS, p, rows, out); \
    } \
    static void wide_##name(const uint8_t *strip, int columns, const uint8_t *const *rows, int tokens, const uint8_t *next, int next_step, tile_sums out) { \
        if (tokens <= 2 && TILE_TOKENS > 2) return wide_tile(TYPE_##name, 2, strip, columns, rows, next, next_step, out); \
        if (tokens <= 4 && TILE_TOKENS > 4) return wide_tile(TYPE_##name, 4, strip, columns, rows, next, next_step, out); \
        wide_tile(TYPE_##name, TILE_TOKENS, strip, columns, rows, next, next_step, out); \
    }
ALL_TYPES(X)
#undef X

typedef struct {
    narrow_kernel *narrow;
    wide_kernel *wide;
} type_kernels;

#define X(name, ...) [TYPE_##name] = {narrow_##name, wide_##name},
static const type_kernels KERNELS[] = {ALL_TYPES(X)};
#undef X

INLINE vf32 apply_gate(noria_gate gate, vf32 x) {
    /* GELU's tanh form is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
    vf32 argument = gate == NORIA_GELU ? x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)) : x;
    return x / (1 + exponential(-argument));
}

INLINE float *output_of(const product *p, int token) {
    return p->output + (size_t)(p->output_rows ? p->output_rows[token] : token) * p->output_stride;
}

INLINE void finish(const product *p, tile_sums sums[2], int first_token, int tokens, int first_row, int rows) {
    for (int index = 0; rows > 0; index++, first_row += LANES, rows -= LANES) {
        vf32 biases[2] = {0};
        for (int part = 0; part < 2; part++)
            if (p->parts[part].bias) biases[part] = load_some(p->parts[part].bias + first_row, rows);
        for (int t = 0; t < tokens; t++) {
            vf32 y = sums[0][t][index] + biases[0];
            if (p->gate) y = apply_gate(p->gate, y) * (sums[1][t][index] + biases[1]);
            vf32 scale = splat(p->shares ? p->scale * p->shares[first_token + t] : p->scale);
            float *out = output_of(p, first_token + t) + first_row;
            store_some(out, p->accumulate ? fused(y, scale, load_some(out, rows)) : y * scale, rows);
        }
    }
}

INLINE void find_inputs(const product *p, const projection *part, int first_token, const uint8_t **rows) {
    UNROLL for (int t = 0; t < MAX_TILE_TOKENS; t++) {
        int token = MIN(first_token + t, p->n_tokens - 1);
        rows[t] = part->inputs + (size_t)(p->input_rows ? p->input_rows[token] : token) * part->input_stride;
    }
}

static void multiply_narrow(const product *p, int first_row, int end_row) {
    const int parts = p->gate ? 2 : 1;
    enum { TILES = CEIL_DIV(NARROW_TOKENS, NARROW_TILE_TOKENS) };
    const uint8_t *inputs[2][TILES][MAX_TILE_TOKENS];
    panel panels[2];
    for (int i = 0; i < parts; i++) {
        panels[i] = panel_of(&p->parts[i].weights, first_row);
        for (int token = 0; token < p->n_tokens; token += NARROW_TILE_TOKENS)
            find_inputs(p, &p->parts[i], token, inputs[i][token / NARROW_TILE_TOKENS]);
    }
    for (int row = first_row; row < end_row; row += LANES) {
        int rows = MIN(LANES, end_row - row);
        for (int token = 0; token < p->n_tokens; token += NARROW_TILE_TOKENS) {
            int tokens = MIN(NARROW_TILE_TOKENS, p->n_tokens - token);
            tile_sums sums[2];
            for (int i = 0; i < parts; i++) {
                panels[i].rows = rows;
                KERNELS[p->parts[i].weights.type].narrow(&panels[i], inputs[i][token / NARROW_TILE_TOKENS], tokens, sums[i]);
            }
            finish(p, sums, token, tokens, row, rows);
        }
        for (int i = 0; i < parts; i++) panels[i].data += LANES * panels[i].row_bytes;
    }
}

static void multiply_strip(const product *p, int first_row, int rows, uint8_t *scratch, const uint8_t *next) {
    const int parts = p->gate ? 2 : 1, tiles = CEIL_DIV(p->n_tokens, TILE_TOKENS);
    uint8_t *strips[2];
    const uint8_t *upcoming[2];
    int steps[2];
    for (int i = 0; i < parts; i++) {
        const matrix *m = &p->parts[i].weights;
        strips[i] = scratch;
        scratch += TIERED(unpacked_bytes)(m->type, m->columns);
        panel source;
        for (int index = 0; index < TILE_PANELS; index++) {
            source = panel_of(m, first_row + (index * LANES < rows ? index * LANES : 0));
            TIERED(unpack_panel)(m->type, &source, (vu32 *)strips[i] + index, TILE_PANELS);
        }
        upcoming[i] = next && !i ? next : m->data + (size_t)(first_row + STRIP_ROWS) * source.row_bytes;
        steps[i] = MIN(CACHE_LINE, CEIL_DIV(STRIP_ROWS * (int)source.row_bytes, tiles * CEIL_DIV(m->columns, 32)));
    }
    for (int token = 0; token < p->n_tokens; token += TILE_TOKENS) {
        int tokens = MIN(TILE_TOKENS, p->n_tokens - token);
        for (int t = 0; t < tokens; t++)
            UNROLL for (int i = 0; i < STRIP_ROWS; i += CACHE_LINE / 4) __builtin_prefetch(output_of(p, token + t) + first_row + i, 1);
        tile_sums sums[2];
        for (int i = 0; i < parts; i++) {
            const matrix *m = &p->parts[i].weights;
            const uint8_t *inputs[MAX_TILE_TOKENS];
            find_inputs(p, &p->parts[i], token, inputs);
            KERNELS[m->type].wide(strips[i], m->columns, inputs, tokens, upcoming[i], steps[i], sums[i]);
            upcoming[i] += steps[i] * CEIL_DIV(m->columns, 32);
        }
        finish(p, sums, token, tokens, first_row, rows);
    }
}

void TIERED(multiply)(const product *p, int32_t first_row, int32_t end_row, uint8_t *scratch, const uint8_t *next) {
    if (p->n_tokens <= NARROW_TOKENS) return multiply_narrow(p, first_row, end_row);
    for (int row = first_row; row < end_row; row += STRIP_ROWS)
        multiply_strip(p, row, MIN(STRIP_ROWS, end_row - row), scratch, row + STRIP_ROWS < end_row ? NULL : next);
}

void TIERED(add_scaled)(float *out, const float *values, float scale, int32_t count) {
    for (int i = 0; i < count; i += LANES)
        store_some(out + i, fused(load_some(values + i, count - i), splat(scale), load_some(out + i, count - i)), count - i);
}
