#ifndef NORIA_BATCH_H
#define NORIA_BATCH_H

#include "backend.h"

/* Checks a batch against noria.h's contract and the settings' limits. */
noria_status batch_validate(const noria_batch *batch, const noria_settings *settings, int32_t vocabulary,
                            noria_error *error);
/* The up to `most_rows` rows that follow a tile; a zeroed tile precedes the first. */
tile batch_next_tile(const noria_batch *batch, tile previous, int32_t most_rows);

/* How many of a tile's rows a buffer holds. */
static inline int32_t tile_rows_of(const noria_program *program, int32_t buffer, tile rows) {
    return program->buffers[buffer].outputs_only ? rows.n_outputs : rows.n_rows;
}

#endif
