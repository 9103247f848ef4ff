/* The boundary between the executor and a device. The executor cuts the program into segments and
 * a step into tiles; a back end runs them. A GPU plug-in exports `noria_gpu_backend`. */
#ifndef NORIA_BACKEND_H
#define NORIA_BACKEND_H

#include <stddef.h>

#include "noria.h"
#include "weights.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct backend backend;

/* Everything here is validated and outlives the back end. */
typedef struct {
    const noria_program *program;
    const noria_settings *settings;
    weight_store *store;
    /* Per buffer. A carried buffer has room for a whole step and is indexed by the step's rows (or
     * outputs); any other has room for one tile and is indexed from the tile's start. The logits,
     * and the buffers of a streamed experts operation, are always carried. */
    const bool *carried;
    const bool *streamed; /* per weight: a stack of experts that arrives through `experts_run` */
    int32_t tile_rows;    /* the most rows in a tile */
    double *profile;      /* seconds to add to, per operation; NULL when not asked for */
} backend_setup;

/* Consecutive rows of the step, and those of the step's outputs that they produce. */
typedef struct {
    int32_t first_row, n_rows, first_output, n_outputs;
} tile;

/* One expert's matrices: the file's bytes at any alignment, or what `upload` left in a slot. */
typedef struct {
    int32_t index;
    const void *gate, *up, *down;
    bool packed; /* by `cpu_pack_expert` */
} expert_ref;

typedef struct {
    int32_t tile_rows; /* the tile size that suits this device */

    /* Loads the weights of the operations that are placed on this device, except streamed ones. */
    noria_status (*open)(const backend_setup *setup, backend **out, noria_error *error);
    void (*close)(backend *b);

    /* A page of the states whose operations are placed here; the size may be 0. */
    size_t (*page_bytes)(const backend *b);
    noria_status (*read_page)(backend *b, int32_t page, void *out, noria_error *error);
    noria_status (*write_page)(backend *b, int32_t page, const void *data, noria_error *error);

    /* The same for a slot of fixed states. */
    size_t (*fixed_bytes)(const backend *b);
    noria_status (*read_fixed)(backend *b, int32_t slot, void *out, noria_error *error);
    noria_status (*write_fixed)(backend *b, int32_t slot, const void *data, noria_error *error);

    /* Starts a step and commits the pages and slots that it names. The batch lives until the step ends. */
    noria_status (*begin)(backend *b, const noria_batch *batch, noria_error *error);
    /* Runs, or queues, operations [first_op, end_op). One on zero outputs does nothing. */
    noria_status (*run)(backend *b, int32_t first_op, int32_t end_op, tile rows, noria_error *error);
    /* Waits for queued work, and shows a carried buffer's first rows in host memory until the next
     * call that runs something. With no rows it only waits. */
    noria_status (*read_buffer)(backend *b, int32_t buffer, int32_t n_rows, const void **data, noria_error *error);
    noria_status (*write_buffer)(backend *b, int32_t buffer, int32_t n_rows, const void *data, noria_error *error);

    /* A streamed experts operation over the whole step: begin, then waves that together name each
     * routed expert once, then end. Where the operation has more than NORIA_NARROW_ROWS rows,
     * experts come in ascending order; otherwise in any. The sum is the resident one either way. */
    noria_status (*experts_begin)(backend *b, int32_t op, tile rows, noria_error *error);
    noria_status (*experts_run)(backend *b, const expert_ref *wave, int32_t count, noria_error *error);
    noria_status (*experts_end)(backend *b, noria_error *error);

    /* The rest is NULL on the CPU, which computes from host memory and returns when it is done. */
    noria_status (*describe)(int32_t index, noria_gpu *out, noria_error *error);
    /* As `read_buffer`, but shows only the index of each row's largest value: the lowest on a tie, and
     * NORIA_NONE for a row that holds a NaN. */
    noria_status (*read_largest)(backend *b, int32_t buffer, int32_t n_rows, const int32_t **indexes,
                                 noria_error *error);
    /* Device memory for `count` slots, each large enough for any streamed expert. Called once. */
    size_t (*slot_bytes)(const backend *b);
    noria_status (*reserve_slots)(backend *b, int32_t count, noria_error *error);
    /* Page-locks host memory for uploads, until the close; false if refused (uploads still work). */
    bool (*pin)(backend *b, void *memory, size_t size);
    /* Queues a copy of an expert of `op` into a slot, behind every queued wave that reads the slot.
     * Waves may name `*on_device` at once: they wait for the copy on the device.
     * The matrices lie in one allocation: short gaps between them may be read too. */
    noria_status (*upload)(backend *b, int32_t op, const expert_ref *source, int32_t slot, expert_ref *on_device,
                           noria_error *error);
    /* Whether the slot's last upload has finished reading host memory; `wait` blocks until it has. */
    noria_status (*uploaded)(backend *b, int32_t slot, bool wait, bool *done, noria_error *error);

    /* For sums between GPUs. Device memory for `count` values, until the close. Called once. */
    noria_status (*reserve_terms)(backend *b, size_t count, float **terms, noria_error *error);
    /* Makes the device current, and gives a carried buffer's address and the stream on which to queue work on it. */
    noria_status (*lend_buffer)(backend *b, int32_t buffer, float **values, void **stream, noria_error *error);
    /* Queues out[i] = terms[i] + terms[count + i] + ..., over `n_terms` in that order. */
    noria_status (*add_terms)(backend *b, int32_t n_terms, size_t count, float *out, noria_error *error);
} backend_api;

extern const backend_api noria_cpu_backend;
/* See noria_model_use_idle_time. */
void cpu_use_idle_time(backend *b);
/* Rewrites a cached expert of `op`, where it lies, in the layout that computes fastest, if its shape allows that. */
void cpu_pack_expert(backend *b, int32_t op, expert_ref *expert);

#ifdef __cplusplus
}
#endif
#endif
