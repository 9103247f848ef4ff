/* How a program runs: its segments, and which buffers and weights have to be where. */
#ifndef NORIA_SCHEDULE_H
#define NORIA_SCHEDULE_H

#include "program.h"

/* Operations that one device runs without the host acting in between. */
typedef struct {
    int32_t first_op, end_op;
    noria_place place;
    bool streamed;                        /* a single experts operation, fed from the expert cache */
    int32_t first_transfer, end_transfer; /* the buffers to fetch from the other device first */
} segment;

typedef struct {
    bool on[N_PLACES];
    bool whole; /* false for a table that is only looked up */
} weight_use;

typedef struct {
    segment *segments;
    int32_t n_segments;
    int32_t *transfers;
    bool *carried;    /* per buffer */
    bool *streamed;   /* per weight */
    weight_use *uses; /* per weight */
    bool runs_on[N_PLACES], streams;
} schedule;

/* `streams_on` says where experts are streamed. The schedule needs freeing even if this fails. */
noria_status schedule_build(const noria_program *program, const bool streams_on[N_PLACES], schedule *plan,
                            noria_error *error);
void schedule_free(schedule *plan);

#endif
