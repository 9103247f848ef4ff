/* The attention operation: new keys and values join the pages, then queries attend in groups. */
#include <math.h>
#include <string.h>

#include "cpu.h"

enum { STORE_TASK_ROWS = NORIA_PAGE_POSITIONS };

/* Consecutive rows of one sequence. With one KV head and some of its query heads, they make a group. */
typedef struct {
    int32_t first_row, n_rows;
    int32_t first_span, spans; /* that its rows see */
    int32_t earlier_spans;     /* of all the blocks before it */
} row_block;

typedef struct {
    backend *b;
    const noria_attention *op;
    const noria_row *rows;
    row_range input, output;
    int32_t kv_heads, head_size, group_heads; /* the last counts the query heads of one KV head */
    int32_t query_width;                      /* with its gate */
    head_format format;
    head_transform query_transform, key_transform, value_transform;
    int32_t store_chunks;

    const row_block *blocks;
    int32_t n_blocks, total_spans;
    int32_t cut_heads, cuts_per_kv_head; /* a very large group of heads is cut */
    size_t span_floats;                  /* of one task's partial results */
} attention_job;

/* A row has two rotations: its own, and the one with which it attends to the kept positions. */
static float *turns_of(const attention_job *job, int32_t row, bool for_kept) {
    size_t index = (size_t)row + (for_kept ? job->b->setup->tile_rows : 0);
    return (float *)job->b->turns.table.data + index * 2 * job->key_transform.rotated;
}

void fill_turns(rotation rope, int32_t position, int32_t evicted, float *cosines) {
    float *sines = cosines + 2 * rope.pairs;
    for (int32_t i = 0; i < rope.pairs; i++) {
        bool neighbours = rope.style == NORIA_ROPE_PAIRS;
        int32_t first = neighbours ? 2 * i : i, second = first + (neighbours ? 1 : rope.pairs);
        float angle = (float)position * rope.frequencies[i];
        /* Evictions have no end, and single precision would lose the distance between neighbours. */
        if (evicted) angle += (float)remainder((double)evicted * rope.frequencies[i], 2 * M_PI);
        cosines[first] = cosines[second] = cosf(angle) * rope.magnitude;
        sines[second] = sinf(angle) * rope.magnitude;
        sines[first] = -sines[second];
    }
}

static void compute_turns(void *context, int32_t index) {
    const attention_job *job = context;
    const noria_row *row = &job->rows[index];
    rotation rope = {vector_of(job->b, job->op->rope_frequencies), job->key_transform.rotated / 2, job->op->rope_style,
                     job->op->rope_magnitude};
    fill_turns(rope, row->position, row->evicted, turns_of(job, index, false));
    if (row->kept) fill_turns(rope, row->position, 0, turns_of(job, index, true));
}

/* Layers nearly always share their rotations. */
static noria_status update_turns(attention_job *job, int32_t first_row, bool outputs_only, noria_error *error) {
    const noria_attention *op = job->op;
    __typeof__(job->b->turns) *turns = &job->b->turns;
    int32_t rotated = job->key_transform.rotated;
    size_t bytes = ((size_t)job->b->setup->tile_rows * 4 * rotated + 1) * sizeof(float);
    TRY(region_grow(&turns->table, bytes, error));
    if (!rotated || (turns->frequencies == op->rope_frequencies && turns->first_row == first_row &&
                     turns->style == op->rope_style && turns->magnitude == op->rope_magnitude &&
                     turns->outputs_only == outputs_only))
        return NORIA_OK;
    for_each_row(job->b, compute_turns, job, job->input.count, 16 * rotated);
    *turns = (__typeof__(*turns)){turns->table,   op->rope_frequencies, first_row,
                                  op->rope_style, op->rope_magnitude,   outputs_only};
    return NORIA_OK;
}

static float *head_in(row_range buffer, int32_t row, int32_t head, int32_t head_size) {
    return buffer.data + (size_t)row * buffer.width + head * head_size;
}

static uint8_t *const *pages_of(const attention_job *job, int32_t row) {
    return page_table_of(job->b, &job->rows[row]);
}

static size_t offset_in_page(const attention_job *job, int32_t kv_head) {
    return job->b->pages.state_offsets[job->op->state] + kv_head * job->b->kernels->head_page_bytes(job->format);
}

static float *query_of(const attention_job *job, int32_t row, int32_t head) {
    return head_in(job->input, row, head, job->query_width);
}

static float *kept_query_of(const attention_job *job, int32_t row, int32_t head) {
    return head_in((row_range){job->b->kept_queries.data, job->output.count, job->output.width}, row, head,
                   job->head_size);
}

/* Counts the keys, then the values. */
static float *supplied_head(const attention_job *job, int32_t row, int32_t index) {
    return query_of(job, row, job->op->heads) + index * job->head_size;
}

static void store_row(const attention_job *job, int32_t row, int32_t kv_head, size_t offset) {
    const cpu_kernels *k = job->b->kernels;
    float copy[NORIA_MAX_HEAD_SIZE], *key = supplied_head(job, row, kv_head);
    float *value = job->op->supply == NORIA_KEYS ? memcpy(copy, key, (size_t)job->head_size * sizeof(float))
                                                 : supplied_head(job, row, job->kv_heads + kv_head);
    k->transform_head(&job->key_transform, turns_of(job, row, false), key);
    if (job->value_transform.norm.weight) k->transform_head(&job->value_transform, turns_of(job, row, false), value);
    int32_t position = job->rows[row].position;
    k->store_head(pages_of(job, row)[position / NORIA_PAGE_POSITIONS] + offset, position % NORIA_PAGE_POSITIONS, key,
                  value, job->format);
}

static void transform_query(const attention_job *job, int32_t row, int32_t head) {
    const cpu_kernels *k = job->b->kernels;
    float *query = query_of(job, row, head);
    if (job->rows[row].kept) {
        float *copy = memcpy(kept_query_of(job, row, head), query, (size_t)job->head_size * sizeof(float));
        k->transform_head(&job->query_transform, turns_of(job, row, true), copy);
    }
    k->transform_head(&job->query_transform, turns_of(job, row, false), query);
}

static void store_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    int32_t kv_head = task / job->store_chunks, first = task % job->store_chunks * STORE_TASK_ROWS;
    size_t offset = offset_in_page(job, kv_head);
    for (int32_t row = first; row < MIN(first + STORE_TASK_ROWS, job->input.count); row++) {
        if (job->op->supply != NORIA_NOTHING) store_row(job, row, kv_head, offset);
        for (int32_t i = 0; i < job->group_heads; i++) transform_query(job, row, kv_head * job->group_heads + i);
    }
}

static void fill_group(const attention_job *job, int32_t head_cut, const row_block *block, query_group *g) {
    int32_t kv_head = head_cut / job->cuts_per_kv_head, skipped = head_cut % job->cuts_per_kv_head * job->cut_heads;
    int32_t first_head = kv_head * job->group_heads + skipped, heads = MIN(job->cut_heads, job->group_heads - skipped);
    const float *sinks = vector_of(job->b, job->op->sinks);
    g->format = job->format, g->window = job->op->window, g->score_cap = job->op->score_cap;
    g->kept = job->rows[block->first_row].kept;
    g->pages = pages_of(job, block->first_row);
    g->head_offset = offset_in_page(job, kv_head);
    g->count = 0;
    for (int32_t row = block->first_row; row < block->first_row + block->n_rows; row++) {
        for (int32_t head = first_head; head < first_head + heads; head++, g->count++) {
            g->positions[g->count] = job->rows[row].position;
            g->sinks[g->count] = sinks ? sinks[head] : -INFINITY;
            g->queries[g->count] = query_of(job, row, head);
            if (g->kept) g->kept_queries[g->count] = kept_query_of(job, row, head);
            g->outputs[g->count] = head_in(job->output, row, head, job->head_size);
        }
    }
}

static void finish_group(const attention_job *job, int32_t head_cut, const row_block *block, const query_group *g) {
    if (!job->op->exclusive && !job->op->gated) return;
    int32_t value = job->kv_heads + head_cut / job->cuts_per_kv_head, heads = g->count / block->n_rows;
    for (int32_t q = 0; q < g->count; q++)
        job->b->kernels->finish_head(
            g->outputs[q], job->op->exclusive ? supplied_head(job, block->first_row + q / heads, value) : NULL,
            job->op->gated ? g->queries[q] + job->head_size : NULL, job->head_size);
}

static void attend_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    if (should_abandon(job->b)) return;
    /* Later rows cost more, and go first so that the last tasks are small. */
    const row_block *block = &job->blocks[job->n_blocks - 1 - task % job->n_blocks];
    query_group group;
    fill_group(job, task / job->n_blocks, block, &group);
    job->b->kernels->attend(&group);
    finish_group(job, task / job->n_blocks, block, &group);
}

static float *partials_of(const attention_job *job, int32_t head_cut, const row_block *block) {
    return (float *)job->b->partials.data +
           (size_t)(head_cut * job->total_spans + block->earlier_spans) * job->span_floats;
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
    job->b->kernels->attend_span(&group, block->first_span + span, partials_of(job, head_cut, block) + skipped);
}

static void merge_task(void *context, int task, int member) {
    (void)member;
    const attention_job *job = context;
    const row_block *block = &job->blocks[task % job->n_blocks];
    query_group group;
    fill_group(job, task / job->n_blocks, block, &group);
    job->b->kernels->merge_spans(&group, partials_of(job, task / job->n_blocks, block));
    finish_group(job, task / job->n_blocks, block, &group);
}

static noria_status cut_into_blocks(attention_job *job, noria_error *error) {
    TRY(region_grow(&job->b->blocks, (size_t)job->input.count * sizeof(row_block), error));
    row_block *blocks = job->b->blocks.data;
    int32_t most_rows = GROUP_QUERIES / job->cut_heads, widest = 0;
    for (int32_t first = 0, end = 0; first < job->input.count; first = end) {
        while (end < job->input.count && end - first < most_rows &&
               job->rows[end].sequence == job->rows[first].sequence)
            end++;
        int32_t first_span = first_visible(job->rows[first].position, job->op->window) / SPAN_POSITIONS;
        int32_t spans = job->rows[end - 1].position / SPAN_POSITIONS + 1 - first_span;
        blocks[job->n_blocks++] = (row_block){first, end - first, first_span, spans, job->total_spans};
        job->total_spans += spans;
        widest = MAX(widest, end - first);
    }
    job->blocks = blocks;
    job->span_floats = (size_t)(widest * job->cut_heads) * job->b->kernels->partial_floats(job->head_size);
    return NORIA_OK;
}

static noria_status keep_output_rows(attention_job *job, int32_t n_rows, noria_error *error) {
    TRY(region_grow(&job->b->output_rows, (size_t)n_rows * sizeof(noria_row), error));
    noria_row *kept = job->b->output_rows.data;
    for (const noria_row *row = job->rows; row < job->rows + n_rows; row++)
        if (row->wants_logits) *kept++ = *row;
    job->rows = job->b->output_rows.data;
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
        .query_width = state->head_size * (1 + a->gated),
        .format = format_of(state),
        .query_transform = {state->head_size, rotated, a->rope_style, norm_of(b, a->query_norm), a->scale},
        .key_transform = {state->head_size, rotated, a->rope_style, norm_of(b, a->key_norm), 1},
        .value_transform = {state->head_size, 0, a->rope_style, norm_of(b, a->value_norm), 1}};
    job.store_chunks = CEIL_DIV(job.input.count, STORE_TASK_ROWS);
    job.cut_heads = MIN(job.group_heads, GROUP_QUERIES);
    job.cuts_per_kv_head = CEIL_DIV(job.group_heads, job.cut_heads);
    bool outputs_only = b->program->buffers[op->input].outputs_only;
    if (outputs_only) TRY(keep_output_rows(&job, rows.n_rows, error));
    if (b->setup->settings->rolling)
        TRY(region_grow(&b->kept_queries, (size_t)job.output.count * job.output.width * sizeof(float), error));
    TRY(update_turns(&job, rows.first_row, outputs_only, error));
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
