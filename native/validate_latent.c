/* The checks of latent attention's operations, and of hyper-connections. */
#include "checker.h"

enum { MAX_ROUNDS = 1000 };

noria_status expect_latent_size(int64_t size, noria_error *error) {
    if (within(size, 16, NORIA_MAX_LATENT_SIZE) && size % 16 == 0) return NORIA_OK;
    return fail(error, "a latent size of %lld is not supported; it must be a multiple of 16, up to %d", (long long)size,
                NORIA_MAX_LATENT_SIZE);
}

/* A further input, for the same rows. */
static noria_status expect_side(checker *c, const noria_op *op, int32_t buffer, int32_t contents) {
    REQUIRE(c,
            indexes(buffer, c->program->n_buffers) && c->contents[buffer] == contents && buffer != op->output &&
                buffer_of(c, buffer)->outputs_only == buffer_of(c, op->input)->outputs_only,
            "cannot read buffer %d", buffer);
    return NORIA_OK;
}

static noria_status expect_vectors(checker *c, const noria_op *op, int32_t size, noria_norm norm, int32_t frequencies) {
    REQUIRE(c, !buffer_of(c, op->input)->outputs_only, "attends over a buffer of outputs");
    TRY(expect_latent_size(size, c->error));
    TRY(expect_norm(c, norm, ANY));
    int32_t normalised = norm.weight == NORIA_NONE ? 0 : weight_of(c, norm.weight)->columns;
    REQUIRE(c, normalised <= size && normalised % 2 == 0, "cannot normalise %d of %d values", normalised, size);
    TRY(expect_vector(c, frequencies, ANY));
    REQUIRE(c, 2 * weight_of(c, frequencies)->columns <= size, "rotates more values than the %d it has", size);
    return NORIA_OK;
}

static noria_status expect_entries(checker *c, int32_t state, int32_t size) {
    const noria_state *states = c->program->states;
    REQUIRE(c,
            indexes(state, c->program->n_states) && states[state].kind == NORIA_STATE_PAGED_ENTRIES &&
                states[state].head_size == size,
            "needs a state with entries of %d values", size);
    return NORIA_OK;
}

static noria_status expect_filled(checker *c, const noria_op *op, int32_t state, int32_t size) {
    TRY(expect_entries(c, state, size));
    REQUIRE(c, c->writers[state] && c->writers[state]->place == op->place,
            "reads a state that nothing has filled on its device");
    return NORIA_OK;
}

noria_status check_store(checker *c, const noria_op *op) {
    const noria_store *s = &op->store;
    int32_t size = buffer_of(c, op->output)->width, width = buffer_of(c, op->input)->width, ratio = 1;
    TRY(expect_vectors(c, op, size, s->norm, s->rope_frequencies));
    TRY(expect_finite(c, s->rope_magnitude));
    if (s->state != NORIA_NONE) {
        TRY(expect_entries(c, s->state, size));
        REQUIRE(c, !c->writers[s->state], "shares its state with an earlier one");
        c->writers[s->state] = op, ratio = c->program->states[s->state].ratio;
    }
    if (op->fixed_state == NORIA_NONE) {
        REQUIRE(c, ratio == 1 && s->gate_biases == NORIA_NONE, "pools without a fixed state");
        return expect_width(c, op->input, size);
    }
    const noria_fixed_state *ring;
    TRY(take_fixed_state(c, op, 0, &ring));
    REQUIRE(c,
            s->state != NORIA_NONE && (width == 2 * size || width == 4 * size) && ring->row_values == width &&
                ring->tail + 1 == width / (2 * size) * ratio,
            "has a fixed state that does not fit its pools");
    return expect_vector(c, s->gate_biases, ratio * width / 2);
}

noria_status check_index(checker *c, const noria_op *op) {
    TRY(expect_side(c, op, op->index.head_weights, VALUES));
    int32_t heads = buffer_of(c, op->index.head_weights)->width, size = buffer_of(c, op->input)->width / heads;
    TRY(expect_width(c, op->input, heads * size));
    TRY(expect_vectors(c, op, size, (noria_norm){NORIA_NONE, 0}, op->index.rope_frequencies));
    return expect_filled(c, op, op->index.state, size);
}

noria_status check_latent(checker *c, const noria_op *op) {
    const noria_latent *l = &op->latent;
    int32_t width = buffer_of(c, op->input)->width, output = buffer_of(c, op->output)->width;
    REQUIRE(c, within(l->heads, 1, 1 << 15) && width % l->heads == 0 && output % l->heads == 0 && output <= width,
            "cannot cut its buffers into %d heads", l->heads);
    int32_t size = width / l->heads;
    TRY(expect_vectors(c, op, size, l->query_norm, l->rope_frequencies));
    TRY(expect_latent_size(output / l->heads, c->error));
    TRY(expect_optional_vector(c, l->sinks, l->heads));
    if (l->state != NORIA_NONE) TRY(expect_filled(c, op, l->state, size));
    if (l->chosen != NORIA_NONE) TRY(expect_side(c, op, l->chosen, CHOICES));
    if (l->recent == NORIA_NONE) {
        REQUIRE(c, op->fixed_state == NORIA_NONE && l->state != NORIA_NONE && c->program->states[l->state].ratio == 1,
                "needs a window, or an entry for every position");
    } else {
        const noria_fixed_state *ring;
        TRY(expect_side(c, op, l->recent, VALUES));
        TRY(take_fixed_state(c, op, 0, &ring));
        REQUIRE(c, ring->row_values == size, "has a window that does not fit its keys");
        TRY(expect_width(c, l->recent, size));
    }
    return expect_finite(c, l->rope_magnitude + l->scale);
}

noria_status check_grouped(checker *c, const noria_op *op) {
    TRY(expect_shape(c, op->grouped.stack, ANY, ANY, ANY));
    const noria_weight *stack = weight_of(c, op->grouped.stack);
    int32_t width = buffer_of(c, op->input)->width, rest = width / stack->experts - stack->columns;
    REQUIRE(c, width % stack->experts == 0 && rest >= 0 && stack->experts <= NORIA_MAX_GROUPS,
            "cannot cut its input into %d groups", stack->experts);
    TRY(expect_width(c, op->output, (int64_t)stack->experts * (stack->rows + rest)));
    return expect_finite(c, op->grouped.scale);
}

noria_status check_streams(checker *c, const noria_op *op) {
    const noria_streams *s = &op->streams;
    REQUIRE(c, within(s->count, 1, NORIA_MAX_STREAMS), "has %d streams", s->count);
    int32_t all = s->collapse ? op->input : op->output, one = s->collapse ? op->output : op->input;
    TRY(expect_width(c, all, (int64_t)s->count * buffer_of(c, one)->width));
    if (!s->collapse && s->mixes == NORIA_NONE) {
        REQUIRE(c, s->bases == NORIA_NONE && s->scales == NORIA_NONE, "has weights but no mixes");
        return NORIA_OK;
    }
    TRY(expect_side(c, op, s->mixes, VALUES));
    TRY(expect_vector(c, s->bases, buffer_of(c, s->mixes)->width));
    TRY(expect_vector(c, s->scales, ANY));
    REQUIRE(c, buffer_of(c, s->mixes)->width >= s->count * (s->collapse ? 1 : 2 + s->count), "has too few mixes");
    REQUIRE(c, s->collapse || weight_of(c, s->scales)->columns == 3, "needs three scales");
    REQUIRE(c, c->contents[all] == VALUES, "mixes buffer %d, which holds no values", all);
    REQUIRE(c, within(s->rounds, 1, MAX_ROUNDS) && s->epsilon > 0, "cannot balance its streams");
    return expect_finite(c, s->epsilon);
}
