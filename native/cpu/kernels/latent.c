/* Attention of many heads to keys that they all share, and which are their own values.
 *
 * A span of keys is widened once. For the scores a lane is a head, so that the softmax sums nothing across lanes; for
 * the values a lane is a channel. Both are the same small product. */
#include <math.h>

#include "tier.h"

enum {
    SCORE_KEYS = ATTENTION_QUERIES * ATTENTION_VECTORS / 2, /* by two vectors of heads */
    VALUE_HEADS = 4,                                        /* by ATTENTION_VECTORS of channels */
    HEAD_PAIR = 2 * LANES
};

/* out[r][c] = factors[r] * out[r][c] + the sum over k of scalars[r][k] * vectors[k][c], in order of k.
 * Without factors the sum starts from zero. */
typedef struct {
    int rows, width; /* constants, as are the steps */
    int row_step, scalar_step, vector_step, out_step;
} tile_shape;

INLINE void latent_tile(tile_shape t, const float *scalars, const float *vectors, int depth, const float *factors,
                        float *out) {
    vf32 sums[SCORE_KEYS][ATTENTION_VECTORS];
    UNROLLED_FOR (int r = 0; r < t.rows; r++)
        UNROLLED_FOR (int c = 0; c < t.width; c++)
            sums[r][c] = factors ? load_floats(out + r * t.out_step + c * LANES) * factors[r] : splat(0);
    for (; depth; depth--, scalars += t.scalar_step, vectors += t.vector_step) {
        vf32 loaded[ATTENTION_VECTORS];
        UNROLLED_FOR (int c = 0; c < t.width; c++) loaded[c] = load_floats(vectors + c * LANES);
        UNROLLED_FOR (int r = 0; r < t.rows; r++)
            UNROLLED_FOR (int c = 0; c < t.width; c++)
                sums[r][c] = fused(splat(scalars[r * t.row_step]), loaded[c], sums[r][c]);
    }
    UNROLLED_FOR (int r = 0; r < t.rows; r++)
        UNROLLED_FOR (int c = 0; c < t.width; c++) store_floats(out + r * t.out_step + c * LANES, sums[r][c]);
}

/* The columns of each pair of vectors of heads lie together. */
static void transpose_queries(const latent_group *g, latent_scratch *s) {
    for (int head = g->n_heads; head % LANES; head++) memset(s->queries[head], 0, (size_t)g->size * sizeof(float));
    for (int head = 0; head < g->n_heads; head += LANES) {
        row_set rows = {.stride = sizeof s->queries[0], .three_strides = 3 * sizeof s->queries[0]};
        for (int i = 0; i < LANES / 4; i++) rows.fours[i] = (const uint8_t *)s->queries[head + 4 * i];
        float *out = s->columns + head / HEAD_PAIR * HEAD_PAIR * g->size + head % HEAD_PAIR;
        for (int channel = 0; channel < g->size; channel += TRANSPOSED_WORDS) {
            vu32 words[TRANSPOSED_WORDS];
            transpose_words(&rows, 4 * channel, TRANSPOSED_WORDS, words);
            UNROLLED_FOR (int i = 0; i < TRANSPOSED_WORDS; i++)
                store_floats(out + (channel + i) * HEAD_PAIR, (vf32)words[i] * g->scale);
        }
    }
}

static void widen_keys(const latent_group *g, int first, int count, latent_scratch *s) {
    for (int i = 0, size = g->size; i < count; i++) {
        if (first + i < g->n_recent) {
            memcpy(s->keys[i], g->recent[first + i], (size_t)size * sizeof(float));
            continue;
        }
        const uint16_t *halves = listed_entry(&g->entries, first + i - g->n_recent);
        for (int at = 0; at < size; at += LANES) store_floats(s->keys[i] + at, widen(load_halves(halves + at)));
        if (first + i - g->n_recent >= g->kept) continue;
        head_transform turn = {.head_size = g->rotated, .rotated = g->rotated, .style = NORIA_ROPE_PAIRS, .scale = 1};
        TIERED(transform_head)(&turn, g->kept_turns, s->keys[i] + size - g->rotated);
    }
}

/* Asks for the entries among these keys, which the next span will widen. */
static void prefetch_keys(const latent_group *g, int first, int count) {
    for (int i = MAX(first - g->n_recent, 0); i < MIN(first + count - g->n_recent, g->entries.count); i++) {
        const uint16_t *halves = listed_entry(&g->entries, i);
        for (int at = 0; at < g->size; at += 32) __builtin_prefetch(halves + at, 0, 2);
    }
}

static void score_span(const latent_group *g, int first, int count, latent_scratch *s) {
    widen_keys(g, first, count, s);
    for (int key = 0; key < count; key += SCORE_KEYS) {
        prefetch_keys(g, first + LATENT_SPAN + key, SCORE_KEYS);
        for (int head = 0; head < g->n_heads; head += HEAD_PAIR) {
            const float *columns = s->columns + head * g->size;
#define SCORE(keys_in_tile, width)                                                                                   \
    latent_tile((tile_shape){keys_in_tile, width, LATENT_STRIDE, 1, HEAD_PAIR, LATENT_HEADS}, s->keys[key], columns, \
                g->size, NULL, s->scores[key] + head)
            if (g->n_heads - head > LANES)
                SCORE(SCORE_KEYS, 2);
            else
                SCORE(SCORE_KEYS, 1);
#undef SCORE
        }
    }
}

/* Turns scores into weights, and gives the factors that bring the earlier spans' sums to the new peaks. */
static void weigh_span(const latent_group *g, int count, bool is_first, latent_scratch *s, latent_sums *sums,
                       float *factors) {
    for (int head = 0; head < g->n_heads; head += LANES) {
        vf32 before = load_floats(is_first ? s->scores[0] + head : sums->peaks + head), peak = before, total = {0};
        for (int key = 0; key < count; key++) peak = larger(peak, load_floats(s->scores[key] + head));
        for (int key = 0; key < count; key++) {
            vf32 weight = exponential(load_floats(s->scores[key] + head) - peak);
            store_floats(s->scores[key] + head, weight);
            total += weight;
        }
        vf32 factor = exponential(before - peak);
        store_floats(factors + head, factor);
        store_floats(sums->peaks + head, peak);
        store_floats(sums->totals + head, is_first ? total : fused(load_floats(sums->totals + head), factor, total));
    }
}

static void add_values(const latent_group *g, int count, const float *factors, latent_scratch *s, latent_sums *sums) {
    for (int channel = 0; channel < g->value_size;) {
        int width = g->value_size - channel >= ATTENTION_VECTORS * LANES ? ATTENTION_VECTORS : 1;
        for (int head = 0; head < g->n_heads; head += VALUE_HEADS) {
#define ADD(vectors)                                                                               \
    latent_tile((tile_shape){VALUE_HEADS, vectors, 1, LATENT_HEADS, LATENT_STRIDE, LATENT_STRIDE}, \
                s->scores[0] + head, s->keys[0] + channel, count, factors ? factors + head : NULL, \
                sums->values[head] + channel)
            if (width > 1)
                ADD(ATTENTION_VECTORS);
            else
                ADD(1);
#undef ADD
        }
        channel += width * LANES;
    }
}

static void merge_sums(const latent_group *g, latent_sums *sums, const latent_sums *later) {
    for (int head = 0; head < g->n_heads; head++) {
        float peak = MAX(sums->peaks[head], later->peaks[head]), *values = sums->values[head];
        vf32 factors = exponential((vf32){sums->peaks[head] - peak, later->peaks[head] - peak});
        for (int i = 0; i < g->value_size; i += LANES)
            store_floats(values + i, fused(load_floats(later->values[head] + i), splat(factors[1]),
                                           load_floats(values + i) * factors[0]));
        sums->totals[head] = sums->totals[head] * factors[0] + later->totals[head] * factors[1];
        sums->peaks[head] = peak;
    }
}

void TIERED(attend_latent)(const latent_group *g, int32_t first_chunk, int32_t end_chunk, latent_scratch *s,
                           latent_sums *out) {
    const int n_keys = g->n_recent + g->entries.count, chunk_keys = latent_chunk_keys(n_keys);
    if (first_chunk * chunk_keys >= n_keys) return;
    transpose_queries(g, s);
    for (int chunk = first_chunk; chunk < end_chunk && chunk * chunk_keys < n_keys; chunk++) {
        latent_sums *sums = chunk == first_chunk ? out : &s->chunk;
        const int start = chunk * chunk_keys, end = MIN(start + chunk_keys, n_keys);
        for (int first = start; first < end; first += LATENT_SPAN) {
            float factors[LATENT_HEADS];
            int count = MIN(LATENT_SPAN, end - first);
            score_span(g, first, count, s);
            weigh_span(g, count, first == start, s, sums, factors);
            add_values(g, count, first == start ? NULL : factors, s, sums);
        }
        if (sums != out) merge_sums(g, out, sums);
    }
}

void TIERED(finish_latent)(const latent_group *g, latent_sums *sums, int32_t count, const float *sinks, float *out) {
    for (int i = 1; i < count; i++) merge_sums(g, sums, sums + i);
    for (int head = 0; head < g->n_heads; head++, out += g->value_size) {
        float inverse = 1 / (sums->totals[head] + (sinks ? expf(sinks[head] - sums->peaks[head]) : 0));
        for (int i = 0; i < g->value_size; i += LANES)
            store_floats(out + i, load_floats(sums->values[head] + i) * inverse);
    }
}

void TIERED(score_entries)(const latent_group *g, const float *head_weights, int32_t first, int32_t end,
                           latent_scratch *s, float *merits) {
    transpose_queries(g, s);
    for (; first < end; first += LATENT_SPAN) {
        int count = MIN(LATENT_SPAN, end - first);
        score_span(g, first, count, s);
        for (int key = 0; key < count; key++) {
            vf32 sum = {0};
            for (int head = 0; head < g->n_heads; head += LANES)
                sum = fused(larger(splat(0), load_floats(s->scores[key] + head)),
                            load_some(head_weights + head, g->n_heads - head), sum);
            merits[first + key] += sum_lanes(sum);
        }
    }
}
