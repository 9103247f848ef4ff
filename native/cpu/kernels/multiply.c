/* Matrix products: the walk over register tiles, and what becomes of their sums. */
#include "tiles.h"

INLINE vf32 apply_gate(noria_gate gate, float limit, vf32 x, vf32 up) {
    if (limit) x = smaller(splat(limit), x), up = larger(splat(-limit), smaller(splat(limit), up));
    vf32 argument = x;
    /* GELU's tanh form is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
    if (gate == NORIA_GELU) argument = x * fused(x * x, splat(0.0713548163f), splat(1.59576912f));
    if (gate == NORIA_SHIFTED_SILU) argument = x * 1.702f, up += 1;
    return x / (1 + exponential(-argument)) * up;
}

INLINE float *output_of(const product *p, int token) {
    return p->output + (size_t)(p->output_rows ? p->output_rows[token] : token) * p->output_stride;
}

INLINE void finish(const product *p, token_sums *sums, token_sums *up_sums, int first_token, int tokens, int first_row,
                   int rows) {
    vf32 factors[2];
    for (int part = 0; part < 2; part++) factors[part] = splat(p->parts[part].factor ? *p->parts[part].factor : 1);
    for (int index = 0; rows > 0; index++, first_row += LANES, rows -= LANES) {
        vf32 biases[2] = {0};
        for (int part = 0; part < 2; part++)
            if (p->parts[part].bias) biases[part] = load_some(p->parts[part].bias + first_row, rows);
        for (int t = 0; t < tokens; t++) {
            vf32 y = fused(sums[t][index], factors[0], biases[0]);
            if (p->gate) y = apply_gate(p->gate, p->limit, y, fused(up_sums[t][index], factors[1], biases[1]));
            vf32 scale = splat(p->shares ? p->scale * p->shares[first_token + t] : p->scale);
            float *out = output_of(p, first_token + t) + first_row;
            store_some(out, p->accumulate ? fused(y, scale, load_some(out, rows)) : y * scale, rows);
        }
    }
}

INLINE int parts_of(const product *p) { return p->gate ? 2 : 1; }

/* Past the last token, it is repeated. */
INLINE void find_inputs(const product *p, int part, int first_token, int count, const uint8_t **rows) {
    for (int t = 0; t < count; t++) {
        int token = MIN(first_token + t, p->n_tokens - 1);
        rows[t] = p->parts[part].inputs +
                  (size_t)(p->input_rows ? p->input_rows[token] : token) * p->parts[part].input_stride;
    }
}

/* Memory latency times bandwidth, plus a block: a block is not read from front to back. */
enum { FETCH_DISTANCE = 10 << 10 };

/* What to fetch while a panel is read, with `left` bytes from its start until `next`. The file's layout is read across
 * a whole panel, so there the distance is at least that. */
INLINE const uint8_t *ahead_of(const panel *p, size_t left, const uint8_t *next) {
    size_t bytes = LANES * p->row_bytes, distance = p->packed ? FETCH_DISTANCE : bytes;
    if (!next || distance + bytes / 2 < left) return p->data + distance;
    return next + (distance > left ? distance - left : 0);
}

static void multiply_narrow(const product *p, int first_row, int end_row, const uint8_t *const *next) {
    const uint8_t *inputs[2][NARROW_TOKENS];
    panel panels[2];
    for (int i = 0; i < parts_of(p); i++) {
        panels[i] = panel_of(&p->parts[i].weights, first_row);
        find_inputs(p, i, 0, p->n_tokens == 1 ? 1 : NARROW_TOKENS, inputs[i]);
    }
    for (int row = first_row; row < end_row; row += LANES) {
        int rows = MIN(LANES, end_row - row);
        token_sums sums[2][NARROW_TOKENS];
        for (int i = 0; i < parts_of(p); i++) {
            panels[i].rows = rows;
            panels[i].ahead = ahead_of(&panels[i], (size_t)(end_row - row) * panels[i].row_bytes, next[i]);
            for (int token = 0; token < p->n_tokens; token += NARROW_TILE_TOKENS) TIERED(narrow_kernels)
            [p->parts[i].weights.type](&panels[i], inputs[i] + token, p->n_tokens - token, sums[i] + token);
            panels[i].data += LANES * panels[i].row_bytes;
        }
        finish(p, sums[0], sums[1], 0, p->n_tokens, row, rows);
    }
}

/* One matrix's strip of rows, on its way through slabs. */
typedef struct {
    uint32_t type;
    format format;
    panel panels[TILE_PANELS];
    slab slab;
} strip;

static void unpack_slab(strip *s, int first_column, int end_column, vu32 *out) {
    const format f = s->format;
    s->slab.vectors = out;
    s->slab.blocks = CEIL_DIV(end_column - first_column, f.values);
    s->slab.input_offset = (size_t)(first_column / f.values) * (size_t)input_block_bytes(f);
    const int chunk_vectors = CHUNK_COLUMNS / f.values * unpacked_vectors(f) * TILE_PANELS;
    for (int column = first_column; column < end_column; column += CHUNK_COLUMNS, out += chunk_vectors)
        for (int i = 0; i < TILE_PANELS; i++) TIERED(unpack_chunk)(s->type, &s->panels[i], column, out + i);
}

/* `scratch` holds the inputs of `tokens` tokens from `first_token`. */
static void multiply_strip(const product *p, int first_token, int tokens, int first_row, int rows,
                           strip_scratch *scratch, const uint8_t *const *next) {
    const int columns = p->parts[0].weights.columns, tiles = CEIL_DIV(tokens, TILE_TOKENS);
    strip strips[2];
    for (int i = 0; i < parts_of(p); i++) {
        const matrix *m = &p->parts[i].weights;
        strip *s = &strips[i];
        s->type = m->type;
        s->format = format_of(m->type);
        for (int j = 0; j < TILE_PANELS; j++)
            s->panels[j] = panel_of(m, first_row + (j * LANES < rows ? j * LANES : 0));
        int strip_bytes = STRIP_ROWS * (int)s->panels[0].row_bytes, spans = CEIL_DIV(columns, SPAN_VALUES);
        s->slab.ahead = (lookahead){next && next[i] ? next[i] : s->panels[0].data + strip_bytes,
                                    CEIL_DIV(strip_bytes, tiles * spans)};
    }
    for (int column = 0; column < columns; column += SLAB_COLUMNS) {
        int end_column = MIN(columns, column + SLAB_COLUMNS);
        for (int i = 0; i < parts_of(p); i++) unpack_slab(&strips[i], column, end_column, scratch->slabs[i]);
        for (int token = 0; token < tokens; token += TILE_TOKENS) {
            int count = MIN(TILE_TOKENS, tokens - token);
            for (int t = 0; t < count && end_column == columns; t++)
                UNROLLED_FOR (int i = 0; i < STRIP_ROWS; i += CACHE_LINE / 4)
                    __builtin_prefetch(output_of(p, first_token + token + t) + first_row + i, 1);
            for (int i = 0; i < parts_of(p); i++) TIERED(wide_kernels)
            [strips[i].type](&strips[i].slab, scratch->inputs[i] + token, count, scratch->sums[i] + token);
            if (end_column == columns)
                finish(p, scratch->sums[0] + token, scratch->sums[1] + token, first_token + token, count, first_row,
                       rows);
        }
    }
}

void TIERED(multiply)(const product *p, int32_t first_row, int32_t end_row, uint8_t *memory,
                      const uint8_t *const next[2]) {
    if (p->n_tokens <= NARROW_TOKENS) return multiply_narrow(p, first_row, end_row, next);
    strip_scratch *scratch = (strip_scratch *)memory;
    for (int token = 0; token < p->n_tokens; token += STRIP_TOKENS) {
        int tokens = MIN(STRIP_TOKENS, p->n_tokens - token);
        for (int i = 0; i < parts_of(p); i++)
            find_inputs(p, i, token, ROUND_UP(tokens, TILE_TOKENS), scratch->inputs[i]);
        for (int row = first_row; row < end_row; row += STRIP_ROWS)
            multiply_strip(p, token, tokens, row, MIN(STRIP_ROWS, end_row - row), scratch,
                           row + STRIP_ROWS < end_row ? NULL : next);
    }
}

void TIERED(add_scaled)(float *out, const float *values, float scale, int32_t count) {
    for (int i = 0; i < count; i += LANES)
        store_some(out + i, fused(load_some(values + i, count - i), splat(scale), load_some(out + i, count - i)),
                   count - i);
}
