/* The CPU back end's state, shared by the files that cut each operation into tasks. */
#ifndef NORIA_CPU_H
#define NORIA_CPU_H

#include "backend.h"
#include "error.h"
#include "kernels.h"
#include "team.h"

enum { TASKS_PER_THREAD = 4 }; /* at least, where the work can be cut that finely */

/* Working memory that only grows; its contents do not survive growth. */
typedef struct {
    void *data;
    size_t size;
} region;

/* The pages of state, committed a chunk at a time. */
typedef struct {
    size_t page_bytes, *state_offsets;
    int32_t chunk_pages, n_chunks;
    uint8_t **chunks;
    region tables; /* the step's page tables, as addresses */
} page_pool;

/* The slots of fixed state, each committed at its first use. */
typedef struct {
    size_t slot_bytes, *state_offsets;
    uint8_t **slots;
    region legs; /* the step's, as slot_runs */
} slot_pool;

typedef struct {
    matrix first;    /* a stack's other matrices follow it */
    bool multiplied; /* a resident matrix of products, rather than a vector or only a table */
} cpu_weight;

/* The move to the packed layout, and the steps that it would have made faster. */
typedef struct {
    uint8_t *memory;
    size_t size, used;
    int32_t next; /* weight */
    double seconds_spent, narrow_seconds;
} packing;

/* Rows made ready for weights of one type. */
typedef struct {
    region memory;
    uint32_t type;
    size_t stride;
} prepared_rows;

/* An experts operation under way. An assignment is one row's use of one expert. */
typedef struct {
    const noria_op *op;
    int32_t n_rows, used, n_experts;
    projection gate_and_up[2];
    float *output;
    const int32_t *routing;
    region lists;
    int32_t *starts; /* each expert's first assignment */
    int32_t *rows, *slots;
    float *shares;
    region refs, products, hidden, results;
} expert_work;

struct backend {
    const backend_setup *setup;
    const noria_program *program;
    const cpu_kernels *kernels;
    team *team;
    int32_t threads;

    cpu_weight *weights;
    packing packing;
    float **buffers;
    page_pool pages;
    slot_pool fixed;

    const noria_batch *batch;
    bool abandoned; /* a task saw the cancel flag and left its work undone */

    region scratch; /* a share for each thread */
    prepared_rows inputs[NORIA_MAX_PARTS], hidden;
    region scores, partials, blocks, cuts, output_rows, kept_queries, latent_scratch;
    struct {
        region table;
        int32_t frequencies, first_row; /* what it was computed for */
        noria_rope_style style;
        float magnitude;
        bool outputs_only;
    } turns;
    expert_work experts;
};

noria_status region_grow(region *r, size_t size, noria_error *error);
void region_free(region *r);

/* A buffer's rows within a tile. */
typedef struct {
    float *data;
    int32_t count, width;
} row_range;
row_range rows_of(const backend *b, int32_t buffer, tile rows);
static inline float *row_in_range(row_range range, int32_t row) { return range.data + (size_t)row * range.width; }

static inline const float *vector_of(const backend *b, int32_t weight) {
    return weight == NORIA_NONE ? NULL : (const float *)b->weights[weight].first.data;
}
static inline rms_norm norm_of(const backend *b, noria_norm norm) {
    return (rms_norm){vector_of(b, norm.weight), norm.epsilon};
}

static inline uint8_t *scratch_of(const backend *b, int member) {
    return (uint8_t *)b->scratch.data + member * b->kernels->scratch_bytes;
}

static inline bool should_abandon(backend *b) {
    if (!is_cancelled(b->setup->settings->control)) return false;
    __atomic_store_n(&b->abandoned, true, __ATOMIC_RELAXED);
    return true;
}

/* layout.c */
noria_status load_weights(backend *b, noria_error *error);
void free_weights(backend *b);
/* Both move matrices to the packed layout: all that are left, or what the narrow steps so far have earned. */
void pack_all_weights(backend *b);
void pack_some_weights(backend *b);
matrix matrix_of(const backend *b, int32_t weight, int32_t expert);

/* pages.c */
head_format format_of(const noria_state *state);
noria_status pages_open(backend *b, noria_error *error);
void pages_close(page_pool *pool);
noria_status page_address(page_pool *pool, int32_t page, uint8_t **address, noria_error *error);
noria_status pages_begin(page_pool *pool, const noria_batch *batch, noria_error *error);
static inline uint8_t *const *page_table_of(const backend *b, const noria_row *row) {
    return (uint8_t *const *)b->pages.tables.data + (size_t)row->sequence * b->batch->table_stride;
}

/* fixed_state.c */
noria_status fixed_open(backend *b, noria_error *error);
void fixed_close(backend *b);
noria_status fixed_begin(backend *b, noria_error *error);
size_t fixed_bytes(const backend *b);
noria_status fixed_read(backend *b, int32_t slot, void *out, noria_error *error);
noria_status fixed_write(backend *b, int32_t slot, const void *data, noria_error *error);
/* Steps through the legs that meet a tile, from a zeroed run. */
bool next_slot_run(const backend *b, const noria_op *op, tile rows, slot_run *run);
/* Ends a run: brings the target's ring up to date, from the source's and from the tile's `inputs` side by side. */
void keep_rows(backend *b, const slot_run *run, const row_range *inputs, int32_t n_inputs);

/* attention.c */
typedef struct {
    const float *frequencies;
    int32_t pairs;
    noria_rope_style style;
    float magnitude;
} rotation;
/* The turns that transform_head takes, for position + evicted. */
void fill_turns(rotation rope, int32_t position, int32_t evicted, float *turns);

/* products.c */
typedef void row_task(void *context, int32_t row);
/* `width` is a measure of one row's work, in values. */
void for_each_row(backend *b, row_task *run, void *context, int32_t count, int32_t width);
noria_status prepare_rows(backend *b, row_range input, rms_norm norm, uint32_t type, prepared_rows *out,
                          noria_error *error);
/* Prepares the input once for each distinct type among the parts' weights, and points the parts at it. */
noria_status prepare_parts(backend *b, row_range input, noria_norm norm, projection *parts, int32_t count,
                           noria_error *error);
/* Runs products that write to different places. */
noria_status run_products(backend *b, const product *products, int32_t count, noria_error *error);
/* Runs products of one height that accumulate into the same rows, in their order. */
void run_products_in_order(backend *b, const product *products, int32_t count);

/* One for each kind of operation. */
typedef noria_status operation(backend *b, const noria_op *op, tile rows, noria_error *error);
operation run_embed, run_matmul, run_select, run_attention, run_route, run_experts;
operation run_blend, run_delta_rule, run_decaying_sum;
operation run_grouped, run_store, run_index, run_latent, run_streams;

/* experts.c: the stages of run_experts, which streaming calls itself. */
noria_status experts_begin(backend *b, int32_t op, tile rows, noria_error *error);
noria_status experts_run(backend *b, const expert_ref *wave, int32_t count, noria_error *error);
noria_status experts_end(backend *b, noria_error *error);

#endif
