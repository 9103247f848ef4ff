#include "routing.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "program.h"

noria_status tally_create(routing_tally *tally, int32_t most_experts, noria_error *error) {
    *tally = (routing_tally){.uses = calloc((size_t)most_experts, sizeof(int32_t)),
                             .shares = calloc((size_t)most_experts, sizeof(float)),
                             .named = calloc((size_t)most_experts, sizeof(int32_t))};
    return tally->uses && tally->shares && tally->named ? NORIA_OK : out_of_memory(error);
}

void tally_free(routing_tally *tally) {
    free(tally->uses);
    free(tally->shares);
    free(tally->named);
}

noria_status tally_read(routing_tally *tally, device *d, int32_t buffer, int32_t n_rows, const noria_experts *held,
                        const noria_batch *only_outputs_of, noria_error *error) {
    int32_t n_experts = d->setup.program->weights[held->gate].experts;
    const void *data;
    TRY(d->api->read_buffer(d->instance, buffer, n_rows, &data, error));
    memset(tally->uses, 0, (size_t)n_experts * sizeof *tally->uses);
    memset(tally->shares, 0, (size_t)n_experts * sizeof *tally->shares);
    tally->n_named = tally->n_rows = 0;
    int32_t used = routed_experts(d->setup.program, buffer);
    for (int32_t row = 0; row < n_rows; row++) {
        if (only_outputs_of && !only_outputs_of->rows[row].wants_logits) continue;
        const int32_t *indexes = (const int32_t *)data + (size_t)row * 2 * used;
        const float *shares = (const float *)(indexes + used);
        for (int32_t i = 0; i < used; i++) {
            uint32_t expert = (uint32_t)indexes[i] - (uint32_t)held->first_expert;
            if (expert >= (uint32_t)n_experts) continue;
            tally->uses[expert]++;
            tally->shares[expert] += shares[i];
        }
        tally->n_rows++;
    }
    for (int32_t expert = 0; expert < n_experts; expert++)
        if (tally->uses[expert]) tally->named[tally->n_named++] = expert;
    return NORIA_OK;
}

void tally_sort_by_share(routing_tally *tally) {
    for (int32_t i = 1; i < tally->n_named; i++) {
        int32_t expert = tally->named[i], at = i;
        for (; at > 0 && tally->shares[tally->named[at - 1]] < tally->shares[expert]; at--)
            tally->named[at] = tally->named[at - 1];
        tally->named[at] = expert;
    }
}
