/* The delta rule and the decaying sum. A lane is one value channel, so nothing is summed across lanes, and a token's
 * arithmetic is the same whether it is new or replayed, alone or in a prompt. */
#include "curves.h"
#include "tier.h"

/* A head's matrix is stored as strips of columns, each of which stays in the first-level cache while tokens pass. */
enum { STRIP_VECTORS = LANES == 16 ? 4 : 2, CACHE_LINE_FLOATS = 16 };

typedef struct {
    const delta_work *work;
    const slot_run *run;
    int32_t key_head, member, index, key_size, value_size;
} delta_head;

/* Heads lie in a slot, and are taken by a thread, key head by key head. */
INLINE delta_head head_of(const delta_work *work, const slot_run *run, int32_t order) {
    const noria_delta_rule *rule = &work->rule;
    const int32_t key_head = order / rule->members, member = order % rule->members;
    return (delta_head){
        work, run, key_head, member, value_head(rule, key_head, member), rule->key_size, rule->value_size};
}

/* With these, a token's update is: change = written - S^T read; S = decay S + key change^T; result = S^T query. */
typedef struct {
    float *query, *key, *decay, *read, *written, *result;
} delta_token;

INLINE delta_token token_at(const delta_head *h, float *prepared, int index) {
    float *keys = prepared + index * (4 * h->key_size + 2 * h->value_size), *values = keys + 4 * h->key_size;
    return (delta_token){keys,   keys + h->key_size,    keys + 2 * h->key_size, keys + 3 * h->key_size,
                         values, values + h->value_size};
}

INLINE const float *own(const delta_head *h, const delta_columns *columns, int32_t position) {
    return head_at(columns, h->run, h->key_head, h->member, position);
}

/* Returns what scales the result to length 1. */
INLINE float convolve(const delta_head *h, const delta_columns *columns, const float *all_taps, int32_t head,
                      int32_t size, int32_t position, float *out) {
    const int32_t tail = h->run->state.tail, count = MIN(position, tail) + 1;
    const float *taps = all_taps + ((size_t)(head + 1) * (tail + 1) - count) * size, *rows[DELTA_MOST_TAPS];
    for (int32_t i = 0; i < count; i++) rows[i] = own(h, columns, position - count + 1 + i);
    vf32 squares = {0};
    for (int32_t at = 0; at < size; at += LANES) {
        vf32 sum = {0};
        if (count == 4) {
            UNROLLED_FOR (int i = 0; i < 4; i++)
                sum = fused(load_floats(taps + i * size + at), load_floats(rows[i] + at), sum);
        } else {
            for (int32_t i = 0; i < count; i++)
                sum = fused(load_floats(taps + i * size + at), load_floats(rows[i] + at), sum);
        }
        store_floats(out + at, sum = silu(sum));
        squares = fused(sum, sum, squares);
    }
    return 1 / __builtin_sqrtf(sum_lanes(squares) + DELTA_LENGTH_EPSILON);
}

INLINE vf32 decay_of(vf32 input, vf32 bias, vf32 rate) { return exponential(rate * softplus(input + bias)); }

/* The gates of tokens that have one of each for the whole head. */
typedef struct {
    float decays[DELTA_TOKENS], erases[DELTA_TOKENS], writes[DELTA_TOKENS];
} head_gates;

static head_gates gates_of(const delta_head *h, int32_t first, int count) {
    const delta_work *w = h->work;
    head_gates g = {0};
    for (int i = 0; i < count; i++) {
        g.decays[i] = *own(h, &w->decays, first + i);
        g.erases[i] = *own(h, &w->erases, first + i);
        g.writes[i] = *own(h, &w->writes, first + i);
    }
    for (int i = 0; i < count; i += LANES) {
        store_floats(g.decays + i,
                     decay_of(load_floats(g.decays + i), splat(w->decay_biases[h->index]), splat(w->rates[h->index])));
        store_floats(g.erases + i, sigmoid(load_floats(g.erases + i)));
        store_floats(g.writes + i, sigmoid(load_floats(g.writes + i)));
    }
    return g;
}

INLINE void prepare_tokens(const delta_head *h, int32_t first, int count, bool per_channel, float *prepared) {
    const delta_work *w = h->work;
    const int32_t key_size = h->key_size;
    const head_gates gates = per_channel ? (head_gates){0} : gates_of(h, first, count);
    const float *rates = w->rates + h->key_head * key_size * per_channel,
                *biases = w->decay_biases + (rates - w->rates);
    for (int i = 0; i < count; i++) {
        const int32_t position = first + i;
        const delta_token t = token_at(h, prepared, i);
        float query_scale = convolve(h, &w->queries, w->query_taps, h->key_head, key_size, position, t.query);
        float key_scale = convolve(h, &w->keys, w->key_taps, h->key_head, key_size, position, t.key);
        convolve(h, &w->values, w->value_taps, h->index, h->value_size, position, t.written);
        query_scale /= __builtin_sqrtf((float)key_size);
        const float *decays = own(h, &w->decays, position), *erases = own(h, &w->erases, position);
        const float *writes = own(h, &w->writes, position);
        t.decay[0] = gates.decays[i];
        for (int32_t at = 0; at < key_size; at += LANES) {
            vf32 key = load_floats(t.key + at) * key_scale, weight = splat(gates.decays[i] * gates.erases[i]);
            if (per_channel) {
                vf32 decay = decay_of(load_floats(decays + at), load_floats(biases + at), load_floats(rates + at));
                store_floats(t.decay + at, decay);
                weight = decay * sigmoid(load_floats(erases + at));
            }
            store_floats(t.query + at, load_floats(t.query + at) * query_scale);
            store_floats(t.key + at, key);
            store_floats(t.read + at, key * weight);
        }
        for (int32_t at = 0; at < h->value_size; at += LANES) {
            vf32 gate = per_channel ? sigmoid(load_floats(writes + at)) : splat(gates.writes[i]);
            store_floats(t.written + at, load_floats(t.written + at) * gate);
        }
    }
}

INLINE void prefetch_floats(const float *values, int32_t count) {
    for (int32_t at = 0; at < count; at += CACHE_LINE_FLOATS) __builtin_prefetch(values + at, 0, 2);
}

/* A head's values lie a whole row apart, where the processor would not look for them. */
INLINE void prefetch_head(const delta_head *h, int32_t position) {
    if (position < h->run->position || position >= h->run->position + h->run->n_rows) return;
    const delta_work *w = h->work;
    prefetch_floats(own(h, &w->queries, position), h->key_size);
    prefetch_floats(own(h, &w->keys, position), h->key_size);
    prefetch_floats(own(h, &w->values, position), h->value_size);
    prefetch_floats(own(h, &w->gates, position), h->value_size);
    __builtin_prefetch(own(h, &w->decays, position), 0, 2);
    __builtin_prefetch(own(h, &w->erases, position), 0, 2);
}

/* Where the head's matrix is after a position's update: in the target slot once, and otherwise in scratch space. */
typedef struct {
    const float *source;
    float *target, *scratch;
} delta_places;

INLINE const float *matrix_before(const delta_head *h, const delta_places *p, int32_t position) {
    return position == h->run->settled_before ? p->source : position == h->run->settled_after ? p->target : p->scratch;
}

/* A sweep updates a strip for one token, and reads it for that token's result and the next one's change. */
typedef struct {
    delta_token token;
    const float *next_read, *from, *ahead;
    float *to;
    int32_t rows, column, ahead_stride;
} sweep;

INLINE void sweep_once(sweep s, vf32 *found, int vectors, bool per_channel, bool past_cache) {
    const delta_token t = s.token;
    vf32 change[STRIP_VECTORS], result[STRIP_VECTORS] = {0}, decay = splat(t.decay[0]);
    UNROLLED_FOR (int v = 0; v < vectors; v++)
        change[v] = load_floats(t.written + s.column + v * LANES) - found[v], found[v] = splat(0);
    for (int32_t row = 0, at = 0; row < s.rows; row++) {
        const vf32 key = splat(t.key[row]), query = splat(t.query[row]), next_read = splat(s.next_read[row]);
        if (per_channel) decay = splat(t.decay[row]);
        __builtin_prefetch(s.ahead + row * s.ahead_stride, 0, 2);
        UNROLLED_FOR (int v = 0; v < vectors; v++, at += LANES) {
            vf32 updated = fused(key, change[v], decay * load_floats(s.from + at));
            past_cache ? store_past_cache(s.to + at, updated) : store_floats(s.to + at, updated);
            result[v] = fused(updated, query, result[v]);
            found[v] = fused(updated, next_read, found[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < vectors; v++) store_floats(t.result + s.column + v * LANES, result[v]);
}

INLINE void sweep_strip(const delta_head *h, const delta_places *places, float *prepared, int32_t first, int count,
                        int32_t column, int vectors, bool per_channel) {
    const slot_run *run = h->run;
    const int32_t rows = h->key_size, width = vectors * LANES;
    const float *from = matrix_before(h, places, first) + column * rows, *read = token_at(h, prepared, 0).read;
    vf32 found[STRIP_VECTORS] = {0};
    for (int32_t row = 0; row < rows; row++) {
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            found[v] = fused(load_floats(from + row * width + v * LANES), splat(read[row]), found[v]);
    }
    const bool is_cold = first == run->settled_before; /* so the next strip is worth fetching meanwhile */
    for (int i = 0; i < count; i++) {
        const int32_t end = first + i + 1;
        const sweep s = {
            .token = token_at(h, prepared, i),
            .next_read = token_at(h, prepared, MIN(i + 1, count - 1)).read,
            .from = from,
            .ahead = is_cold ? places->source + (column + width + MIN(i, vectors - 1) * LANES) * rows : read,
            .to = (end == run->settled_after ? places->target : places->scratch) + column * rows,
            .rows = rows,
            .column = column,
            .ahead_stride = is_cold * LANES};
        if (column == 0) prefetch_head(h, first + i + DELTA_TOKENS);
        if (end == run->settled_after && end == run->position + run->n_rows && run->source != run->target)
            sweep_once(s, found, vectors, per_channel, true);
        else
            sweep_once(s, found, vectors, per_channel, false);
        from = s.to;
    }
}

static void finish_token(const delta_head *h, const float *result, int32_t position) {
    const delta_work *w = h->work;
    const float *gates = own(h, &w->gates, position);
    size_t row = (size_t)(h->run->first_row + position - h->run->position);
    float *out = w->output + (row * w->rule.key_heads * w->rule.members + h->index) * h->value_size;
    float factor = inverse_rms(result, h->value_size, w->rule.norm.epsilon);
    for (int32_t at = 0; at < h->value_size; at += LANES) {
        vf32 gate = load_floats(gates + at),
             normed = load_floats(result + at) * factor * load_floats(w->norm_weight + at);
        store_floats(out + at, normed * (w->rule.silu_gate ? silu(gate) : sigmoid(gate)));
    }
}

/* A step of a few tokens finds the taps and the ring cold, and would wait for each piece in turn. */
static void prefetch_start(delta_head head) {
    const delta_head *h = &head;
    const delta_work *w = h->work;
    const int32_t taps = h->run->state.tail + 1;
    for (int32_t position = MAX(h->run->settled_before - taps + 1, 0); position < h->run->position; position++) {
        prefetch_floats(own(h, &w->values, position), h->value_size);
        prefetch_floats(own(h, &w->decays, position), 1);
        if (h->member) continue;
        prefetch_floats(own(h, &w->queries, position), h->key_size);
        prefetch_floats(own(h, &w->keys, position), h->key_size);
    }
    prefetch_floats(w->value_taps + h->index * taps * h->value_size, taps * h->value_size);
    if (h->member) return;
    prefetch_floats(w->query_taps + h->key_head * taps * h->key_size, taps * h->key_size);
    prefetch_floats(w->key_taps + h->key_head * taps * h->key_size, taps * h->key_size);
}

INLINE void run_head(const delta_head *h, const delta_places *places, float *prepared, bool per_channel) {
    const slot_run *run = h->run;
    for (int32_t first = run->settled_before, end = run->position + run->n_rows; first < end; first += DELTA_TOKENS) {
        int count = MIN(end - first, DELTA_TOKENS);
        prepare_tokens(h, first, count, per_channel, prepared);
        int32_t column = 0;
        for (; column + STRIP_VECTORS * LANES <= h->value_size; column += STRIP_VECTORS * LANES)
            sweep_strip(h, places, prepared, first, count, column, STRIP_VECTORS, per_channel);
        for (; column < h->value_size; column += LANES)
            sweep_strip(h, places, prepared, first, count, column, 1, per_channel);
        for (int i = MAX(run->position - first, 0); i < count; i++)
            finish_token(h, token_at(h, prepared, i).result, first + i);
    }
}

void TIERED(delta_rule)(const delta_work *work, const slot_run *run, int32_t key_head, int32_t member, float *scratch) {
    const noria_delta_rule *rule = &work->rule;
    const int32_t order = key_head * rule->members + member;
    const delta_head head = head_of(work, run, order);
    if (order + 1 < rule->key_heads * rule->members) prefetch_start(head_of(work, run, order + 1));
    size_t size = (size_t)rule->key_size * rule->value_size, at = (size_t)order * size;
    delta_places places = {run->source + at, run->target + at, scratch};
    if (run->settled_before == 0) places.source = memset(scratch, 0, size * sizeof *scratch);
    if (run->settled_after == run->settled_before && settles(run))
        memcpy(places.target, places.source, size * sizeof *scratch);
    if (rule->per_channel)
        run_head(&head, &places, scratch + size, true);
    else
        run_head(&head, &places, scratch + size, false);
}

void TIERED(decaying_sum)(const slot_run *run, const float *decays, const float *input, float *output, int32_t width,
                          int32_t first, int32_t end) {
    for (int32_t at = first; at < end; at += LANES) {
        const int32_t left = end - at;
        vf32 decay = load_some(decays + at, left),
             sum = run->settled_before ? load_some(run->source + at, left) : splat(0);
        for (int32_t position = run->settled_before;; position++) {
            if (position == run->settled_after && settles(run)) store_some(run->target + at, sum, left);
            if (position == run->position + run->n_rows) break;
            bool is_new = position >= run->position;
            size_t row = (size_t)(run->first_row + position - run->position);
            const float *values = (is_new ? input + row * 3 * width : past_row(run, position)) + at;
            sum = fused(decay, sum, load_some(values, left) * load_some(values + width, left));
            if (is_new) store_some(output + row * width + at, sigmoid(load_some(values + 2 * width, left)) * sum, left);
        }
    }
}
