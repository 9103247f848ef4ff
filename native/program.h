/* Checking and copying a program, and what each operation touches. */
#ifndef NORIA_PROGRAM_H
#define NORIA_PROGRAM_H

#include "noria.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { N_PLACES = 2, MAX_OP_READS = 4, MAX_OP_WEIGHTS = 3 * NORIA_MAX_PARTS + 1 };

/* Checks everything but the weights' places in their files, which the store checks. */
noria_status program_validate(const noria_program *program, noria_error *error);
/* A deep copy of a valid program in one allocation, for free(); NULL without memory. */
noria_program *program_copy(const noria_program *program);

/* Each lists indexes in `out` and returns how many. */
int op_reads(const noria_op *op, int32_t out[MAX_OP_READS]);
int op_weights(const noria_op *op, int32_t out[MAX_OP_WEIGHTS]);
/* The paged state that an operation writes, or NORIA_NONE. */
int32_t op_fills(const noria_op *op);

/* The experts that a routing buffer names for each row. */
static inline int32_t routed_experts(const noria_program *program, int32_t buffer) {
    return program->buffers[buffer].width / 2;
}

static inline bool is_stack_of(const noria_experts *e, int32_t weight) {
    return weight == e->gate || weight == e->up || weight == e->down;
}

/* Tokens below this have a row in every embedding table. */
int32_t program_vocabulary(const noria_program *program);
noria_status settings_validate(const noria_settings *settings, noria_error *error);

#ifdef __cplusplus
}
#endif
#endif
