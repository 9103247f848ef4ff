/* Back ends trust a program, so every index, shape and type in it is checked here. */
#include <stdlib.h>

#include "checker.h"
#include "delta_rule.h"
#include "program.h"

static noria_status check_weight(const noria_program *p, const noria_weight *w, noria_error *error) {
    if (!w->name) return fail(error, "a weight of the program has no name");
    if (!block_values(w->type)) {
        const char *type = noria_type_name(w->type);
        if (type) return fail(error, "tensor %s has type %s, which is not supported", w->name, type);
        return fail(error, "tensor %s has the unknown type %u", w->name, w->type);
    }
    if (!within(w->columns, 1, MAX_DIMENSION) || !within(w->rows, 1, MAX_DIMENSION) ||
        !within(w->experts, 1, MAX_EXPERTS))
        return fail(error, "tensor %s has the unsupported shape %d x %d x %d", w->name, w->columns, w->rows,
                    w->experts);
    if (w->columns % block_values(w->type))
        return fail(error, "tensor %s has rows of %d values, which is not a whole number of blocks of %d", w->name,
                    w->columns, block_values(w->type));
    if (w->file == NORIA_NONE)
        return w->values && !w->expert_stride ? NORIA_OK
                                              : fail(error, "tensor %s has neither a file nor values", w->name);
    if (!indexes(w->file, p->n_files)) return fail(error, "tensor %s is in a file that is not listed", w->name);
    if (w->row_stride &&
        (w->experts > 1 || !within((int64_t)w->row_stride, (int64_t)row_bytes(w->type, w->columns), INT32_MAX)))
        return fail(error, "tensor %s has an impossible row stride", w->name);
    if (w->expert_stride && (w->row_stride || !within((int64_t)w->expert_stride, (int64_t)matrix_bytes(w), 1LL << 46)))
        return fail(error, "tensor %s has an impossible stride between experts", w->name);
    if (!w->row_stride && (w->offset | w->expert_stride) % (w->type == TYPE_F32 ? 4 : 2))
        return fail(error, "tensor %s is not aligned in its file", w->name);
    return NORIA_OK;
}

static bool is_cache_type(uint32_t type) { return type == TYPE_F16 || type == TYPE_Q8_0; }

static noria_status check_state(const noria_state *s, noria_error *error) {
    if (s->kind == NORIA_STATE_PAGED_ENTRIES && s->type == TYPE_F16 && within(s->ratio, 1, NORIA_MAX_RATIO))
        return expect_latent_size(s->head_size, error);
    if (s->kind != NORIA_STATE_PAGED_KV || !is_cache_type(s->type) || !is_cache_type(s->value_type))
        return fail(error, "the program has a state of an unsupported kind or type");
    if (!within(s->head_size, 8, NORIA_MAX_HEAD_SIZE) || s->head_size % 8)
        return fail(error, "a head size of %d is not supported; it must be a multiple of 8, up to %d", s->head_size,
                    NORIA_MAX_HEAD_SIZE);
    if (s->head_size % block_values(s->type) || s->head_size % block_values(s->value_type))
        return fail(error, "8-bit keys and values need a head size that is a multiple of 32, not %d", s->head_size);
    if (!within(s->heads, 1, MAX_DIMENSION / s->head_size))
        return fail(error, "%d key and value heads are not supported", s->heads);
    return NORIA_OK;
}

static noria_status check_tables(const noria_program *p, noria_error *error) {
    if (!within(p->n_files, 0, MAX_ITEMS) || !within(p->n_weights, 0, MAX_ITEMS) ||
        !within(p->n_states, 0, MAX_ITEMS) || !within(p->n_buffers, 1, MAX_ITEMS) || !within(p->n_ops, 1, MAX_ITEMS))
        return fail(error, "the program is empty or too large");
    if ((p->n_files && !p->files) || (p->n_weights && !p->weights) || (p->n_states && !p->states) || !p->buffers ||
        !p->ops)
        return fail(error, "the program lacks one of its tables");
    for (int32_t i = 0; i < p->n_files; i++)
        if (!p->files[i]) return fail(error, "file %d of the program has no path", i);
    for (int32_t i = 0; i < p->n_weights; i++) TRY(check_weight(p, &p->weights[i], error));
    for (int32_t i = 0; i < p->n_states; i++) TRY(check_state(&p->states[i], error));
    if (!within(p->n_fixed_states, 0, MAX_ITEMS) || (p->n_fixed_states && !p->fixed_states))
        return fail(error, "the program lacks its table of fixed states");
    for (const noria_fixed_state *s = p->fixed_states; s < p->fixed_states + p->n_fixed_states; s++)
        if (s->values < 0 || !within(s->row_values, 0, MAX_DIMENSION) || !within(s->tail, 0, MAX_TAIL))
            return fail(error, "the program has a fixed state of an unsupported size");
    for (int32_t i = 0; i < p->n_buffers; i++)
        if (!within(p->buffers[i].width, 1, MAX_DIMENSION))
            return fail(error, "buffer %d of the program has the unsupported width %d", i, p->buffers[i].width);
    return NORIA_OK;
}

static noria_status expect_gate(checker *c, noria_gate gate, float limit) {
    REQUIRE(c, within(gate, NORIA_NO_GATE, NORIA_SHIFTED_SILU), "has an unknown gate");
    REQUIRE(c, limit >= 0, "has a gate with the limit %g", limit);
    return NORIA_OK;
}

static noria_status expect_routing(checker *c, const noria_op *op, int32_t buffer) {
    REQUIRE(c, indexes(buffer, c->program->n_buffers) && c->contents[buffer] > 0, "needs a buffer that a route wrote");
    REQUIRE(c, buffer_of(c, buffer)->outputs_only == buffer_of(c, op->input)->outputs_only,
            "has a routing for other rows than its input's");
    return NORIA_OK;
}

static noria_status check_embed(checker *c, const noria_op *op) {
    REQUIRE(c, !buffer_of(c, op->output)->outputs_only, "embeds into a buffer of outputs");
    TRY(expect_shape(c, op->embed.table, buffer_of(c, op->output)->width, ANY, 1));
    REQUIRE(c, within(op->embed.first_token, 0, MAX_DIMENSION), "has a table that starts at token %d",
            op->embed.first_token);
    return expect_finite(c, op->embed.scale);
}

static noria_status check_matmul(checker *c, const noria_op *op) {
    const noria_matmul *m = &op->matmul;
    int32_t columns = buffer_of(c, op->input)->width, output = buffer_of(c, op->output)->width;
    bool gated = m->gate != NORIA_NO_GATE;
    TRY(expect_gate(c, m->gate, m->limit));
    REQUIRE(c, gated ? m->n_parts == 2 : within(m->n_parts, 1, NORIA_MAX_PARTS), "has %d matrices", m->n_parts);
    TRY(expect_norm(c, m->norm, columns));
    int64_t width = 0;
    for (int32_t i = 0; i < m->n_parts; i++) {
        TRY(expect_shape(c, m->weights[i], columns, gated || m->n_parts == 1 ? output : ANY, 1));
        int32_t rows = weight_of(c, m->weights[i])->rows;
        TRY(expect_optional_vector(c, m->biases[i], rows));
        TRY(expect_optional_vector(c, m->factors[i], 1));
        width += rows;
    }
    if (!gated && width != output)
        return fail(c->error, "tensor %s and its neighbours have %lld rows where the model needs %d",
                    weight_of(c, m->weights[0])->name, (long long)width, output);
    if (m->routing != NORIA_NONE) {
        REQUIRE(c, m->n_parts == 1 && m->biases[0] == NORIA_NONE, "weighs more than one plain matrix by a routing");
        TRY(expect_routing(c, op, m->routing));
        TRY(expect_width(c, m->routing, 2));
    }
    return expect_finite(c, m->scale);
}

static noria_status check_supply(checker *c, const noria_op *op) {
    const noria_attention *a = &op->attention;
    REQUIRE(c, indexes(a->state, c->program->n_states) && c->program->states[a->state].kind == NORIA_STATE_PAGED_KV,
            "names a state that does not exist");
    REQUIRE(c, within(a->supply, NORIA_KEYS_AND_VALUES, NORIA_NOTHING), "has an unknown supply of keys");
    REQUIRE(c, !a->exclusive || (a->supply == NORIA_KEYS_AND_VALUES && a->value_norm.weight == NORIA_NONE),
            "is exclusive, but has no plain values of its own");
    const noria_op **writer = &c->writers[a->state];
    if (a->supply == NORIA_NOTHING) {
        REQUIRE(c, *writer && (*writer)->place == op->place, "reads a state that nothing has filled on its device");
        return NORIA_OK;
    }
    REQUIRE(c, !buffer_of(c, op->input)->outputs_only, "attends over a buffer of outputs");
    REQUIRE(c, !*writer, "shares its state with an earlier one");
    *writer = op;
    return NORIA_OK;
}

static noria_status check_attention(checker *c, const noria_op *op) {
    const noria_attention *a = &op->attention;
    TRY(check_supply(c, op));
    const noria_state *state = &c->program->states[a->state];
    REQUIRE(c, a->heads > 0 && a->heads % state->heads == 0, "cannot share %d key and value heads among %d query heads",
            state->heads, a->heads);
    int64_t supplied = a->supply == NORIA_NOTHING ? 0 : a->supply == NORIA_KEYS ? state->heads : 2 * state->heads;
    TRY(expect_width(c, op->input, ((int64_t)a->heads * (1 + a->gated) + supplied) * state->head_size));
    TRY(expect_width(c, op->output, (int64_t)a->heads * state->head_size));
    TRY(expect_norm(c, a->query_norm, state->head_size));
    TRY(expect_norm(c, a->key_norm, state->head_size));
    TRY(expect_norm(c, a->value_norm, state->head_size));
    TRY(expect_optional_vector(c, a->sinks, a->heads));
    REQUIRE(c, a->window >= 0, "has a window of %d", a->window);
    REQUIRE(c, isfinite(a->score_cap) && a->score_cap >= 0, "caps its scores at %g", a->score_cap);
    TRY(expect_optional_vector(c, a->rope_frequencies, ANY));
    REQUIRE(c, a->rope_frequencies == NORIA_NONE || 2 * weight_of(c, a->rope_frequencies)->columns <= state->head_size,
            "rotates more values than a head of %d holds", state->head_size);
    REQUIRE(c, within(a->rope_style, NORIA_ROPE_PAIRS, NORIA_ROPE_HALVES), "has an unknown rope style");
    TRY(expect_finite(c, a->rope_magnitude));
    return expect_finite(c, a->scale);
}

static noria_status check_route(checker *c, const noria_op *op) {
    const noria_route *r = &op->route;
    int32_t columns = buffer_of(c, op->input)->width;
    TRY(expect_norm(c, r->norm, columns));
    TRY(expect_shape(c, r->router, columns, ANY, 1));
    const noria_weight *router = weight_of(c, r->router);
    if (!within(r->used, 1, NORIA_MAX_USED_EXPERTS) || r->used > router->rows || router->rows > MAX_EXPERTS)
        return fail(c->error, "tensor %s cannot route to %d of %d experts (at most %d are supported)", router->name,
                    r->used, router->rows, NORIA_MAX_USED_EXPERTS);
    REQUIRE(c, within(r->scoring, NORIA_SOFTMAX, NORIA_SQRT_SOFTPLUS), "has an unknown scoring");
    TRY(expect_optional_vector(c, r->bias, router->rows));
    TRY(expect_optional_vector(c, r->selection_bias, router->rows));
    TRY(expect_optional_vector(c, r->table, ANY));
    REQUIRE(c, r->table == NORIA_NONE || weight_of(c, r->table)->columns % r->used == 0, "has a ragged table");
    if (!within(r->groups, 1, NORIA_MAX_EXPERT_GROUPS) || router->rows % r->groups ||
        !within(r->used_groups, 1, r->groups) || r->used > router->rows / r->groups * r->used_groups ||
        !within(r->judged_by, 1, router->rows > r->groups ? 2 : 1))
        return fail(c->error, "tensor %s cannot route to %d of %d experts within %d of %d groups", router->name,
                    r->used, router->rows, r->used_groups, r->groups);
    return expect_width(c, op->output, 2 * r->used);
}

/* A shared expert may add to the output before the sum. */
static bool is_summed_later(const checker *c, const noria_op *op) {
    return op->summed || (c->op + 1 < c->program->n_ops && op[1].summed && op[1].output == op->output);
}

static noria_status check_experts(checker *c, const noria_op *op) {
    const noria_experts *e = &op->experts;
    int32_t columns = buffer_of(c, op->input)->width;
    TRY(expect_routing(c, op, e->routing));
    if (e->lookahead != NORIA_NONE) TRY(expect_routing(c, op, e->lookahead));
    REQUIRE(c, e->activation != NORIA_NO_GATE, "has no activation");
    TRY(expect_gate(c, e->activation, e->limit));
    TRY(expect_norm(c, e->norm, columns));
    TRY(expect_shape(c, e->gate, columns, ANY, is_summed_later(c, op) ? ANY : c->contents[e->routing]));
    int32_t hidden = weight_of(c, e->gate)->rows, experts = weight_of(c, e->gate)->experts;
    REQUIRE(c, within(e->first_expert, 0, c->contents[e->routing] - experts), "holds experts that its router lacks");
    TRY(expect_shape(c, e->up, columns, hidden, experts));
    TRY(expect_shape(c, e->down, hidden, buffer_of(c, op->output)->width, experts));
    for (int32_t i = 0, routed = c->contents[e->routing]; i < NORIA_MAX_PARTS; i++) {
        int64_t values = (int64_t)routed * (i < 2 ? hidden : weight_of(c, e->down)->rows);
        TRY(expect_optional_vector(c, e->biases[i], values > MAX_DIMENSION ? 0 : (int32_t)values));
        TRY(expect_optional_vector(c, e->factors[i], routed));
    }
    return expect_finite(c, e->scale);
}

static noria_status check_blend(checker *c, const noria_op *op) {
    const noria_blend *blend = &op->blend;
    int32_t width = buffer_of(c, op->input)->width;
    REQUIRE(c, within(blend->curve, NORIA_STRAIGHT, NORIA_CURVE_TANH), "has an unknown curve");
    REQUIRE(c, !blend->keep || c->contents[op->output] == VALUES, "keeps buffer %d, which holds no values", op->output);
    TRY(expect_norm(c, blend->norm, ANY));
    REQUIRE(c, blend->norm.weight == NORIA_NONE || width % weight_of(c, blend->norm.weight)->columns == 0,
            "has a norm that does not divide its %d values", width);
    if (blend->factors != NORIA_NONE)
        REQUIRE(c,
                indexes(blend->factors, c->program->n_buffers) && c->contents[blend->factors] == VALUES &&
                    blend->factors != op->output &&
                    within(blend->first_factor, 0, buffer_of(c, blend->factors)->width - width) &&
                    buffer_of(c, blend->factors)->outputs_only == buffer_of(c, op->output)->outputs_only,
                "cannot take its factors from buffer %d", blend->factors);
    TRY(expect_optional_vector(c, blend->bias, width));
    TRY(expect_finite(c, blend->slope + blend->scale + blend->keep));
    return expect_width(c, op->output, width);
}

/* All heads' columns lie in one of the operation's inputs, and before `limit`. */
static noria_status expect_columns(checker *c, const noria_op *op, noria_head_columns at, int32_t size, int64_t limit) {
    const noria_delta_rule *d = &op->delta_rule;
    REQUIRE(c, at.first >= 0 && at.key_stride >= 0 && at.member_stride >= 0, "counts columns backwards");
    int64_t end = at.first + (d->key_heads - 1LL) * at.key_stride + (d->members - 1LL) * at.member_stride + size;
    input_column start = locate_column(c->program, op, at.first);
    REQUIRE(c,
            start.buffer != NORIA_NONE && start.column + end - at.first <= buffer_of(c, start.buffer)->width &&
                end <= limit,
            "reads columns that its inputs or its ring lack");
    return NORIA_OK;
}

static noria_status check_delta_inputs(checker *c, const noria_op *op, const noria_fixed_state *state) {
    const noria_delta_rule *d = &op->delta_rule;
    int64_t width = buffer_of(c, op->input)->width;
    for (const int32_t *more = d->more_inputs; more < d->more_inputs + NORIA_MAX_PARTS; more++) {
        if (*more == NORIA_NONE) continue;
        REQUIRE(c,
                indexes(*more, c->program->n_buffers) && c->contents[*more] == VALUES && *more != op->output &&
                    !buffer_of(c, *more)->outputs_only,
                "cannot read buffer %d", *more);
        width += buffer_of(c, *more)->width;
    }
    REQUIRE(c, state->row_values <= width, "keeps more columns than its inputs have");
    int32_t key_gates = d->per_channel ? d->key_size : 1, value_gates = d->per_channel ? d->value_size : 1;
    TRY(expect_columns(c, op, d->queries, d->key_size, state->row_values));
    TRY(expect_columns(c, op, d->keys, d->key_size, state->row_values));
    TRY(expect_columns(c, op, d->values, d->value_size, state->row_values));
    TRY(expect_columns(c, op, d->decays, key_gates, state->row_values));
    TRY(expect_columns(c, op, d->erases, key_gates, state->row_values));
    TRY(expect_columns(c, op, d->writes, value_gates, state->row_values));
    return expect_columns(c, op, d->gates, d->value_size, width);
}

static noria_status check_delta_rule(checker *c, const noria_op *op) {
    const noria_delta_rule *d = &op->delta_rule;
    for (int i = 0; i < 2; i++) {
        int32_t size = i ? d->value_size : d->key_size;
        if (!within(size, 16, NORIA_MAX_DELTA_SIZE) || size % 16)
            return fail(c->error, "a recurrent head size of %d is not supported; it must be a multiple of 16, up to %d",
                        size, NORIA_MAX_DELTA_SIZE);
    }
    int64_t heads = (int64_t)d->key_heads * d->members, keys = (int64_t)d->key_heads * d->key_size;
    REQUIRE(c, d->members > 0 && within(heads, 1, 1 << 15), "has an unsupported number of heads");
    const noria_fixed_state *state;
    TRY(take_fixed_state(c, op, heads * d->key_size * d->value_size, &state));
    REQUIRE(c, state->tail < DELTA_MOST_TAPS, "has a convolution of more than %d taps", DELTA_MOST_TAPS);
    TRY(check_delta_inputs(c, op, state));
    TRY(expect_vector(c, d->query_taps, keys * (state->tail + 1)));
    TRY(expect_vector(c, d->key_taps, keys * (state->tail + 1)));
    TRY(expect_vector(c, d->value_taps, heads * d->value_size * (state->tail + 1)));
    TRY(expect_vector(c, d->rates, d->per_channel ? keys : heads));
    TRY(expect_vector(c, d->decay_biases, d->per_channel ? keys : heads));
    TRY(expect_vector(c, d->norm.weight, d->value_size));
    TRY(expect_norm(c, d->norm, d->value_size));
    return expect_width(c, op->output, heads * d->value_size);
}

static noria_status check_decaying_sum(checker *c, const noria_op *op) {
    int32_t width = buffer_of(c, op->output)->width;
    const noria_fixed_state *state;
    TRY(take_fixed_state(c, op, width, &state));
    REQUIRE(c, state->row_values == 2 * width, "must keep its keys and values in its ring");
    TRY(expect_vector(c, op->decaying_sum.decays, width));
    return expect_width(c, op->input, 3 * width);
}

static noria_status check_select(checker *c, const noria_op *op) {
    REQUIRE(c, !buffer_of(c, op->input)->outputs_only && buffer_of(c, op->output)->outputs_only,
            "must select from a buffer of rows into a buffer of outputs");
    return expect_width(c, op->output, buffer_of(c, op->input)->width);
}

static noria_status check_buffers(checker *c, const noria_op *op) {
    REQUIRE(c, indexes(op->output, c->program->n_buffers), "writes a buffer that does not exist");
    if (op->kind == NORIA_OP_EMBED) return NORIA_OK;
    REQUIRE(c, indexes(op->input, c->program->n_buffers), "reads a buffer that does not exist");
    REQUIRE(c, op->input != op->output || op->kind == NORIA_OP_EXPERTS || op->kind == NORIA_OP_BLEND,
            "writes the buffer that it reads");
    REQUIRE(c, c->contents[op->input] != UNDEFINED, "reads buffer %d, which holds nothing", op->input);
    if (op->kind == NORIA_OP_SELECT) return NORIA_OK;
    REQUIRE(c, c->contents[op->input] == VALUES, "computes with a routing");
    REQUIRE(c, buffer_of(c, op->input)->outputs_only == buffer_of(c, op->output)->outputs_only,
            "mixes a buffer of rows with a buffer of outputs");
    bool adds = (op->kind == NORIA_OP_EXPERTS && !op->experts.replace) ||
                (op->kind == NORIA_OP_MATMUL && op->matmul.accumulate);
    REQUIRE(c, !adds || c->contents[op->output] == VALUES, "adds to buffer %d, which holds no values", op->output);
    return NORIA_OK;
}

static noria_status check_op(checker *c, const noria_op *op) {
    static op_check *const checks[] = {
        [NORIA_OP_EMBED] = check_embed,
        [NORIA_OP_MATMUL] = check_matmul,
        [NORIA_OP_ATTENTION] = check_attention,
        [NORIA_OP_ROUTE] = check_route,
        [NORIA_OP_EXPERTS] = check_experts,
        [NORIA_OP_SELECT] = check_select,
        [NORIA_OP_BLEND] = check_blend,
        [NORIA_OP_DELTA_RULE] = check_delta_rule,
        [NORIA_OP_DECAYING_SUM] = check_decaying_sum,
        [NORIA_OP_GROUPED] = check_grouped,
        [NORIA_OP_STORE] = check_store,
        [NORIA_OP_INDEX] = check_index,
        [NORIA_OP_LATENT] = check_latent,
        [NORIA_OP_STREAMS] = check_streams,
    };
    REQUIRE(c, indexes((int32_t)op->kind, sizeof checks / sizeof *checks), "is of an unknown kind");
    REQUIRE(c, indexes((int32_t)op->place, N_PLACES), "has an unknown place");
    REQUIRE(c, !op->summed || op->kind != NORIA_OP_ROUTE, "sums a routing over the ranks");
    if (op->fixed_state != NORIA_NONE) {
        REQUIRE(c, indexes(op->fixed_state, c->program->n_fixed_states) && !c->fixed_state_taken[op->fixed_state],
                "names a fixed state that does not exist or is another's");
        c->fixed_state_taken[op->fixed_state] = true;
    }
    TRY(check_buffers(c, op));
    TRY(checks[op->kind](c, op));

    if (op->kind == NORIA_OP_ATTENTION) c->contents[op->input] = UNDEFINED;
    c->contents[op->output] = op->kind == NORIA_OP_ROUTE    ? weight_of(c, op->route.router)->rows
                              : op->kind == NORIA_OP_INDEX  ? CHOICES
                              : op->kind == NORIA_OP_SELECT ? c->contents[op->input]
                                                            : VALUES;
    return NORIA_OK;
}

static noria_status check_ops(checker *c) {
    const noria_program *p = c->program;
    for (c->op = 0; c->op < p->n_ops; c->op++) TRY(check_op(c, &p->ops[c->op]));
    if (buffer_of(c, p->ops[p->n_ops - 1].output)->outputs_only) return NORIA_OK;
    return fail(c->error, "the program's last operation must write a buffer of outputs");
}

noria_status program_validate(const noria_program *program, noria_error *error) {
    TRY(check_tables(program, error));
    checker c = {.program = program,
                 .contents = calloc((size_t)program->n_buffers, sizeof(int32_t)),
                 .writers = calloc((size_t)program->n_states + 1, sizeof(noria_op *)),
                 .fixed_state_taken = calloc((size_t)program->n_fixed_states + 1, sizeof(bool)),
                 .error = error};
    noria_status status = c.contents && c.writers && c.fixed_state_taken ? check_ops(&c) : out_of_memory(error);
    free(c.contents);
    free(c.writers);
    free(c.fixed_state_taken);
    return status;
}

noria_status settings_validate(const noria_settings *s, noria_error *error) {
    if (!within(s->threads, 1, MAX_THREADS))
        return fail(error, "%d threads are not supported; use 1 to %d", s->threads, MAX_THREADS);
    if (!within(s->max_rows, 1, MAX_ITEMS) || !within(s->max_outputs, 1, MAX_ITEMS) ||
        !within(s->max_sequences, 1, MAX_ITEMS))
        return fail(error, "a step's rows, outputs and sequences must each be limited to between 1 and %d", MAX_ITEMS);
    if (!within(s->max_pages, 1, INT32_MAX / NORIA_PAGE_POSITIONS))
        return fail(error, "a pool of %d pages is not supported", s->max_pages);
    if (!within(s->max_slots, 0, MAX_ITEMS)) return fail(error, "a pool of %d slots is not supported", s->max_slots);
    if (!within(s->load_mode, NORIA_LOAD_MAPPED, NORIA_LOAD_DIRECT) ||
        !within(s->repack, NORIA_REPACK_AUTO, NORIA_REPACK_OFF))
        return fail(error, "the settings have an unknown load or repack mode");
    return NORIA_OK;
}
