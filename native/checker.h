/* What the checks of a program's operations share. */
#ifndef NORIA_CHECKER_H
#define NORIA_CHECKER_H

#include <math.h>

#include "error.h"
#include "weights.h"

/* Small enough that no size in bytes overflows 64 bits, and no width 32. */
enum { MAX_DIMENSION = 1 << 22, MAX_EXPERTS = 1 << 16, MAX_ITEMS = 1 << 20, MAX_THREADS = 1024, ANY = -1 };

enum { MAX_TAIL = 4096 };

/* What a buffer holds: nothing yet, values, chosen entries, or (if positive) a routing over that many experts. */
enum { UNDEFINED = 0, VALUES = -1, CHOICES = -2 };

typedef struct {
    const noria_program *program;
    int32_t *contents;        /* per buffer */
    const noria_op **writers; /* per state */
    bool *fixed_state_taken;
    int32_t op;
    noria_error *error;
} checker;

#define REQUIRE(c, condition, format, ...)                                                                        \
    do {                                                                                                          \
        if (!(condition)) return fail((c)->error, "operation %d of the program " format, (c)->op, ##__VA_ARGS__); \
    } while (0)

static inline bool within(int64_t value, int64_t least, int64_t most) { return value >= least && value <= most; }
static inline bool indexes(int32_t index, int32_t count) { return index >= 0 && index < count; }

static inline const noria_weight *weight_of(const checker *c, int32_t index) { return &c->program->weights[index]; }
static inline const noria_buffer *buffer_of(const checker *c, int32_t index) { return &c->program->buffers[index]; }

static inline noria_status expect_shape(checker *c, int32_t weight, int32_t columns, int32_t rows, int32_t experts) {
    REQUIRE(c, indexes(weight, c->program->n_weights), "names a weight that does not exist");
    const noria_weight *w = weight_of(c, weight);
    if (columns == ANY) columns = w->columns;
    if (rows == ANY) rows = w->rows;
    if (experts == ANY) experts = w->experts;
    if (w->columns == columns && w->rows == rows && w->experts == experts) return NORIA_OK;
    return fail(c->error, "tensor %s has the shape %d x %d x %d where the model needs %d x %d x %d", w->name,
                w->columns, w->rows, w->experts, columns, rows, experts);
}

static inline noria_status expect_optional_vector(checker *c, int32_t weight, int32_t length) {
    if (weight == NORIA_NONE) return NORIA_OK;
    TRY(expect_shape(c, weight, length, 1, 1));
    const noria_weight *w = weight_of(c, weight);
    return w->type == TYPE_F32 ? NORIA_OK : fail(c->error, "tensor %s is a vector, so it must be F32", w->name);
}

static inline noria_status expect_norm(checker *c, noria_norm norm, int32_t length) {
    if (norm.weight == NORIA_NONE) return NORIA_OK;
    TRY(expect_optional_vector(c, norm.weight, length));
    if (isfinite(norm.epsilon) && norm.epsilon >= 0) return NORIA_OK;
    return fail(c->error, "the norm of %s has the epsilon %g", weight_of(c, norm.weight)->name, norm.epsilon);
}

static inline noria_status expect_width(checker *c, int32_t buffer, int64_t width) {
    int32_t actual = buffer_of(c, buffer)->width;
    REQUIRE(c, actual == width, "needs buffer %d to hold %lld values a row, not %d", buffer, (long long)width, actual);
    return NORIA_OK;
}

static inline noria_status expect_finite(checker *c, float scale) {
    REQUIRE(c, isfinite(scale), "has a scale that is not finite");
    return NORIA_OK;
}

static inline noria_status expect_vector(checker *c, int32_t weight, int64_t length) {
    REQUIRE(c, weight != NORIA_NONE && length <= MAX_DIMENSION, "lacks a vector of %lld values", (long long)length);
    return expect_optional_vector(c, weight, (int32_t)length);
}

static inline noria_status take_fixed_state(checker *c, const noria_op *op, int64_t values,
                                            const noria_fixed_state **state) {
    *state = op->fixed_state == NORIA_NONE ? NULL : &c->program->fixed_states[op->fixed_state];
    REQUIRE(c, !buffer_of(c, op->input)->outputs_only, "recurs over a buffer of outputs");
    REQUIRE(c, *state, "lacks its fixed state");
    REQUIRE(c, (*state)->values == values, "needs a fixed state of %lld values", (long long)values);
    return NORIA_OK;
}

/* validate_latent.c */
noria_status expect_latent_size(int64_t size, noria_error *error);
typedef noria_status op_check(checker *c, const noria_op *op);
op_check check_store, check_index, check_latent, check_grouped, check_streams;

#endif
