/* Causal attention over paged keys and values. */
#include "head_page.h"
#include "softmax.h"

enum { MAX_PARTIAL = NORIA_MAX_HEAD_SIZE + LANES, MAX_SCALES = NORIA_MAX_HEAD_SIZE / SCALED_VALUES * PAGE };

/* A partial result is the weighted sum of values, then the peak score and the sum of weights. */
size_t TIERED(partial_floats)(int32_t head_size) { return (size_t)padded(head_size) + LANES; }

typedef enum { HALVES, BYTE_KEYS, BYTE_VALUES } stored_as;

/* out[r][c] (+)= sum over k of rows[r][k] * stored[k * step + c * vector_step], in order of k. */
typedef struct {
    const float *const *rows;
    int first, depth; /* the range of k within each row */
    const uint8_t *stored;
    size_t step, vector_step; /* in values */
    const uint8_t *ahead;     /* as much memory as the stored values take is fetched from here meanwhile */
    float *out;
    size_t out_stride;
    bool accumulate;
    const float *scales; /* of bytes, from the first position on */
} page_product;

/* Of the `n_vectors` vectors from the `skipped`-th on. */
INLINE void product_tile(const page_product *p, stored_as kind, int skipped, int n_rows, int n_vectors) {
    const size_t width = kind == HALVES ? sizeof(uint16_t) : 1, out_stride = p->out_stride;
    const size_t step = p->step * width, vector_step = p->vector_step * width;
    float *out = p->out + skipped * LANES;
    vf32 sums[ATTENTION_QUERIES][ATTENTION_VECTORS];
    const float *rows[ATTENTION_QUERIES];
    UNROLLED_FOR (int r = 0; r < n_rows; r++) {
        rows[r] = p->rows[r] + p->first;
        UNROLLED_FOR (int c = 0; c < n_vectors; c++)
            sums[r][c] = p->accumulate ? load_floats(out + r * out_stride + c * LANES) : splat(0);
    }
    const int depth = p->depth;
    const uint8_t *stored = p->stored + skipped * vector_step, *ahead = p->ahead + skipped * LANES * width * depth;
    const float *scales = kind == HALVES      ? NULL
                          : kind == BYTE_KEYS ? p->scales + skipped * LANES
                                              : p->scales + skipped * LANES / SCALED_VALUES * PAGE;
    for (int k = 0; k < depth; k++, stored += step, ahead += n_vectors * LANES * width) {
        vf32 vectors[ATTENTION_VECTORS];
        UNROLLED_FOR (int i = 0; i < n_vectors * LANES * (int)width; i += 64) __builtin_prefetch(ahead + i);
        UNROLLED_FOR (int c = 0; c < n_vectors; c++) {
            const uint8_t *at = stored + c * vector_step;
            vectors[c] = kind == HALVES ? widen(load_halves(at)) : to_floats(load_signed_bytes(at));
            if (kind == BYTE_KEYS) vectors[c] *= load_floats(scales + (unsigned)k / SCALED_VALUES * PAGE + c * LANES);
            if (kind == BYTE_VALUES) vectors[c] *= scales[c * LANES / SCALED_VALUES * PAGE + k];
        }
        UNROLLED_FOR (int r = 0; r < n_rows; r++)
            UNROLLED_FOR (int c = 0; c < n_vectors; c++) sums[r][c] = fused(splat(rows[r][k]), vectors[c], sums[r][c]);
    }
    UNROLLED_FOR (int r = 0; r < n_rows; r++)
        UNROLLED_FOR (int c = 0; c < n_vectors; c++) store_floats(out + r * out_stride + c * LANES, sums[r][c]);
}

INLINE void product_of_rows(const page_product *p, stored_as kind, int n_rows, int n_vectors) {
    int done = 0;
    for (; done + ATTENTION_VECTORS <= n_vectors; done += ATTENTION_VECTORS)
        product_tile(p, kind, done, n_rows, ATTENTION_VECTORS);
    if (ATTENTION_VECTORS > 3 && n_vectors - done == 3) product_tile(p, kind, done, n_rows, 3);
    if (ATTENTION_VECTORS > 2 && n_vectors - done == 2) product_tile(p, kind, done, n_rows, 2);
    if (n_vectors - done == 1) product_tile(p, kind, done, n_rows, 1);
}

INLINE void product_of_kind(const page_product *p, stored_as kind, int n_rows, int n_vectors) {
    _Static_assert(ATTENTION_QUERIES == 6, "one case for each height");
    if (n_rows == 1) return product_of_rows(p, kind, 1, n_vectors);
    if (n_rows == 2) return product_of_rows(p, kind, 2, n_vectors);
    if (n_rows == 3) return product_of_rows(p, kind, 3, n_vectors);
    if (n_rows == 4) return product_of_rows(p, kind, 4, n_vectors);
    if (n_rows == 5) return product_of_rows(p, kind, 5, n_vectors);
    product_of_rows(p, kind, 6, n_vectors);
}

/* `stored` comes as the start of a page's keys or values, of which the positions from `slot` on take part. */
static void multiply_page(page_product p, stored_as kind, int size, int slot, size_t slot_step, int n_rows,
                          int n_vectors) {
    if (kind == HALVES) {
        p.stored += slot * slot_step * sizeof(uint16_t);
        return product_of_kind(&p, HALVES, n_rows, n_vectors);
    }
    _Alignas(VECTOR_BYTES) float scales[MAX_SCALES];
    for (size_t i = 0; i < scale_bytes(size); i += sizeof(vhalf)) {
        __builtin_prefetch(p.ahead + i);
        store_floats(scales + i / sizeof(uint16_t), widen(load_halves(p.stored + i)));
    }
    p.stored += scale_bytes(size) + slot * slot_step, p.ahead += scale_bytes(size), p.scales = scales + slot;
    if (kind == BYTE_KEYS) return product_of_kind(&p, BYTE_KEYS, n_rows, n_vectors);
    product_of_kind(&p, BYTE_VALUES, n_rows, n_vectors);
}

INLINE const uint8_t *keys_at(const query_group *g, int position) { return g->pages[position / PAGE] + g->head_offset; }
INLINE const uint8_t *values_at(const query_group *g, int position) {
    return keys_at(g, position) + key_bytes(g->format);
}
INLINE int next_page(int position) { return position / PAGE * PAGE + PAGE; }
INLINE int oldest_seen(const query_group *g, int query) { return first_visible(g->positions[query], g->window); }

static void cap_scores(float *scores, int count, float cap) {
    for (int i = 0; i < count; i += LANES)
        store_floats(scores + i, cap - 2 * cap / (1 + exponential(load_floats(scores + i) * (2 / cap))));
}

/* Turns the `count` scores of a tile into one query's weights. It sees those from `from` up to `to`. The others
 * become exact zeros, so that its result does not depend on its neighbours. */
static void weigh(float *scores, int from, int to, int count, float cap, float *totals) {
    const int aligned = from / LANES * LANES;
    if (cap) cap_scores(scores + aligned, to - aligned, cap);
    for (int i = 0; i < aligned; i += LANES) store_floats(scores + i, splat(0));
    if (from > aligned)
        store_floats(scores + aligned,
                     select_floats(lane_indexes() < from - aligned, splat(-INFINITY), load_floats(scores + aligned)));
    totals[1] = exponentiate(scores + aligned, to - aligned, &totals[0]);
    for (int i = ROUND_UP(to, LANES); i < count; i += LANES) store_floats(scores + i, splat(0));
}

/* The partial results of `count` queries, which all reach into this span. */
static void attend_tile(const query_group *g, int first, int count, int span, float *partials, size_t stride) {
    const int size = g->format.size, context = g->positions[g->count - 1] + 1;
    const int start = MAX(span * SPAN_POSITIONS, oldest_seen(g, first) / LANES * LANES);
    const int end = MIN((span + 1) * SPAN_POSITIONS, g->positions[first + count - 1] + 1);
    _Alignas(VECTOR_BYTES) float weights[ATTENTION_QUERIES][SPAN_POSITIONS];
    const float *weight_rows[ATTENTION_QUERIES];

    for (int at = start, next; at < end; at = next) {
        next = next_page(at);
        page_product scores = {.rows = (at < g->kept ? g->kept_queries : g->queries) + first,
                               .depth = size,
                               .stored = keys_at(g, at),
                               .step = LANES,
                               .vector_step = (size_t)size * LANES,
                               .ahead = next < end ? keys_at(g, next) : values_at(g, start),
                               .out = &weights[0][at - start],
                               .out_stride = SPAN_POSITIONS};
        multiply_page(scores, g->format.byte_keys ? BYTE_KEYS : HALVES, size, at % PAGE, (size_t)size, count,
                      CEIL_DIV(MIN(next, end) - at, LANES));
    }
    for (int q = 0; q < count; q++) {
        weigh(weights[q], MAX(0, oldest_seen(g, first + q) - start), MIN(end, g->positions[first + q] + 1) - start,
              end - start, g->score_cap, partials + q * stride + padded(size));
        weight_rows[q] = weights[q];
    }
    for (int at = start, next; at < end; at = next) {
        next = next_page(at);
        page_product sums = {.rows = weight_rows,
                             .first = at - start,
                             .depth = MIN(next, end) - at,
                             .stored = values_at(g, at),
                             .step = (size_t)padded(size),
                             .vector_step = LANES,
                             .ahead = next < end       ? values_at(g, next)
                                      : next < context ? keys_at(g, next)
                                                       : values_at(g, at),
                             .out = partials,
                             .out_stride = stride,
                             .accumulate = at > start};
        multiply_page(sums, g->format.byte_values ? BYTE_VALUES : HALVES, size, at % PAGE, sums.step, count,
                      padded(size) / LANES);
    }
}

/* A sink is a partial result with no values. */
static void begin_total(float *total, float sink, int size) {
    for (int i = 0; i < size; i += LANES) store_floats(total + i, splat(0));
    total[padded(size)] = sink, total[padded(size) + 1] = 1;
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

/* The queries that see any of a span are consecutive. */
static void queries_in_span(const query_group *g, int span, int *first, int *end) {
    for (*first = 0; g->positions[*first] < span * SPAN_POSITIONS;) ++*first;
    for (*end = g->count; *end > *first && oldest_seen(g, *end - 1) >= (span + 1) * SPAN_POSITIONS;) --*end;
}

void TIERED(attend_span)(const query_group *g, int32_t span, float *partials) {
    const size_t stride = TIERED(partial_floats)(g->format.size);
    int q, end;
    for (queries_in_span(g, span, &q, &end); q < end; q += ATTENTION_QUERIES)
        attend_tile(g, q, MIN(ATTENTION_QUERIES, end - q), span, partials + q * stride, stride);
}

void TIERED(merge_spans)(const query_group *g, const float *partials) {
    const int size = g->format.size, first_span = oldest_seen(g, 0) / SPAN_POSITIONS;
    const size_t stride = TIERED(partial_floats)(size);
    _Alignas(VECTOR_BYTES) float total[MAX_PARTIAL];
    for (int q = 0; q < g->count; q++) {
        begin_total(total, g->sinks[q], size);
        for (int span = oldest_seen(g, q) / SPAN_POSITIONS; span <= g->positions[q] / SPAN_POSITIONS; span++)
            merge(total, partials + (size_t)((span - first_span) * g->count + q) * stride, size);
        write_output(total, size, g->outputs[q]);
    }
}

void TIERED(attend)(const query_group *g) {
    const int size = g->format.size;
    const size_t stride = TIERED(partial_floats)(size);
    _Alignas(VECTOR_BYTES) float totals[GROUP_QUERIES * MAX_PARTIAL], partials[ATTENTION_QUERIES * MAX_PARTIAL];
    for (int q = 0; q < g->count; q++) begin_total(totals + q * stride, g->sinks[q], size);
    for (int span = oldest_seen(g, 0) / SPAN_POSITIONS; span <= g->positions[g->count - 1] / SPAN_POSITIONS; span++) {
        int q, end;
        for (queries_in_span(g, span, &q, &end); q < end; q += ATTENTION_QUERIES) {
            int count = MIN(ATTENTION_QUERIES, end - q);
            attend_tile(g, q, count, span, partials, stride);
            for (int i = 0; i < count; i++) merge(totals + (q + i) * stride, partials + i * stride, size);
        }
    }
    for (int q = 0; q < g->count; q++) write_output(totals + q * stride, size, g->outputs[q]);
}
