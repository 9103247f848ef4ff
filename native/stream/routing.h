/* What a routing buffer asks of a layer's experts. */
#ifndef NORIA_ROUTING_H
#define NORIA_ROUTING_H

#include "device.h"

typedef struct {
    int32_t *uses;  /* per expert: the rows that name it */
    float *shares;  /* per expert: summed over those rows */
    int32_t *named; /* the experts with any use, ascending */
    int32_t n_named, n_rows;
} routing_tally;

/* The tally needs freeing even if this fails. */
noria_status tally_create(routing_tally *tally, int32_t most_experts, noria_error *error);
void tally_free(routing_tally *tally);

/* Waits for the device. Counts the buffer's `n_rows` rows, or where `only_outputs_of` is given,
 * those that want logits. Only the experts that `held` has are counted, by their index in its stacks. */
noria_status tally_read(routing_tally *tally, device *d, int32_t buffer, int32_t n_rows, const noria_experts *held,
                        const noria_batch *only_outputs_of, noria_error *error);
/* Puts the experts with the largest shares first. */
void tally_sort_by_share(routing_tally *tally);

#endif
