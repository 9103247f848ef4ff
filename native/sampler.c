/* Sampling without sorting the vocabulary. Vector scans skip every block of logits that holds no
 * candidate, and the few candidates are cut down by selection. */
#include <math.h>
#include <string.h>

#include "error.h"

/* Four lanes are what every processor's baseline has, so the results are the same on all tiers. */
typedef float floats __attribute__((vector_size(16)));
typedef int32_t ints __attribute__((vector_size(16)));
typedef uint64_t halves __attribute__((vector_size(16)));

enum { LANES = 4, BLOCK = 32 };

static inline floats load(const float *values) {
    floats vector;
    memcpy(&vector, values, sizeof vector);
    return vector;
}

static inline int32_t block_end(int32_t start, int32_t n) { return n - start < BLOCK ? n : start + BLOCK; }

/* A whole block at `start`; the last one is copied to `spare` and filled up with impossible tokens. */
static inline const float *block_at(const float *logits, int32_t start, int32_t n, float spare[BLOCK]) {
    if (n - start >= BLOCK) return logits + start;
    for (int i = 0; i < BLOCK; i++) spare[i] = i < n - start ? logits[start + i] : -INFINITY;
    return spare;
}

/* The start of the first block from `start` on that may hold a NaN or a value above `floor`. */
static inline int32_t next_block_above(const float *logits, int32_t start, int32_t n, float floor) {
    for (; n - start >= BLOCK; start += BLOCK) {
        ints below = load(logits + start) <= floor;
#pragma GCC unroll 8
        for (int i = LANES; i < BLOCK; i += LANES) below &= load(logits + start + i) <= floor;
        if (~(((halves)below)[0] & ((halves)below)[1])) break;
    }
    return start;
}

/* ---- Exponentials ---- */

/* exp(x) for x from -87 to 0, within 2e-7: 2^k times a Taylor polynomial of the remainder. */
static inline floats exponential(floats x) {
    const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    floats shifted = x * (float)M_LOG2E + rounder, k = shifted - rounder;
    floats r = x - k * ln2_high - k * ln2_low, square = r * r;
    floats high = (1.0f / 24 + r * (1.0f / 120)) + square * (1.0f / 720 + r * (1.0f / 5040));
    floats polynomial = 1.0f + (r + square * ((0.5f + r * (1.0f / 6)) + square * high));
    typedef uint32_t bits __attribute__((vector_size(16)));
    return (floats)((bits)polynomial + ((bits)shifted << 23));
}

typedef struct {
    double mass, moment; /* the sums of exp(x) and of x exp(x) */
} sums;

/* Over one block, with x = (logit - largest) * scale. */
static inline sums block_sums(const float *block, float largest, float scale) {
    floats mass = {0}, moment = {0};
#pragma GCC unroll 4
    for (int i = 0; i < BLOCK; i += LANES) {
        floats x = (load(block + i) - largest) * scale;
        ints counts = x > -86.0f;
        x = (floats)((ints)x & counts);
        floats weight = (floats)((ints)exponential(x) & counts);
        mass += weight;
        moment += x * weight;
    }
    return (sums){(mass[0] + mass[1]) + (mass[2] + mass[3]), (moment[0] + moment[1]) + (moment[2] + moment[3])};
}

static inline sums all_sums(const float *logits, int32_t n, float largest, float scale) {
    sums total = {0};
    float spare[BLOCK];
    for (int32_t start = 0; start < n; start += BLOCK) {
        sums block = block_sums(block_at(logits, start, n, spare), largest, scale);
        total.mass += block.mass;
        total.moment += block.moment;
    }
    return total;
}

static inline float weight_of(float logit, float largest, float scale) { return expf((logit - largest) * scale); }

static double mass_of(const noria_score *scores, int32_t n, float largest, float scale) {
    double mass = 0;
    for (int32_t i = 0; i < n; i++) mass += weight_of(scores[i].value, largest, scale);
    return mass;
}

/* ---- Selection ---- */

static inline bool outranks(noria_score a, noria_score b) {
    return a.value > b.value || (a.value == b.value && a.token < b.token);
}

static inline void swap(noria_score *a, noria_score *b) {
    noria_score first = *a;
    *a = *b;
    *b = first;
}

/* Puts `score` in place of the root of a heap whose root is its worst. */
static void replace_worst(noria_score *heap, int32_t n, int32_t root, noria_score score) {
    for (int32_t child; root < n / 2; root = child) {
        child = 2 * root + 1;
        child += child + 1 < n && outranks(heap[child], heap[child + 1]);
        if (!outranks(score, heap[child])) break;
        heap[root] = heap[child];
    }
    heap[root] = score;
}

/* The k best, best first, for k from 1 to n. False if any logit is NaN. */
static bool select_best(const float *logits, int32_t n, int32_t k, noria_score *best) {
    bool clean = true;
    for (int32_t token = k - 1; token >= 0; token--) {
        clean &= !isnan(logits[token]);
        replace_worst(best, k, token, (noria_score){token, logits[token]});
    }
    for (int32_t token = k; (token = next_block_above(logits, token, n, best->value)) < n;) {
        for (int32_t end = block_end(token, n); token < end; token++) {
            if (logits[token] <= best->value) continue;
            clean &= !isnan(logits[token]);
            replace_worst(best, k, 0, (noria_score){token, logits[token]});
        }
    }
    for (int32_t left = k - 1; left > 0; left--) {
        noria_score last = best[left];
        best[left] = best[0];
        replace_worst(best, left, 0, last);
    }
    return clean;
}

/* The possible tokens whose logit is at least `cutoff`, in their own order. */
static int32_t gather(const float *logits, int32_t n, float cutoff, noria_score *out) {
    const float floor = nextafterf(cutoff, -INFINITY);
    int32_t count = 0;
    for (int32_t token = 0; (token = next_block_above(logits, token, n, floor)) < n;) {
        for (int32_t end = block_end(token, n); token < end; token++) {
            out[count] = (noria_score){token, logits[token]};
            count += logits[token] > floor;
        }
    }
    return count;
}

static uint64_t mix(uint64_t x) { /* SplitMix64 */
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* Moves to the front the fewest best scores that together weigh `wanted`, at least one, and counts them. */
static int32_t keep_nucleus(noria_score *scores, int32_t n, float largest, double wanted) {
    int32_t kept = 0; /* scores[kept..n) are undecided, and `wanted` is what they have yet to supply */
    while (n - kept > 1) {
        swap(&scores[kept + mix(kept + (uint64_t)n) % (n - kept)], &scores[n - 1]);
        int32_t split = kept;
        for (int32_t i = kept; i < n - 1; i++) {
            bool better = outranks(scores[i], scores[n - 1]);
            swap(&scores[i], &scores[split]);
            split += better;
        }
        swap(&scores[split], &scores[n - 1]);
        if (split == kept) split++;
        double mass = mass_of(scores + kept, split - kept, largest, 1);
        if (mass >= wanted) {
            n = split;
        } else {
            kept = split;
            wanted -= mass;
        }
    }
    return n;
}

/* ---- Biases and penalties ---- */

static bool is_penalized(const noria_sampling *sampling) {
    return sampling->repeat_last_n != 0 &&
           (sampling->repeat_penalty != 1 || sampling->frequency_penalty != 0 || sampling->presence_penalty != 0);
}

static inline bool is_token(int32_t token, int32_t n) { return token >= 0 && token < n; }

/* `tally` is indexed by token and needs no clearing: only the entries of recent tokens are used. */
static void penalize(float *logits, int32_t n, const noria_sampling *sampling, const int32_t *recent, int32_t n_recent,
                     noria_score *tally) {
    for (int32_t i = 0; i < n_recent; i++)
        if (is_token(recent[i], n)) tally[recent[i]].token = 0;
    for (int32_t i = 0; i < n_recent; i++)
        if (is_token(recent[i], n)) tally[recent[i]].token++;
    for (int32_t i = 0; i < n_recent; i++) {
        int32_t token = recent[i];
        if (!is_token(token, n) || tally[token].token == 0) continue;
        float logit = logits[token];
        logit = logit <= 0 ? logit * sampling->repeat_penalty : logit / sampling->repeat_penalty;
        logits[token] = logit - ((float)tally[token].token * sampling->frequency_penalty + sampling->presence_penalty);
        tally[token].token = 0;
    }
}

static void ban_repeats(float *logits, int32_t n, int32_t ngram, const int32_t *history, int32_t n_history) {
    const int32_t context = ngram - 1;
    for (int32_t next = context; next < n_history; next++) {
        int32_t same = 0;
        while (same < context && history[next - 1 - same] == history[n_history - 1 - same]) same++;
        if (same == context && is_token(history[next], n) && !isnan(logits[history[next]]))
            logits[history[next]] = -INFINITY;
    }
}

/* The logits as the filters see them: a copy in the second half of `scratch` if anything changes them. */
static const float *adjust(const float *logits, int32_t n, const noria_sampling *sampling, const int32_t *history,
                           int32_t n_history, noria_score *scratch) {
    if (sampling->n_biases == 0 && !is_penalized(sampling) && sampling->no_repeat_ngram <= 0) return logits;
    float *copy = memcpy(scratch + n, logits, n * sizeof *logits);
    for (int32_t i = 0; i < sampling->n_biases; i++)
        if (is_token(sampling->biases[i].token, n)) copy[sampling->biases[i].token] += sampling->biases[i].value;
    if (is_penalized(sampling)) {
        int32_t window = sampling->repeat_last_n;
        if (window < 0 || window > n_history) window = n_history;
        penalize(copy, n, sampling, history + n_history - window, window, scratch);
    }
    if (sampling->no_repeat_ngram > 0) ban_repeats(copy, n, sampling->no_repeat_ngram, history, n_history);
    return copy;
}

/* ---- Filters and the draw ---- */

/* Top-p and min-p over the k best, which are sorted. */
static int32_t filter_best(const noria_score *best, int32_t k, const noria_sampling *sampling) {
    const float largest = best->value, cutoff = largest + logf(sampling->min_p);
    double wanted = sampling->top_p < 1 ? sampling->top_p * mass_of(best, k, largest, 1) : INFINITY;
    int32_t kept = 0;
    do wanted -= weight_of(best[kept++].value, largest, 1);
    while (kept < k && wanted > 0 && best[kept].value >= cutoff);
    return kept;
}

/* Top-p and min-p over the whole vocabulary. The net widens until it holds the nucleus. */
static int32_t filter_all(const float *logits, int32_t n, float largest, const noria_sampling *sampling,
                          noria_score *out) {
    const float cutoff = largest + logf(sampling->min_p);
    if (sampling->top_p >= 1) return gather(logits, n, cutoff, out);
    const double wanted = sampling->top_p * all_sums(logits, n, largest, 1).mass;
    for (float depth = 4;; depth += depth / 2) {
        int32_t count = gather(logits, n, fmaxf(largest - depth, cutoff), out);
        if (mass_of(out, count, largest, 1) >= wanted) return keep_nucleus(out, count, largest, wanted);
        if (largest - depth <= cutoff || depth > 40) return count;
    }
}

/* Walks the scores until `target` is used up. Rounding can only end on the last possible one. */
static int32_t walk(const noria_score *scores, int32_t n, float largest, float scale, double target) {
    int32_t token = scores->token;
    for (int32_t i = 0; i < n && target >= 0; i++) {
        float weight = weight_of(scores[i].value, largest, scale);
        if (weight > 0) token = scores[i].token;
        target -= weight;
    }
    return token;
}

/* With no filter, only the block that the draw falls in is looked at token by token. */
static int32_t draw_unfiltered(const float *logits, int32_t n, noria_score best, float scale, double uniform,
                               noria_score *scratch) {
    double total = 0;
    float spare[BLOCK];
    for (int32_t start = 0; start < n; start += BLOCK)
        total += scratch[start].value = block_sums(block_at(logits, start, n, spare), best.value, scale).mass;
    double target = uniform * total;
    for (int32_t start = 0; start < n; start += BLOCK) {
        if (target < scratch[start].value) {
            int32_t count = gather(logits + start, block_end(start, n) - start, -INFINITY, scratch);
            return start + walk(scratch, count, best.value, scale, target);
        }
        target -= scratch[start].value;
    }
    return best.token;
}

noria_status noria_sample(const float *logits, int32_t n_logits, const noria_sampling *sampling, const int32_t *history,
                          int32_t n_history, noria_score *scratch, int32_t *token, noria_error *error) {
    if (n_logits <= 0) return fail(error, "there are no logits to sample from");
    const float *adjusted = adjust(logits, n_logits, sampling, history, n_history, scratch);
    const float scale = 1 / sampling->temperature;
    const bool greedy = !(sampling->temperature > 0) || isinf(scale);
    const bool top_k = !greedy && sampling->top_k > 0 && sampling->top_k < n_logits;

    bool clean = select_best(adjusted, n_logits, top_k ? sampling->top_k : 1, scratch);
    const noria_score best = scratch[0];
    if (!clean || logits[best.token] == INFINITY)
        return fail(error, "the model's logits hold NaN or infinity; its weights may be damaged");
    if (best.value == -INFINITY) return fail(error, "the sampling options rule out every token");
    *token = best.token;
    if (greedy || best.value == INFINITY) return NORIA_OK;

    const double uniform = (double)(mix(mix(sampling->seed) + (uint64_t)n_history) >> 11) * 0x1p-53;
    if (!top_k && sampling->top_p >= 1 && sampling->min_p <= 0) {
        *token = draw_unfiltered(adjusted, n_logits, best, scale, uniform, scratch);
        return NORIA_OK;
    }
    int32_t count = top_k ? filter_best(scratch, sampling->top_k, sampling)
                          : filter_all(adjusted, n_logits, best.value, sampling, scratch);
    *token = walk(scratch, count, best.value, scale, uniform * mass_of(scratch, count, best.value, scale));
    return NORIA_OK;
}

double noria_log_partition(const float *logits, int32_t n_logits, double *entropy) {
    noria_score best;
    bool finite = n_logits > 0 && select_best(logits, n_logits, 1, &best) && isfinite(best.value);
    sums total = finite ? all_sums(logits, n_logits, best.value, 1) : (sums){NAN, NAN};
    if (entropy) *entropy = log(total.mass) - total.moment / total.mass;
    return finite ? best.value + log(total.mass) : NAN;
}

noria_comparison noria_compare_logits(const float *first, const float *second, int32_t n_logits) {
    double partition = noria_log_partition(first, n_logits, NULL);
    double shift = noria_log_partition(second, n_logits, NULL) - partition;
    double divergence = 0, product = 0, first_squares = 0, second_squares = 0;
    for (int32_t i = 0; i < n_logits; i++) {
        double a = first[i], b = second[i];
        divergence += exp(a - partition) * (a - b + shift);
        product += a * b, first_squares += a * a, second_squares += b * b;
    }
    return (noria_comparison){divergence, product ? product / sqrt(first_squares * second_squares) : 0};
}

void noria_top_logits(const float *logits, int32_t n_logits, int32_t k, noria_score *out) {
    if (k > n_logits) k = n_logits;
    if (k > 0) select_best(logits, n_logits, k, out);
}
