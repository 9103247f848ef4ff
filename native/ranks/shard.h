/* One rank's share of a model, and what it exchanges with the others.
 *
 * The calls within a step take the status of this rank's work since the last one, and return the whole
 * job's. So a rank that fails or is cancelled still turns up, and all leave the step at the same point. */
#ifndef NORIA_SHARD_H
#define NORIA_SHARD_H

#include "nccl.h"
#include "notices.h"
#include "ranks.h"

typedef enum { ORDER_STEP, ORDER_GREEDY_STEP, ORDER_READ_PAGE, ORDER_WRITE_PAGE, ORDER_CLOSE } order_kind;

/* An order about a page may mean a slot of fixed state instead. */
typedef enum { UNIT_PAGE, UNIT_SLOT, N_UNITS } state_unit;

/* What rank 0 asks of the others. */
typedef struct {
    order_kind kind;
    state_unit unit;
    int32_t page;
    int32_t settled, length; /* of a slot that is read */
    noria_batch batch;
} order;

typedef struct {
    noria_ranks *ranks;
    int32_t own, count;
    bool is_open;
    nccl_link *nccl; /* NULL where sums go through the host */
    int32_t vocabulary, first_tokens[NORIA_MAX_RANKS + 1];
    rank_blocks unit_parts[N_UNITS];
    uint64_t unit_bytes[N_UNITS];
    noria_stats others; /* as of the last step */
    double exchange_seconds;

    /* Reserved, and committed as they are used. */
    char *batch, *notes, *own_page;
    float *staging, *incoming, *pieces, *logits;
    size_t batch_bytes, notes_bytes, own_page_bytes, sum_bytes, logits_bytes;
} shard;

/* Waits until every rank has loaded. The shard needs closing even if this fails. */
noria_status shard_open(shard *s, const noria_program *program, const noria_settings *settings,
                        const size_t own_bytes[N_UNITS], noria_error *error);
/* Where that fails on any rank, sums go through the host, with a notice. Close the shard before the GPU. */
noria_status shard_link_gpus(shard *s, const char *library, device *gpu, notice_board *notices, noria_error *error);
void shard_close(shard *s);

/* Rank 0 sends `*o`; the others receive it, with a batch that lasts until the next order. */
noria_status shard_pass_order(shard *s, order *o, noria_error *error);

noria_status shard_agree(shard *s, noria_status status, noria_error *error);
/* Replaces a carried buffer's rows by their sum over the ranks, in rank order. A failure that the others
 * have yet to hear of is left in `*own`. */
noria_status shard_sum(shard *s, noria_status *own, device *d, int32_t buffer, int32_t n_rows, noria_error *error);
/* Adds the counts; times stay those of one rank. */
void stats_add(noria_stats *total, const noria_stats *part);
/* Ends a step's work, and brings `others` up to date. */
noria_status shard_end_step(shard *s, noria_status status, const noria_stats *own, noria_error *error);

/* Each turns this rank's part of the rows into the whole vocabulary's result, on rank 0. */
noria_status shard_join_logits(shard *s, int32_t n_rows, const float **logits, noria_error *error);
noria_status shard_join_tokens(shard *s, int32_t n_rows, const float *logits, int32_t *tokens, noria_error *error);

/* Between `own_page` on every rank and a whole page on rank 0. */
noria_status shard_collect_page(shard *s, state_unit unit, void *page, noria_error *error);
noria_status shard_deal_page(shard *s, state_unit unit, const void *page, noria_error *error);

#endif
