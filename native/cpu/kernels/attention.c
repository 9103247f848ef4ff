/* Causal attention over paged F16 keys and values.
 *
 * A head's page holds its keys, then its values. Keys lie in sets of LANES positions, transposed so
 * that a lane is a position; values lie position by position, padded to whole vectors. Both halves of
 * attention are then the same small product, with no sum across lanes. */
#include "softmax.h"
#include "tier.h"

enum { PAGE = NORIA_PAGE_POSITIONS, MAX_PARTIAL = NORIA_MAX_HEAD_SIZE + LANES };

INLINE int padded(int head_size) { return ROUND_UP(head_size, LANES); }
INLINE size_t key_bytes(int head_size) { return (size_t)head_size * PAGE * sizeof(uint16_t); }

size_t TIERED(head_page_bytes)(int32_t head_size) { return key_bytes(head_size) + key_bytes(padded(head_size)); }

/* A partial result is the weighted sum of values, then the peak score and the sum of weights. */
size_t TIERED(partial_floats)(int32_t head_size) { return (size_t)padded(head_size) + LANES; }

void TIERED(transform_head)(const head_transform *how, const float *turns, float *head) {
    const int size = how->head_size, rotated = how->rotated, half = rotated / 2;
    if (how->norm.weight) {
        float factor = inverse_rms(head, size, how->norm.epsilon);
        for (int i = 0; i < size; i += LANES)
            store_some(head + i, load_some(head + i, size - i) * factor * load_some(how->norm.weight + i, size - i),
                       size - i);
    }
    const float *cosines = turns, *sines = turns + rotated;
    if (how->style == NORIA_ROPE_PAIRS) {
        for (int i = 0, left = rotated; left > 0; i += LANES, left -= LANES) {
            vf32 x = load_some(head + i, left), partner = (vf32)((vu64)x << 32 | (vu64)x >> 32);
            store_some(head + i,
                       fused(partner, load_some(sines + i, left), x * load_some(cosines + i, left)) * how->scale, left);
        }
    } else {
        for (int i = 0, left = half; left > 0; i += LANES, left -= LANES) {
            vf32 x = load_some(head + i, left), y = load_some(head + half + i, left);
            vf32 cosine = load_some(cosines + i, left), sine = load_some(sines + half + i, left);
            store_some(head + i, fused(y, -sine, x * cosine) * how->scale, left);
            store_some(head + half + i, fused(x, sine, y * cosine) * how->scale, left);
        }
    }
    for (int i = rotated; i < size; i += LANES)
        store_some(head + i, load_some(head + i, size - i) * how->scale, size - i);
}

/* Saturates, since one infinity in a page would spoil every later position. */
INLINE vhalf to_halves(vf32 values) { return narrow(smaller(splat(65504), larger(splat(-65504), values))); }

void TIERED(store_head)(uint8_t *head_page, int32_t slot, const float *key, const float *value, int32_t size) {
    uint16_t *keys = (uint16_t *)head_page + slot / LANES * LANES * size + slot % LANES;
    uint16_t *values = (uint16_t *)(head_page + key_bytes(size)) + slot * padded(size);
    uint16_t halves[NORIA_MAX_HEAD_SIZE];
    for (int i = 0; i < size; i += LANES) {
        store_halves(halves + i, to_halves(load_some(key + i, size - i)));
        store_halves(values + i, to_halves(load_some(value + i, size - i)));
    }
    for (int i = 0; i < size; i += 8)
        UNROLLED_FOR (int j = 0; j < 8; j++) keys[(i + j) * LANES] = halves[i + j];
}

/* out[r][c] (+)= sum over k of rows[r][k] * halves[k * step + c * vector_step], in order of k. */
typedef struct {
    const float *const *rows;
    int first, depth; /* the range of k within each row */
    const uint16_t *halves;
    size_t step, vector_step;
    const uint8_t *ahead; /* as much memory as the halves take is fetched from here meanwhile */
    float *out;
    size_t out_stride;
    bool accumulate;
} half_product;

INLINE void half_tile(const half_product *p, int n_rows, int n_vectors) {
    vf32 sums[ATTENTION_QUERIES][ATTENTION_VECTORS];
    const float *rows[ATTENTION_QUERIES];
    UNROLLED_FOR (int r = 0; r < n_rows; r++) {
        rows[r] = p->rows[r] + p->first;
        UNROLLED_FOR (int c = 0; c < n_vectors; c++)
            sums[r][c] = p->accumulate ? load_floats(p->out + r * p->out_stride + c * LANES) : splat(0);
    }
    const uint16_t *halves = p->halves;
    const uint8_t *ahead = p->ahead;
    const size_t step = p->step, vector_step = p->vector_step;
    for (int k = 0, depth = p->depth; k < depth; k++, halves += step, ahead += n_vectors * sizeof(vhalf)) {
        vf32 vectors[ATTENTION_VECTORS];
        UNROLLED_FOR (int i = 0; i < n_vectors * (int)sizeof(vhalf); i += 64) __builtin_prefetch(ahead + i);
        UNROLLED_FOR (int c = 0; c < n_vectors; c++) vectors[c] = widen(load_halves(halves + c * vector_step));
        UNROLLED_FOR (int r = 0; r < n_rows; r++)
            UNROLLED_FOR (int c = 0; c < n_vectors; c++) sums[r][c] = fused(splat(rows[r][k]), vectors[c], sums[r][c]);
    }
    float *out = p->out;
    const size_t out_stride = p->out_stride;
    UNROLLED_FOR (int r = 0; r < n_rows; r++)
        UNROLLED_FOR (int c = 0; c < n_vectors; c++) store_floats(out + r * out_stride + c * LANES, sums[r][c]);
}

INLINE void half_tile_of_rows(const half_product *p, int n_rows, int n_vectors) {
    if (n_vectors == ATTENTION_VECTORS) return half_tile(p, n_rows, ATTENTION_VECTORS);
    if (n_vectors == 3 && ATTENTION_VECTORS > 3) return half_tile(p, n_rows, 3);
    if (n_vectors == 2 && ATTENTION_VECTORS > 2) return half_tile(p, n_rows, 2);
    half_tile(p, n_rows, 1);
}

static void multiply_halves(half_product p, int n_rows, int n_vectors) {
    _Static_assert(ATTENTION_QUERIES == 6, "one case for each height");
    for (; n_vectors > 0; n_vectors -= ATTENTION_VECTORS) {
        int width = MIN(n_vectors, ATTENTION_VECTORS);
        switch (n_rows) {
            case 1:
                half_tile_of_rows(&p, 1, width);
                break;
            case 2:
                half_tile_of_rows(&p, 2, width);
                break;
            case 3:
                half_tile_of_rows(&p, 3, width);
                break;
            case 4:
                half_tile_of_rows(&p, 4, width);
                break;
            case 5:
                half_tile_of_rows(&p, 5, width);
                break;
            default:
                half_tile_of_rows(&p, 6, width);
        }
        p.halves += ATTENTION_VECTORS * p.vector_step;
        p.ahead += ATTENTION_VECTORS * sizeof(vhalf) * (size_t)p.depth;
        p.out += ATTENTION_VECTORS * LANES;
    }
}

INLINE const uint8_t *keys_at(const query_group *g, int position) { return g->pages[position / PAGE] + g->head_offset; }
INLINE const uint8_t *values_at(const query_group *g, int position) {
    return keys_at(g, position) + key_bytes(g->head_size);
}

/* The partial results of `count` queries, which all reach into the span that begins at `start`. */
static void attend_tile(const query_group *g, int first, int count, int start, float *partials, size_t stride) {
    const int size = g->head_size, context = g->positions[g->count - 1] + 1;
    const int end = MIN(start + SPAN_POSITIONS, g->positions[first + count - 1] + 1);
    _Alignas(VECTOR_BYTES) float weights[ATTENTION_QUERIES][SPAN_POSITIONS];
    const float *weight_rows[ATTENTION_QUERIES];

    for (int at = start; at < end; at += PAGE) {
        half_product scores = {g->queries + first,
                               0,
                               size,
                               (const uint16_t *)keys_at(g, at),
                               LANES,
                               (size_t)size * LANES,
                               at + PAGE < end ? keys_at(g, at + PAGE) : values_at(g, start),
                               &weights[0][at - start],
                               SPAN_POSITIONS,
                               false};
        multiply_halves(scores, count, CEIL_DIV(MIN(PAGE, end - at), LANES));
    }
    for (int q = 0; q < count; q++) {
        int visible = MIN(end, g->positions[first + q] + 1) - start;
        float *totals = partials + q * stride + padded(size);
        totals[1] = exponentiate(weights[q], visible, &totals[0]);
        /* Later positions add exact zeros, so a query's result does not depend on its neighbours. */
        for (int i = ROUND_UP(visible, LANES); i < end - start; i += LANES) store_floats(weights[q] + i, splat(0));
        weight_rows[q] = weights[q];
    }
    for (int at = start; at < end; at += PAGE) {
        const uint8_t *next = at + PAGE < end       ? values_at(g, at + PAGE)
                              : at + PAGE < context ? keys_at(g, at + PAGE)
                                                    : values_at(g, at);
        half_product sums = {weight_rows,
                             at - start,
                             MIN(PAGE, end - at),
                             (const uint16_t *)values_at(g, at),
                             (size_t)padded(size),
                             LANES,
                             next,
                             partials,
                             stride,
                             at > start};
        multiply_halves(sums, count, padded(size) / LANES);
    }
}

static void merge(float *total, const float *partial, int size) {
    const int width = padded(size);
    float peak = MAX(total[width], partial[width]);
    vf32 factors = exponential((vf32){total[width] - peak, partial[width] - peak});
    for (int i = 0; i < width; i += LANES)
        store_floats(total + i,
                     fused(load_floats(partial + i), splat(factors[1]), load_floats(total + i) * factors[0]));
    total[width + 1] = total[width + 1] * factors[0] + partial[width + 1] * factors[1];
    total[width] = peak;
}

static void write_output(const float *total, int size, float *out) {
    float inverse = 1 / total[padded(size) + 1];
    for (int i = 0; i < size; i += LANES) store_some(out + i, load_floats(total + i) * inverse, size - i);
}

static int first_query_reaching(const query_group *g, int position) {
    int first = 0;
    while (g->positions[first] < position) first++;
    return first;
}

void TIERED(attend_span)(const query_group *g, int32_t span, float *partials) {
    const size_t stride = TIERED(partial_floats)(g->head_size);
    for (int q = first_query_reaching(g, span * SPAN_POSITIONS); q < g->count; q += ATTENTION_QUERIES)
        attend_tile(g, q, MIN(ATTENTION_QUERIES, g->count - q), span * SPAN_POSITIONS, partials + q * stride, stride);
}

void TIERED(merge_spans)(const query_group *g, const float *partials) {
    const size_t stride = TIERED(partial_floats)(g->head_size);
    _Alignas(VECTOR_BYTES) float total[MAX_PARTIAL];
    for (int q = 0; q < g->count; q++) {
        memcpy(total, partials + q * stride, stride * sizeof(float));
        for (int span = 1; span <= g->positions[q] / SPAN_POSITIONS; span++)
            merge(total, partials + (size_t)(span * g->count + q) * stride, g->head_size);
        write_output(total, g->head_size, g->outputs[q]);
    }
}

void TIERED(attend)(const query_group *g) {
    const size_t stride = TIERED(partial_floats)(g->head_size);
    _Alignas(VECTOR_BYTES) float totals[GROUP_QUERIES * MAX_PARTIAL], partials[ATTENTION_QUERIES * MAX_PARTIAL];
    TIERED(attend_span)(g, 0, totals);
    for (int start = SPAN_POSITIONS; start <= g->positions[g->count - 1]; start += SPAN_POSITIONS) {
        for (int q = first_query_reaching(g, start); q < g->count; q += ATTENTION_QUERIES) {
            int count = MIN(ATTENTION_QUERIES, g->count - q);
            attend_tile(g, q, count, start, partials, stride);
            for (int i = 0; i < count; i++) merge(totals + (q + i) * stride, partials + i * stride, g->head_size);
        }
    }
    for (int q = 0; q < g->count; q++) write_output(totals + q * stride, g->head_size, g->outputs[q]);
}
