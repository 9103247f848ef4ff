/* Fixed-size state, as every back end sees it: where it lies in a slot, and how rows take it from slot to slot. */
#ifndef NORIA_FIXED_STATE_H
#define NORIA_FIXED_STATE_H

#include <stddef.h>

#include "noria.h"

#ifdef HOST_DEVICE
#define FOR_ANY_DEVICE HOST_DEVICE
#else
#define FOR_ANY_DEVICE static inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* A leg with its slots' addresses. Within a tile, rows count from the tile's first, and the addresses are those of
 * one state. `source` is read only for positions from 0 up to `position`. */
typedef struct {
    int32_t first_row, n_rows, position, settled_before, settled_after;
    int32_t leg;
    float *source, *target;
    noria_fixed_state state;
} slot_run;

/* The part of a whole leg that a tile holds, for the state at `offset` bytes into a slot. It has no rows if none. */
FOR_ANY_DEVICE slot_run run_within(slot_run run, int32_t first_row, int32_t n_rows, noria_fixed_state state,
                                   size_t offset) {
    int32_t skipped = first_row - run.first_row;
    run.first_row = -skipped;
    if (skipped > 0) { /* an earlier tile has left its state in the target */
        run.first_row = 0, run.n_rows -= skipped, run.position += skipped, run.source = run.target;
        run.settled_before = run.settled_after < run.position ? run.settled_after : run.position;
    }
    if (run.n_rows > n_rows - run.first_row) run.n_rows = n_rows - run.first_row;
    if (run.n_rows < 0) run.n_rows = 0;
    if (run.settled_after > run.position + run.n_rows) run.settled_after = run.position + run.n_rows;
    if (run.n_rows) run.source += offset / sizeof(float), run.target += offset / sizeof(float);
    run.state = state;
    return run;
}

FOR_ANY_DEVICE float *ring_row(const slot_run *run, float *slot, int32_t position) {
    return slot + run->state.values + (size_t)(position % (run->state.tail + NORIA_LOOSE_ROWS)) * run->state.row_values;
}

/* What the ring holds of a position before the run's first. */
FOR_ANY_DEVICE const float *past_row(const slot_run *run, int32_t position) {
    return ring_row(run, run->source, position);
}

/* The target's ring needs the rows from this position to the run's end. */
FOR_ANY_DEVICE int32_t first_row_to_keep(const slot_run *run) {
    int32_t first = run->settled_after - run->state.tail, least = run->source == run->target ? run->position : 0;
    return first > least ? first : least;
}

/* Whether the target's settled values have to be written. */
FOR_ANY_DEVICE bool settles(const slot_run *run) {
    return run->settled_after > (run->source == run->target ? run->settled_before : 0);
}

/* ---- For the host ---- */

/* Gives each fixed state of the operations at `place` its offset in a slot, and returns the slot's size. */
size_t lay_out_slot(const noria_program *program, noria_place place, size_t *offsets);
/* Zeroes all of a slot's copy that a sequence of `length` positions does not need. */
void scrub_slot(const noria_program *program, noria_place place, int32_t settled, int32_t length, char *slot);
/* Fills in everything but the addresses, for each of a valid batch's legs. */
void list_legs(const noria_batch *batch, slot_run *out);

noria_status expect_slot(int32_t slot, int32_t max_slots, noria_error *error);
/* For a batch whose rows are valid. */
noria_status legs_validate(const noria_batch *batch, const noria_program *program, int32_t max_slots,
                           noria_error *error);

#ifdef __cplusplus
}
#endif
#endif
