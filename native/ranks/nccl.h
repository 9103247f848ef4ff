/* Sums between GPUs without the host, through NCCL or RCCL, which have one interface. They only move the terms:
 * their own reductions choose the order of addition. */
#ifndef NORIA_NCCL_H
#define NORIA_NCCL_H

#include "device.h"

typedef struct nccl_link nccl_link;

typedef struct {
    char bytes[128];
} nccl_id;

/* The link needs closing even if this fails. Rank 0 gets the id that all ranks then join by. */
noria_status nccl_open(const char *library, device *gpu, int32_t own, int32_t count, size_t most_values,
                       nccl_link **out, nccl_id *id, noria_error *error);
/* Waits for the other ranks. */
noria_status nccl_join(nccl_link *link, nccl_id id, noria_error *error);
void nccl_close(nccl_link *link);

/* Queues the replacement of a carried buffer's first values by their sum over the ranks, in rank order. */
noria_status nccl_sum(nccl_link *link, int32_t buffer, size_t count, noria_error *error);

#endif
