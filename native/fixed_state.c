#include "fixed_state.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

enum { STATE_ALIGNMENT = 256 };

static size_t state_bytes(const noria_fixed_state *state) {
    size_t bytes = (state->values + (size_t)(state->tail + NORIA_LOOSE_ROWS) * state->row_values) * sizeof(float);
    return (bytes + STATE_ALIGNMENT - 1) / STATE_ALIGNMENT * STATE_ALIGNMENT;
}

size_t lay_out_slot(const noria_program *program, noria_place place, size_t *offsets) {
    size_t size = 0;
    for (const noria_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->fixed_state == NORIA_NONE || op->place != place) continue;
        offsets[op->fixed_state] = size;
        size += state_bytes(&program->fixed_states[op->fixed_state]);
    }
    return size;
}

void scrub_slot(const noria_program *program, noria_place place, int32_t settled, int32_t length, char *slot) {
    for (const noria_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->fixed_state == NORIA_NONE || op->place != place) continue;
        const noria_fixed_state *state = &program->fixed_states[op->fixed_state];
        size_t value_bytes = (size_t)state->values * sizeof(float),
               row_bytes = (size_t)state->row_values * sizeof(float);
        if (settled <= 0) memset(slot, 0, value_bytes);
        int64_t ring = state->tail + NORIA_LOOSE_ROWS, first = (int64_t)settled - state->tail;
        for (int64_t position = first; position < first + ring; position++)
            if (position < 0 || position >= length)
                memset(slot + value_bytes + (size_t)((position % ring + ring) % ring) * row_bytes, 0, row_bytes);
        slot += state_bytes(state);
    }
}

void list_legs(const noria_batch *batch, slot_run *out) {
    for (int32_t i = 0, row = 0; i < batch->n_legs; row += batch->legs[i++].n_rows)
        out[i] = (slot_run){.first_row = row,
                            .n_rows = batch->legs[i].n_rows,
                            .position = batch->rows[row].position,
                            .settled_before = batch->legs[i].settled_before,
                            .settled_after = batch->legs[i].settled_after,
                            .leg = i};
}

noria_status expect_slot(int32_t slot, int32_t max_slots, noria_error *error) {
    return slot >= 0 && slot < max_slots ? NORIA_OK
                                         : fail(error, "slot %d is outside the pool of %d slots", slot, max_slots);
}

static bool can_be_settled(int32_t settled, int32_t length) {
    return settled >= 0 && settled <= length && length - settled <= NORIA_LOOSE_ROWS;
}

/* `writers` holds, for each slot, one more than the sequence that writes it. */
static noria_status check_legs(const noria_batch *batch, int32_t max_slots, int32_t *writers, noria_error *error) {
    const noria_leg *legs_end = batch->legs + batch->n_legs;
    const noria_row *row = batch->rows, *end = row + batch->n_rows;
    for (const noria_leg *leg = batch->legs; leg < legs_end; row += leg++->n_rows) {
        if (leg->n_rows < 1 || leg->n_rows > end - row || row[leg->n_rows - 1].sequence != row->sequence)
            return fail(error, "a leg does not lie within one sequence's rows");
        if (leg->n_rows <= NORIA_NARROW_ROWS && leg->n_rows < end - row && row[leg->n_rows].sequence == row->sequence)
            return fail(error, "sequence %d has a short leg before its last", row->sequence);
        if (!can_be_settled(leg->settled_before, row->position) || leg->settled_after < leg->settled_before ||
            !can_be_settled(leg->settled_after, row->position + leg->n_rows))
            return fail(error, "a slot cannot hold the loose rows of sequence %d", row->sequence);
        TRY(expect_slot(leg->source, max_slots, error));
        TRY(expect_slot(leg->target, max_slots, error));
        if (writers[leg->target] && writers[leg->target] != row->sequence + 1)
            return fail(error, "two sequences would write slot %d", leg->target);
        writers[leg->target] = row->sequence + 1;
    }
    if (row != end) return fail(error, "the legs do not cover the rows");
    row = batch->rows;
    for (const noria_leg *leg = batch->legs; leg < legs_end; row += leg++->n_rows)
        if (writers[leg->source] && writers[leg->source] != row->sequence + 1)
            return fail(error, "one sequence would read slot %d while another writes it", leg->source);
    return NORIA_OK;
}

noria_status legs_validate(const noria_batch *batch, const noria_program *program, int32_t max_slots,
                           noria_error *error) {
    if (!program->n_fixed_states)
        return batch->n_legs ? fail(error, "the model has no fixed state for legs") : NORIA_OK;
    if (batch->n_legs < 1 || !batch->legs) return fail(error, "the batch lacks its legs");
    int32_t *writers = calloc((size_t)max_slots + 1, sizeof *writers);
    noria_status status = writers ? check_legs(batch, max_slots, writers, error) : out_of_memory(error);
    free(writers);
    return status;
}
