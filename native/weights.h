/* The weight store: the model's files, and each weight's bytes in host memory. */
#ifndef NORIA_WEIGHTS_H
#define NORIA_WEIGHTS_H

#include "noria.h"
#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct weight_store weight_store;

static inline size_t matrix_bytes(const noria_weight *w) { return row_bytes(w->type, w->columns) * (size_t)w->rows; }
static inline size_t weight_bytes(const noria_weight *w) { return matrix_bytes(w) * (size_t)w->experts; }
/* From one expert's matrix to the next, in the file. */
static inline size_t file_stride(const noria_weight *w) {
    return w->expert_stride ? w->expert_stride : matrix_bytes(w);
}

/* The weight in host memory, in the file's layout: mapped or read, and locked, as the settings say.
 * Asking again gives the same address. It stays valid until the store closes. */
noria_status weight_resident(weight_store *store, int32_t weight, const void **data, noria_error *error);
/* From one expert's matrix to the next, in a resident weight. */
size_t weight_resident_stride(const weight_store *store, int32_t weight);
/* Gives the memory of a range of a resident weight back to the system; the caller has a copy of
 * its own and will not read the range again. Threads may release different ranges at once. */
void weight_release(weight_store *store, int32_t weight, size_t offset, size_t size);
/* Locks a back end's own copy of a weight in memory, if the settings ask for that. */
void weight_lock_copy(weight_store *store, void *copy, size_t size);

/* Reads part of a weight past the page cache, for a device that keeps its own copy. `staging` is
 * aligned to STAGING_ALIGNMENT and holds size + 2 * STAGING_ALIGNMENT bytes; `*data` points into it.
 * Threads may read at once. */
enum { STAGING_ALIGNMENT = 4096 };
noria_status weight_read(weight_store *store, int32_t weight, size_t offset, size_t size, void *staging,
                         const void **data, noria_error *error);

#ifdef __cplusplus
}
#endif
#endif
