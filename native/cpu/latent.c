/* The operations of latent attention: store, index and latent. */
#include <string.h>

#include "cpu.h"

enum { INDEX_ROWS = 32, INDEX_TASK_ENTRIES = 20 * LATENT_SPAN, MOST_SHARED_GROUPS = 32 };

typedef struct {
    backend *b;
    const noria_op *op;
    const noria_row *rows;
    row_range input, output;
    row_range side; /* the head weights of an index, or the recent keys of a latent */
    entry_layout layout;
    slot_run run; /* the rows at hand, with a ring if the operation has one */
    rotation rope;

    int32_t size, head_blocks, pieces; /* a row's tasks: blocks of heads, each cut into pieces of its keys */
    size_t merits_stride;
    row_range chosen;
    const float **recent; /* for each position from `first_recent` on */
    int32_t first_recent;
} latent_job;

static latent_job job_for(backend *b, const noria_op *op, tile rows, int32_t state, int32_t frequencies,
                          float magnitude) {
    latent_job job = {
        .b = b,
        .op = op,
        .rows = b->batch->rows + rows.first_row,
        .input = rows_of(b, op->input, rows),
        .output = rows_of(b, op->output, rows),
        .rope = {vector_of(b, frequencies), b->program->weights[frequencies].columns, NORIA_ROPE_PAIRS, magnitude}};
    if (state != NORIA_NONE) {
        const noria_state *entries = &b->program->states[state];
        job.layout = (entry_layout){b->pages.state_offsets[state], entries->head_size, entries->ratio};
    }
    return job;
}

/* Without a ring, the whole tile is one run. */
static bool next_run(latent_job *job, tile rows) {
    if (job->op->fixed_state != NORIA_NONE) return next_slot_run(job->b, job->op, rows, &job->run);
    job->run.n_rows = job->run.n_rows ? 0 : rows.n_rows;
    return job->run.n_rows;
}

static int32_t evicted_before(const latent_job *job, int32_t row) {
    return job->layout.ratio == 1 ? job->rows[row].evicted : 0;
}

static rotation unit_rope(const latent_job *job) {
    return (rotation){job->rope.frequencies, job->rope.pairs, NORIA_ROPE_PAIRS, 1};
}

/* Normalises the start of each vector of `size`, and rotates its end. */
static void transform(const latent_job *job, noria_norm norm, int32_t position, int32_t evicted, row_range vectors,
                      int32_t size) {
    const int32_t rotated = 2 * job->rope.pairs;
    float turns[2 * NORIA_MAX_LATENT_SIZE];
    fill_turns(job->rope, position, evicted, turns);
    head_transform start = {.norm = norm_of(job->b, norm), .scale = 1};
    head_transform end = {.head_size = rotated, .rotated = rotated, .style = NORIA_ROPE_PAIRS, .scale = 1};
    if (start.norm.weight) start.head_size = job->b->program->weights[norm.weight].columns;
    for (int32_t i = 0; i < vectors.count; i++) {
        if (start.norm.weight) job->b->kernels->transform_head(&start, turns, row_in_range(vectors, i));
        job->b->kernels->transform_head(&end, turns, row_in_range(vectors, i) + size - rotated);
    }
}

static const noria_norm NO_NORM = {NORIA_NONE, 0};

static void store_row(void *context, int32_t index) {
    const latent_job *job = context;
    const noria_store *store = &job->op->store;
    const int32_t row = job->run.first_row + index, last = job->rows[row].position, size = job->output.width;
    const int32_t ratio = MAX(job->layout.ratio, 1);
    float *entry = row_in_range(job->output, row);
    if ((last + 1) % ratio) {
        memset(entry, 0, (size_t)size * sizeof *entry);
        return;
    }
    if (job->op->fixed_state == NORIA_NONE) {
        memcpy(entry, row_in_range(job->input, row), (size_t)size * sizeof *entry);
    } else {
        pooled_row pooled[2 * NORIA_MAX_RATIO];
        int32_t first = first_pooled(&job->run, last);
        for (int32_t position = first; position <= last; position++)
            pooled[position - first] = pooled_at(&job->run, job->input.data, vector_of(job->b, store->gate_biases),
                                                 size, ratio, last, position);
        job->b->kernels->pool_entry(pooled, last + 1 - first, size, entry);
    }
    transform(job, store->norm, last + 1 - ratio, evicted_before(job, row), (row_range){entry, 1, size}, size);
    if (store->state != NORIA_NONE)
        job->b->kernels->round_to_halves(entry, size,
                                         entry_at(page_table_of(job->b, &job->rows[row]), job->layout, last / ratio));
}

noria_status run_store(backend *b, const noria_op *op, tile rows, noria_error *error) {
    (void)error;
    latent_job job = job_for(b, op, rows, op->store.state, op->store.rope_frequencies, op->store.rope_magnitude);
    while (next_run(&job, rows)) {
        for_each_row(b, store_row, &job, job.run.n_rows, job.input.width);
        if (op->fixed_state != NORIA_NONE) keep_rows(b, &job.run, &job.input, 1);
    }
    return NORIA_OK;
}

static noria_status reserve_scratch(backend *b, noria_error *error) {
    return region_grow(&b->latent_scratch, (size_t)b->threads * sizeof(latent_scratch), error);
}

/* Puts some heads' queries in the scratch space, ready for use. */
static void load_queries(const latent_job *job, int32_t row, int32_t first_head, int32_t count, noria_norm norm,
                         latent_scratch *scratch) {
    const float *query = row_in_range(job->input, row) + first_head * job->size;
    for (int32_t i = 0; i < count; i++, query += job->size)
        memcpy(scratch->queries[i], query, (size_t)job->size * sizeof *query);
    transform(job, norm, job->rows[row].position, evicted_before(job, row),
              (row_range){scratch->queries[0], count, LATENT_STRIDE}, job->size);
}

static entry_list entries_of(const latent_job *job, int32_t row) {
    return entries_seen(job->layout.ratio ? page_table_of(job->b, &job->rows[row]) : NULL, job->layout,
                        job->rows[row].position,
                        job->chosen.data ? (const uint32_t *)row_in_range(job->chosen, row) : NULL, job->chosen.width);
}

static float *merits_of(const latent_job *job, int32_t index) {
    return (float *)job->b->partials.data + index * job->merits_stride;
}

static void score_task(void *context, int task, int member) {
    const latent_job *job = context;
    const int32_t index = task / job->pieces, row = job->run.first_row + index, heads = job->side.width;
    latent_group g = {.size = job->size, .scale = 1, .entries = entries_of(job, row)};
    const int32_t first = task % job->pieces * INDEX_TASK_ENTRIES,
                  end = MIN(first + INDEX_TASK_ENTRIES, g.entries.count);
    if (g.entries.count <= job->output.width || first >= end) return;
    latent_scratch *scratch = (latent_scratch *)job->b->latent_scratch.data + member;
    memset(merits_of(job, index) + first, 0, (size_t)(end - first) * sizeof(float));
    for (int32_t head = 0; head < heads; head += LATENT_HEADS) {
        g.n_heads = MIN(LATENT_HEADS, heads - head);
        load_queries(job, row, head, g.n_heads, NO_NORM, scratch);
        job->b->kernels->score_entries(&g, row_in_range(job->side, row) + head, first, end, scratch,
                                       merits_of(job, index));
    }
}

static void choose_row(void *context, int32_t index) {
    const latent_job *job = context;
    const int32_t row = job->run.first_row + index, visible = entries_of(job, row).count, wanted = job->output.width;
    uint32_t *chosen = (uint32_t *)row_in_range(job->output, row);
    if (visible > wanted) return job->b->kernels->choose_entries(merits_of(job, index), visible, wanted, chosen);
    for (int32_t i = 0; i < wanted; i++) chosen[i] = (uint32_t)i;
}

noria_status run_index(backend *b, const noria_op *op, tile rows, noria_error *error) {
    latent_job job = job_for(b, op, rows, op->index.state, op->index.rope_frequencies, 1);
    job.side = rows_of(b, op->index.head_weights, rows), job.size = job.layout.size;
    TRY(reserve_scratch(b, error));
    for (; job.run.first_row < rows.n_rows && !should_abandon(b); job.run.first_row += INDEX_ROWS) {
        int32_t count = MIN(INDEX_ROWS, rows.n_rows - job.run.first_row), most = 1;
        for (int32_t i = 0; i < count; i++) most = MAX(most, entries_of(&job, job.run.first_row + i).count);
        job.pieces = CEIL_DIV(most, INDEX_TASK_ENTRIES), job.merits_stride = (size_t)job.pieces * INDEX_TASK_ENTRIES;
        TRY(region_grow(&b->partials, count * job.merits_stride * sizeof(float), error));
        if (most > job.output.width) team_run(b->team, score_task, &job, count * job.pieces);
        for_each_row(b, choose_row, &job, count, most);
    }
    return NORIA_OK;
}

/* Later rows cost more, and go first so that the last tasks are small. */
static int32_t row_of(const latent_job *job, int32_t group) {
    return job->run.first_row + job->run.n_rows - 1 - group / job->head_blocks;
}
static int32_t first_head_of(const latent_job *job, int32_t group) { return group % job->head_blocks * LATENT_HEADS; }

static latent_group group_of(const latent_job *job, int32_t group) {
    const noria_latent *latent = &job->op->latent;
    const int32_t row = row_of(job, group), end = job->rows[row].position + 1;
    latent_group g = {.n_heads = MIN(LATENT_HEADS, latent->heads - first_head_of(job, group)),
                      .size = job->size,
                      .value_size = job->output.width / latent->heads,
                      .scale = latent->scale,
                      .entries = entries_of(job, row)};
    if (job->recent) {
        g.n_recent = MIN(end, job->run.state.tail + 1);
        g.recent = job->recent + (end - g.n_recent - job->first_recent);
    }
    return g;
}

static int32_t chunks_in(const latent_group *g) {
    int32_t keys = g->n_recent + g->entries.count;
    return CEIL_DIV(keys, latent_chunk_keys(keys));
}

static void finish_group(const latent_job *job, int32_t group, const latent_group *g, latent_sums *sums,
                         int32_t count) {
    const int32_t row = row_of(job, group), head = first_head_of(job, group);
    const float *sinks = vector_of(job->b, job->op->latent.sinks);
    float *out = row_in_range(job->output, row) + head * g->value_size;
    job->b->kernels->finish_latent(g, sums, count, sinks ? sinks + head : NULL, out);
    /* A value that is the whole key carries its position's rotation, which this makes relative to the row. */
    if (g->value_size < g->size) return;
    latent_job back = *job;
    back.rope = unit_rope(job);
    transform(&back, NO_NORM, -job->rows[row].position, -evicted_before(job, row),
              (row_range){out, g->n_heads, g->size}, g->size);
}

static void attend_task(void *context, int task, int member) {
    const latent_job *job = context;
    const noria_latent *latent = &job->op->latent;
    const int32_t group = task / job->pieces, chunk = task % job->pieces;
    latent_group g = group_of(job, group);
    if (should_abandon(job->b) || chunk >= chunks_in(&g)) return;
    latent_scratch *scratch = (latent_scratch *)job->b->latent_scratch.data + member;
    load_queries(job, row_of(job, group), first_head_of(job, group), g.n_heads, latent->query_norm, scratch);
    float turns[2 * NORIA_MAX_LATENT_SIZE];
    if (evicted_before(job, row_of(job, group))) {
        const noria_row *row = &job->rows[row_of(job, group)];
        fill_turns(unit_rope(job), 0, row->evicted, turns);
        g.kept = row->kept, g.rotated = 2 * job->rope.pairs, g.kept_turns = turns;
    }
    if (job->pieces > 1)
        return job->b->kernels->attend_latent(&g, chunk, chunk + 1, scratch,
                                              (latent_sums *)job->b->partials.data + task);
    job->b->kernels->attend_latent(&g, 0, chunks_in(&g), scratch, &scratch->row);
    finish_group(job, group, &g, &scratch->row, 1);
}

static void merge_task(void *context, int group, int member) {
    (void)member;
    const latent_job *job = context;
    const latent_group g = group_of(job, group);
    finish_group(job, group, &g, (latent_sums *)job->b->partials.data + group * job->pieces, chunks_in(&g));
}

static noria_status list_recent(latent_job *job, noria_error *error) {
    const slot_run *run = &job->run;
    const int32_t first = job->first_recent = MAX(run->position - run->state.tail, 0),
                  end = run->position + run->n_rows;
    TRY(region_grow(&job->b->blocks, (size_t)(end - first) * sizeof *job->recent, error));
    job->recent = job->b->blocks.data;
    for (int32_t position = first; position < end; position++)
        job->recent[position - first] = row_at(run, job->side.data, position);
    return NORIA_OK;
}

static noria_status attend_run(latent_job *job, noria_error *error) {
    backend *b = job->b;
    const int32_t groups = job->run.n_rows * job->head_blocks;
    job->pieces = 1;
    if (b->threads > 1 && groups < MIN(TASKS_PER_THREAD * b->threads, MOST_SHARED_GROUPS) && groups % b->threads) {
        for (int32_t group = 0; group < groups; group += job->head_blocks) {
            latent_group g = group_of(job, group);
            job->pieces = MAX(job->pieces, chunks_in(&g));
        }
        TRY(region_grow(&b->partials, (size_t)(groups * job->pieces) * sizeof(latent_sums), error));
    }
    team_run(b->team, attend_task, job, groups * job->pieces);
    if (job->pieces > 1 && !b->abandoned) team_run(b->team, merge_task, job, groups);
    return NORIA_OK;
}

noria_status run_latent(backend *b, const noria_op *op, tile rows, noria_error *error) {
    const noria_latent *latent = &op->latent;
    latent_job job = job_for(b, op, rows, latent->state, latent->rope_frequencies, latent->rope_magnitude);
    job.size = job.input.width / latent->heads, job.head_blocks = CEIL_DIV(latent->heads, LATENT_HEADS);
    if (latent->chosen != NORIA_NONE) job.chosen = rows_of(b, latent->chosen, rows);
    if (latent->recent != NORIA_NONE) job.side = rows_of(b, latent->recent, rows);
    TRY(reserve_scratch(b, error));
    while (next_run(&job, rows)) {
        if (job.side.data) TRY(list_recent(&job, error));
        TRY(attend_run(&job, error));
        if (job.side.data) keep_rows(b, &job.run, &job.side, 1);
    }
    return NORIA_OK;
}
