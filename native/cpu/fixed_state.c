/* The slots of the fixed states that live on the CPU. */
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "os.h"

noria_status fixed_open(backend *b, noria_error *error) {
    slot_pool *pool = &b->fixed;
    pool->state_offsets = calloc((size_t)b->program->n_fixed_states + 1, sizeof *pool->state_offsets);
    pool->slots = calloc((size_t)b->setup->settings->max_slots + 1, sizeof *pool->slots);
    if (!pool->state_offsets || !pool->slots) return out_of_memory(error);
    pool->slot_bytes = lay_out_slot(b->program, NORIA_ON_CPU, pool->state_offsets);
    return NORIA_OK;
}

void fixed_close(backend *b) {
    slot_pool *pool = &b->fixed;
    for (int32_t i = 0; pool->slots && i < b->setup->settings->max_slots; i++)
        os_release(pool->slots[i], pool->slot_bytes);
    free(pool->slots);
    free(pool->state_offsets);
    region_free(&pool->legs);
}

size_t fixed_bytes(const backend *b) { return b->fixed.slot_bytes; }

static noria_status commit_slot(slot_pool *pool, int32_t slot, noria_error *error) {
    if (!pool->slots[slot]) pool->slots[slot] = os_reserve(pool->slot_bytes);
    return pool->slots[slot] ? NORIA_OK : fail(error, "out of memory for the recurrent state");
}

noria_status fixed_read(backend *b, int32_t slot, void *out, noria_error *error) {
    TRY(commit_slot(&b->fixed, slot, error));
    memcpy(out, b->fixed.slots[slot], b->fixed.slot_bytes);
    return NORIA_OK;
}

noria_status fixed_write(backend *b, int32_t slot, const void *data, noria_error *error) {
    TRY(commit_slot(&b->fixed, slot, error));
    memcpy(b->fixed.slots[slot], data, b->fixed.slot_bytes);
    return NORIA_OK;
}

noria_status fixed_begin(backend *b, noria_error *error) {
    slot_pool *pool = &b->fixed;
    if (!pool->slot_bytes) return NORIA_OK;
    TRY(region_grow(&pool->legs, (size_t)b->batch->n_legs * sizeof(slot_run), error));
    slot_run *runs = pool->legs.data;
    list_legs(b->batch, runs);
    for (int32_t i = 0; i < b->batch->n_legs; i++) {
        const noria_leg *leg = &b->batch->legs[i];
        TRY(commit_slot(pool, leg->source, error));
        TRY(commit_slot(pool, leg->target, error));
        runs[i].source = (float *)pool->slots[leg->source], runs[i].target = (float *)pool->slots[leg->target];
    }
    return NORIA_OK;
}

bool next_slot_run(const backend *b, const noria_op *op, tile rows, slot_run *run) {
    const slot_run *legs = b->fixed.legs.data;
    for (int32_t i = run->n_rows ? run->leg + 1 : 0; i < b->batch->n_legs; i++) {
        *run = run_within(legs[i], rows.first_row, rows.n_rows, b->program->fixed_states[op->fixed_state],
                          b->fixed.state_offsets[op->fixed_state]);
        if (run->n_rows) return true;
    }
    return false;
}

typedef struct {
    const slot_run *run;
    const row_range *inputs;
    int32_t n_inputs, first_position;
} keep_job;

static void keep_row(void *context, int32_t index) {
    const keep_job *job = context;
    const slot_run *run = job->run;
    int32_t position = job->first_position + index, left = run->state.row_values;
    float *out = ring_row(run, run->target, position);
    if (position < run->position) {
        memcpy(out, past_row(run, position), (size_t)left * sizeof *out);
        return;
    }
    size_t row = (size_t)(run->first_row + position - run->position);
    for (const row_range *input = job->inputs; input < job->inputs + job->n_inputs && left > 0; input++) {
        memcpy(out, input->data + row * input->width, (size_t)MIN(left, input->width) * sizeof *out);
        out += input->width, left -= input->width;
    }
}

void keep_rows(backend *b, const slot_run *run, const row_range *inputs, int32_t n_inputs) {
    keep_job job = {run, inputs, n_inputs, first_row_to_keep(run)};
    int32_t count = run->position + run->n_rows - job.first_position;
    if (count > 0 && run->state.row_values) for_each_row(b, keep_row, &job, count, run->state.row_values);
}
