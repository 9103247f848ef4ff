/* The job's processes, joined through MPI. Every rank makes the same calls in the same order. */
#ifndef NORIA_RANKS_H
#define NORIA_RANKS_H

#include "noria.h"

/* A collective that has been started. Its memory is in use until it has been waited for. */
typedef int rank_request;

/* A buffer cut into one block for each rank, in bytes. */
typedef struct {
    int sizes[NORIA_MAX_RANKS], starts[NORIA_MAX_RANKS];
} rank_blocks;

int32_t ranks_own(const noria_ranks *ranks);
int32_t ranks_count(const noria_ranks *ranks);

/* Each of these starts a collective, and leaves any failure to `ranks_wait`. */
rank_request ranks_broadcast(noria_ranks *ranks, void *data, int size);
rank_request ranks_gather_everywhere(noria_ranks *ranks, const void *own, int size, void *all);
/* Each rank's own block of `data` replaces that block on the others. */
rank_request ranks_spread_blocks(noria_ranks *ranks, void *data, const rank_blocks *blocks);
/* Block r of `out` goes to rank r, and what rank r sends arrives in block r of `in`. */
rank_request ranks_swap_blocks(noria_ranks *ranks, const void *out, const rank_blocks *sent, void *in,
                               const rank_blocks *received);
/* To and from rank 0, which alone needs `all`. */
rank_request ranks_collect_blocks(noria_ranks *ranks, const void *own, void *all, const rank_blocks *blocks);
rank_request ranks_deal_blocks(noria_ranks *ranks, const void *all, const rank_blocks *blocks, void *own);

typedef enum {
    MAY_BE_LONG, /* another rank may not have got this far, so the wait soon starts to sleep */
    UNDER_WAY    /* every rank is here, and the data moves only while they all poll */
} wait_kind;

/* For a failure after which the others cannot be kept in step. */
void ranks_break(noria_ranks *ranks);
/* After a failure or a cancel the ranks are unusable. `also_watched` may be NULL. */
noria_status ranks_wait(noria_ranks *ranks, rank_request request, wait_kind kind, const noria_control *also_watched,
                        noria_error *error);

#endif
