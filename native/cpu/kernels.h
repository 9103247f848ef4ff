/* What one instruction set provides. kernels/ is compiled once per tier to fill this table.
 * Within a tier, a result never depends on how work is cut into calls or on a matrix's layout. */
#ifndef NORIA_KERNELS_H
#define NORIA_KERNELS_H

#include <stddef.h>

#include "delta_rule.h"
#include "latent_kernels.h"
#include "streams.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* Rows are in the file's layout, or `packed`: panels of `panel_rows` rows, interleaved word by word. */
typedef struct {
    const uint8_t *data;
    uint32_t type;
    int32_t columns, rows;
    bool packed;
} matrix;

typedef struct {
    const float *weight; /* NULL for no normalisation */
    float epsilon;
} rms_norm;

/* factor * weights * input + bias, where the inputs were prepared for the weights' type. */
typedef struct {
    matrix weights;
    const uint8_t *inputs;
    size_t input_stride;
    const float *bias, *factor; /* either may be NULL */
} projection;

/* For each token t: output[output_rows[t]] (+)= scale * shares[t] * y(inputs[input_rows[t]]), where y
 * is parts[0], or gate(parts[0], parts[1]). A NULL row list stands for t, and NULL shares for 1. */
typedef struct {
    projection parts[2];
    noria_gate gate;
    float limit;
    int32_t n_tokens;
    const int32_t *input_rows, *output_rows;
    const float *shares;
    float *output;
    size_t output_stride;
    float scale;
    bool accumulate;
} product;

/* One row of a route. `scores` holds the router's results, and both it and `ranks` are padded to whole vectors. */
typedef struct {
    const noria_route *route;
    int32_t count;
    const float *selection_bias;
    const uint32_t *listed; /* the token's row of the table, or NULL */
    float *scores;
    int32_t *ranks; /* working memory */
} expert_choice;

/* Softmax is taken over spans at absolute positions, which are then merged in order. */
enum { SPAN_POSITIONS = 4 * NORIA_PAGE_POSITIONS, GROUP_QUERIES = 48 };

/* How query or key heads are normalised and rotated. */
typedef struct {
    int32_t head_size, rotated; /* the first `rotated` values of a head turn */
    noria_rope_style style;
    rms_norm norm;
    float scale;
} head_transform;

/* Keys and values are halves, or bytes with a scale for each 32. */
typedef struct {
    int32_t size;
    bool byte_keys, byte_values;
} head_format;

static inline int32_t first_visible(int32_t position, int32_t window) {
    return window ? MAX(0, position - window + 1) : 0;
}

/* Queries of one sequence that share a KV head, in order of position. */
typedef struct {
    head_format format;
    int32_t count, window, kept;
    float score_cap;
    uint8_t *const *pages; /* the sequence's */
    size_t head_offset;    /* of the KV head, within a page */
    int32_t positions[GROUP_QUERIES];
    float sinks[GROUP_QUERIES];                                        /* minus infinity for none */
    const float *queries[GROUP_QUERIES], *kept_queries[GROUP_QUERIES]; /* the latter for the first `kept` positions */
    float *outputs[GROUP_QUERIES];
} query_group;

/* A head's matrix, and what is prepared for the tokens that are under way. */
enum { DELTA_TOKENS = 16, DELTA_SCRATCH_BYTES = (NORIA_MAX_DELTA_SIZE + 6 * DELTA_TOKENS) * NORIA_MAX_DELTA_SIZE * 4 };

typedef struct {
    int32_t panel_rows;    /* `multiply` and `pack` start at multiples of this */
    int32_t strip_rows;    /* the rows that a wide product works on at once */
    int32_t narrow_tokens; /* products up to this wide read their weights without unpacking them */
    size_t scratch_bytes;

    size_t (*prepared_bytes)(uint32_t type, int32_t columns);
    /* Normalises one input row, and quantises it to suit weights of `type`. */
    void (*prepare)(uint32_t type, const float *input, int32_t columns, rms_norm norm, uint8_t *out);
    /* `scratch` holds scratch_bytes. `next` has for each part the weights that the caller expects to need
     * afterwards, to be fetched meanwhile, or NULL for the following rows. */
    void (*multiply)(const product *p, int32_t first_row, int32_t end_row, uint8_t *scratch,
                     const uint8_t *const next[2]);
    /* The size of one packed panel, or 0 if such a matrix cannot be packed. */
    size_t (*panel_bytes)(uint32_t type, int32_t columns);
    void (*pack)(const matrix *m, int32_t first_row, int32_t end_row, uint8_t *out);
    void (*read_row)(const matrix *m, int32_t row, float scale, float *out);
    /* out += scale * values, rounded as an accumulating product rounds it. */
    void (*add_scaled)(float *out, const float *values, float scale, int32_t count);
    /* Writes `used` indexes and shares, as noria_route describes. Overwrites the scores. */
    void (*choose_experts)(const expert_choice *choice, int32_t *indexes, float *shares);

    size_t (*head_page_bytes)(head_format format);
    /* `turns` holds `rotated` cosines, then as many signed sines, one for each value. */
    void (*transform_head)(const head_transform *how, const float *turns, float *head);
    void (*store_head)(uint8_t *head_page, int32_t slot, const float *key, const float *value, head_format format);
    /* As noria_attention's `exclusive` and `gated` describe, for those of `value` and `gate` that are not NULL. */
    void (*finish_head)(float *output, const float *value, const float *gate, int32_t head_size);
    void (*attend)(const query_group *group);
    /* The same in two stages, so that threads can share one long context. Partial results take
     * partial_floats each, and lie span by span from the first that a query sees, query by query. */
    size_t (*partial_floats)(int32_t head_size);
    void (*attend_span)(const query_group *group, int32_t span, float *partials);
    void (*merge_spans)(const query_group *group, const float *partials);

    void (*blend)(const noria_blend *how, const float *norm_weight, const float *bias, const float *factors,
                  const float *input, int32_t count, float *out);
    /* Takes one value head through a run. `scratch` holds DELTA_SCRATCH_BYTES. */
    void (*delta_rule)(const delta_work *work, const slot_run *run, int32_t key_head, int32_t member, float *scratch);
    /* Takes channels [first, end) of `width` through a run. The input and output are the tile's. */
    void (*decaying_sum)(const slot_run *run, const float *decays, const float *input, float *output, int32_t width,
                         int32_t first, int32_t end);

    void (*pool_entry)(const pooled_row *rows, int32_t count, int32_t size, float *out);
    void (*round_to_halves)(const float *values, int32_t count, uint16_t *out);
    /* Adds these heads' share to the merits of entries [first, end). */
    void (*score_entries)(const latent_group *group, const float *head_weights, int32_t first, int32_t end,
                          latent_scratch *scratch, float *merits);
    /* Overwrites the merits, which are padded to whole vectors. */
    void (*choose_entries)(float *merits, int32_t count, int32_t wanted, uint32_t *chosen);
    void (*attend_latent)(const latent_group *group, int32_t first_chunk, int32_t end_chunk, latent_scratch *scratch,
                          latent_sums *out);
    /* Merges `count` sums into the first, and writes the heads' outputs. */
    void (*finish_latent)(const latent_group *group, latent_sums *sums, int32_t count, const float *sinks, float *out);
    /* `input` may be NULL, and `out` the streams. */
    void (*mix_streams)(const stream_weights *weights, const float *streams, int32_t n_streams, const float *input,
                        float *out, int32_t n_out, int32_t width);
} cpu_kernels;

/* NULL selects the best tier. Fails if this processor cannot run the one named. */
noria_status select_kernels(const char *tier, const cpu_kernels **out, noria_error *error);

#endif
