/* The attention operation: new keys and values join the pages, then queries attend in groups. */
#include <math.h>

#include "cpu.h"

enum { STORE_TASK_ROWS = NORIA_PAGE_POSITIONS };

/* Consecutive rows of one sequence. With one KV head and some of its query heads, they make a group. */
typedef struct {
    int32_t first_row, n_rows;
    int32_t spans, first_span; /* of its context; and of all the blocks before it */
} row_block;

typedef struct {
    backend *b;
    const noria_attention *op;
    const noria_row *rows;
    row_range input, output;
    int32_t kv_heads, head_size, group_heads; /* the last counts the query heads of one KV head */
    head_transform query_transform, key_transform;
    int32_t store_chunks;

    const row_block *blocks;
    int32_t n_blocks, total_spans;
    int32_t cut_heads, cuts_per_kv_head; /* a very large group of heads is cut */
    size_t span_floats;                  /* of one task's partial results */
} attention_job;

static float *turns_of(const attention_job *job, int32_t row) {
    return (float *)job->b->turns.table.data + (size_t)row * 2 * job->key_transform.rotated;
}

static void compute_turns(void *context, int32_t row) {
    const attention_job *job = context;
    const float *frequencies = vector_of(job->b, job->op->rope_frequencies);
    int32_t rotated = job->key_transform.rotated, half = rotated / 2;
    float *cosines = turns_of(job, row), *sines = cosines + rotated;
    for (int32_t i = 0; i < half; i++) {
        bool pairs = job->op->rope_style == NORIA_ROPE_PAIRS;
        int32_t first = pairs ? 2 * i : i, second = pairs ? first + 1 : first + half;
        float angle = (float)job->rows[row].position * frequencies[i];
        cosines[first] = cosines[second] = cosf(angle) * job->op->rope_magnitude;
        sines[second] = sinf(angle) * job->op->rope_magnitude;
        sines[first] = -sines[second];
    }
}

/* Layers nearly always share their rotations. */
static noria_status update_turns(attention_job *job, tile rows, noria_error *error) {
    const noria_attention *op = job->op;
    __typeof__(job->b->turns) *turns = &job->b->turns;
    int32_t rotated = job->key_transform.rotated;
    TRY(region_grow(&turns->table, ((size_t)job->b->setup->tile_rows * 2 * rotated + 1) * sizeof(float), error));
    if (!rotated || (turns->frequencies == op->rope_frequencies && turns->first_row == rows.first_row &&
                     turns->style == op->rope_style && turns->magnitude == op->rope_magnitude))
        return NORIA_OK;
    for_each_row(job->b, compute_turns, job, rows.n_rows, 16 * rotated);
    *turns =
        (__typeof__(*turns)){turns->table, op->rope_frequencies, rows.first_row, op->rope_style, op->rope_magnitude};
    return NORIA_OK;
}

static float *head_in(row_range buffer, int32_t row, int32_t head, int32_t head_size) {
    return buffer.data + (size_t)row * buffer.width + head * head_size;
}

static uint8_t *const *pages_of(const attention_job *job, int32_t row) {
    return (uint8_t *const *)job->b->pages.tables.data + (size_t)job->rows[row].sequence * job->b->batch->table_stride;
}

static size_t head_offset(const attention_job *job, int32_t kv_head) {
    return job->b->pages.state_offsets[job->op->state] + kv_head * job->b->kernels->head_page_bytes(job->head_size);
}

static void store_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    const cpu_kernels *k = job->b->kernels;
    int32_t kv_head = task / job->store_chunks, first = task % job->store_chunks * STORE_TASK_ROWS,
            size = job->head_size;
    size_t offset = head_offset(job, kv_head);
    for (int32_t row = first; row < MIN(first + STORE_TASK_ROWS, job->input.count); row++) {
        int32_t position = job->rows[row].position;
        float *key = head_in(job->input, row, job->op->heads + kv_head, size);
        k->transform_head(&job->key_transform, turns_of(job, row), key);
        k->store_head(pages_of(job, row)[position / NORIA_PAGE_POSITIONS] + offset, position % NORIA_PAGE_POSITIONS,
                      key, key + job->kv_heads * size, size);
        for (int32_t i = 0; i < job->group_heads; i++)
            k->transform_head(&job->query_transform, turns_of(job, row),
                              head_in(job->input, row, kv_head * job->group_heads + i, size));
    }
}

static void fill_group(const attention_job *job, int32_t head_cut, const row_block *block, query_group *g) {
    int32_t kv_head = head_cut / job->cuts_per_kv_head, skipped = head_cut % job->cuts_per_kv_head * job->cut_heads;
    int32_t first_head = kv_head * job->group_heads + skipped, heads = MIN(job->cut_heads, job->group_heads - skipped);
    g->head_size = job->head_size;
    g->pages = pages_of(job, block->first_row);
    g->head_offset = head_offset(job, kv_head);
    g->count = 0;
    for (int32_t row = block->first_row; row < block->first_row + block->n_rows; row++) {
        for (int32_t head = first_head; head < first_head + heads; head++, g->count++) {
            g->positions[g->count] = job->rows[row].position;
            g->queries[g->count] = head_in(job->input, row, head, job->head_size);
            g->outputs[g->count] = head_in(job->output, row, head, job->head_size);
        }
    }
}

static void attend_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    if (should_abandon(job->b)) return;
    query_group group;
    /* Later rows cost more, and go first so that the last tasks are small. */
    fill_group(job, task / job->n_blocks, &job->blocks[job->n_blocks - 1 - task % job->n_blocks], &group);
    job->b->kernels->attend(&group);
}

static float *partials_of(const attention_job *job, int32_t head_cut, const row_block *block) {
    return (float *)job->b->partials.data +
           (size_t)(head_cut * job->total_spans + block->first_span) * job->span_floats;
}

static void span_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    int32_t head_cut = task / job->total_spans, span = task % job->total_spans;
    const row_block *block = job->blocks;
    for (; span >= block->spans; block++) span -= block->spans;
    query_group group;
    fill_group(job, head_cut, block, &group);
    size_t skipped = (size_t)span * group.count * job->b->kernels->partial_floats(job->head_size);
    job->b->kernels->attend_span(&group, span, partials_of(job, head_cut, block) + skipped);
}

static void merge_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    const row_block *block = &job->blocks[task % job->n_blocks];
    query_group group;
    fill_group(job, task / job->n_blocks, block, &group);
    job->b->kernels->merge_spans(&group, partials_of(job, task / job->n_blocks, block));
}

static noria_status cut_into_blocks(attention_job *job, noria_error *error) {
    TRY(region_grow(&job->b->blocks, (size_t)job->input.count * sizeof(row_block), error));
    row_block *blocks = job->b->blocks.data;
    int32_t most_rows = GROUP_QUERIES / job->cut_heads, widest = 0;
    for (int32_t first = 0, end = 0; first < job->input.count; first = end) {
        while (end < job->input.count && end - first < most_rows &&
               job->rows[end].sequence == job->rows[first].sequence)
            end++;
        int32_t spans = job->rows[end - 1].position / SPAN_POSITIONS + 1;
        blocks[job->n_blocks++] = (row_block){first, end - first, spans, job->total_spans};
        job->total_spans += spans;
        widest = MAX(widest, end - first);
    }
    job->blocks = blocks;
    job->span_floats = (size_t)(widest * job->cut_heads) * job->b->kernels->partial_floats(job->head_size);
    return NORIA_OK;
}

noria_status run_attention(backend *b, const noria_op *op, tile rows, noria_error *error) {
    const noria_attention *a = &op->attention;
    const noria_state *state = &b->program->states[a->state];
    int32_t rotated = a->rope_frequencies == NORIA_NONE ? 0 : 2 * b->program->weights[a->rope_frequencies].columns;
    attention_job job = {
        .b = b,
        .op = a,
        .rows = b->batch->rows + rows.first_row,
        .input = rows_of(b, op->input, rows),
        .output = rows_of(b, op->output, rows),
        .kv_heads = state->heads,
        .head_size = state->head_size,
        .group_heads = a->heads / state->heads,
        .query_transform = {state->head_size, rotated, a->rope_style, norm_of(b, a->query_norm), a->scale},
        .key_transform = {state->head_size, rotated, a->rope_style, norm_of(b, a->key_norm), 1},
        .store_chunks = CEIL_DIV(rows.n_rows, STORE_TASK_ROWS)};
    job.cut_heads = MIN(job.group_heads, GROUP_QUERIES);
    job.cuts_per_kv_head = CEIL_DIV(job.group_heads, job.cut_heads);
    TRY(update_turns(&job, rows, error));
    TRY(cut_into_blocks(&job, error));
    team_run(b->team, store_task, &job, job.kv_heads * job.store_chunks);

    int32_t head_cuts = job.kv_heads * job.cuts_per_kv_head, groups = head_cuts * job.n_blocks;
    if (groups >= TASKS_PER_THREAD * b->threads || job.total_spans == job.n_blocks || b->threads == 1) {
        team_run(b->team, attend_task, &job, groups);
        return NORIA_OK;
    }
    TRY(region_grow(&b->partials, (size_t)head_cuts * job.total_spans * job.span_floats * sizeof(float), error));
    team_run(b->team, span_task, &job, head_cuts * job.total_spans);
    team_run(b->team, merge_task, &job, groups);
    return NORIA_OK;
}
