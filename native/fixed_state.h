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

/* ---- The delta rule's operands ---- */

enum { DELTA_MOST_TAPS = 64 };
/* Added to the squared length of a query or key. */
#define DELTA_LENGTH_EPSILON 1e-6f

/* One of an operation's noria_head_columns, in the tile's rows and in the ring. */
typedef struct {
    const float *rows;
    int32_t width;
    noria_head_columns at;
} delta_columns;

typedef struct {
    noria_delta_rule rule;
    delta_columns queries, keys, values, decays, erases, writes, gates;
    const float *query_taps, *key_taps, *value_taps, *rates, *decay_biases, *norm_weight;
    float *output;
} delta_work;

FOR_ANY_DEVICE int32_t head_column(const delta_columns *columns, int32_t key_head, int32_t member) {
    return key_head * columns->at.key_stride + member * columns->at.member_stride;
}

FOR_ANY_DEVICE const float *head_in_row(const delta_columns *columns, int32_t key_head, int32_t member, int32_t row) {
    return columns->rows + (size_t)row * columns->width + head_column(columns, key_head, member);
}

/* A head's values at any position that the run can see. */
FOR_ANY_DEVICE const float *head_at(const delta_columns *columns, const slot_run *run, int32_t key_head, int32_t member,
                                    int32_t position) {
    if (position < run->position)
        return past_row(run, position) + columns->at.first + head_column(columns, key_head, member);
    return head_in_row(columns, key_head, member, run->first_row + position - run->position);
}

FOR_ANY_DEVICE int32_t value_head(const noria_delta_rule *rule, int32_t key_head, int32_t member) {
    return rule->tiled ? member * rule->key_heads + key_head : key_head * rule->members + member;
}

/* ---- For the host ---- */

typedef struct {
    int32_t buffer, column;
} input_column;
/* A column of an operation's inputs side by side. The buffer is NORIA_NONE past their end. */
input_column locate_column(const noria_program *program, const noria_op *op, int32_t column);

/* A back end's addresses: of a buffer's rows in the tile at hand, and of a vector. */
typedef struct {
    float *(*rows)(const void *context, int32_t buffer);
    const float *(*vector)(const void *context, int32_t weight);
    const void *context;
} address_book;
delta_work delta_work_of(const noria_program *program, const noria_op *op, address_book addresses);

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
