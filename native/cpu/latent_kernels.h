/* What the kernels of latent attention work on. */
#ifndef NORIA_LATENT_KERNELS_H
#define NORIA_LATENT_KERNELS_H

#include "latent.h"

/* A row's keys are cut into chunks by their number alone. A chunk's softmax runs over its spans in order, and the
 * chunks are merged in order, so threads can share a row without changing its result. */
enum { LATENT_HEADS = 32, LATENT_SPAN = 48, LATENT_CHUNKS = 32 };
/* Rows of this length do not compete for the same sets of a cache. */
enum { LATENT_STRIDE = NORIA_MAX_LATENT_SIZE + 16 };

static inline int32_t latent_chunk_keys(int32_t n_keys) {
    int32_t spans = (n_keys - 1) / (LATENT_SPAN * LATENT_CHUNKS) + 1;
    return LATENT_SPAN * (spans > 2 ? spans : 2);
}

/* Some heads of one row, and its keys: first the recent ones, then the entries. */
typedef struct {
    int32_t n_heads, size, value_size, n_recent;
    float scale;
    const float *const *recent;
    entry_list entries;
    /* The last `rotated` values of the first `kept` entries turn on by as many positions as were evicted. */
    int32_t kept, rotated;
    const float *kept_turns;
} latent_group;

/* For each head: the sum of weighted values, the peak score and the sum of weights. */
typedef struct {
    float values[LATENT_HEADS][LATENT_STRIDE], peaks[LATENT_HEADS], totals[LATENT_HEADS];
} latent_sums;

typedef struct {
    float queries[LATENT_HEADS][LATENT_STRIDE]; /* the caller's part: the group's, normalised and rotated */
    float columns[NORIA_MAX_LATENT_SIZE * LATENT_HEADS];
    float keys[LATENT_SPAN][LATENT_STRIDE], scores[LATENT_SPAN][LATENT_HEADS];
    latent_sums chunk, row;
} latent_scratch;

#endif
