#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "weights.h"

static int keep_present(const int32_t *indexes, int count, int32_t *out) {
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (indexes[i] != NORIA_NONE) out[kept++] = indexes[i];
    return kept;
}

int op_reads(const noria_op *op, int32_t out[MAX_OP_READS]) {
    switch (op->kind) {
        case NORIA_OP_EMBED:
            return 0;
        case NORIA_OP_MATMUL: {
            const noria_matmul *m = &op->matmul;
            return keep_present((int32_t[]){op->input, m->accumulate ? op->output : NORIA_NONE, m->routing}, 3, out);
        }
        case NORIA_OP_EXPERTS: {
            const noria_experts *e = &op->experts;
            int32_t sum = e->replace ? NORIA_NONE : op->output;
            return keep_present((int32_t[]){op->input, sum, e->routing, e->lookahead}, 4, out);
        }
        case NORIA_OP_BLEND:
            return keep_present((int32_t[]){op->input, op->blend.keep ? op->output : NORIA_NONE, op->blend.factors}, 3,
                                out);
        case NORIA_OP_DELTA_RULE:
            out[0] = op->input;
            return 1 + keep_present(op->delta_rule.more_inputs, NORIA_MAX_PARTS, out + 1);
        case NORIA_OP_INDEX:
            return keep_present((int32_t[]){op->input, op->index.head_weights}, 2, out);
        case NORIA_OP_LATENT:
            return keep_present((int32_t[]){op->input, op->latent.chosen, op->latent.recent}, 3, out);
        case NORIA_OP_STREAMS: {
            bool mixes_output = !op->streams.collapse && op->streams.mixes != NORIA_NONE;
            return keep_present((int32_t[]){op->input, op->streams.mixes, mixes_output ? op->output : NORIA_NONE}, 3,
                                out);
        }
        default:
            return keep_present(&op->input, 1, out);
    }
}

int op_weights(const noria_op *op, int32_t out[MAX_OP_WEIGHTS]) {
    switch (op->kind) {
        case NORIA_OP_EMBED:
            return keep_present(&op->embed.table, 1, out);
        case NORIA_OP_MATMUL: {
            const noria_matmul *m = &op->matmul;
            int count = keep_present(&m->norm.weight, 1, out);
            count += keep_present(m->weights, m->n_parts, out + count);
            count += keep_present(m->factors, m->n_parts, out + count);
            return count + keep_present(m->biases, m->n_parts, out + count);
        }
        case NORIA_OP_ATTENTION: {
            const noria_attention *a = &op->attention;
            int32_t all[] = {a->query_norm.weight, a->key_norm.weight, a->value_norm.weight, a->rope_frequencies,
                             a->sinks};
            return keep_present(all, sizeof all / sizeof *all, out);
        }
        case NORIA_OP_ROUTE: {
            const noria_route *r = &op->route;
            return keep_present((int32_t[]){r->norm.weight, r->router, r->bias, r->selection_bias, r->table}, 5, out);
        }
        case NORIA_OP_EXPERTS: {
            const noria_experts *e = &op->experts;
            int count = keep_present((int32_t[]){e->norm.weight, e->gate, e->up, e->down}, 4, out);
            count += keep_present(e->factors, NORIA_MAX_PARTS, out + count);
            return count + keep_present(e->biases, NORIA_MAX_PARTS, out + count);
        }
        case NORIA_OP_BLEND:
            return keep_present((int32_t[]){op->blend.norm.weight, op->blend.bias}, 2, out);
        case NORIA_OP_DELTA_RULE: {
            const noria_delta_rule *d = &op->delta_rule;
            return keep_present(
                (int32_t[]){d->query_taps, d->key_taps, d->value_taps, d->rates, d->decay_biases, d->norm.weight}, 6,
                out);
        }
        case NORIA_OP_DECAYING_SUM:
            return keep_present(&op->decaying_sum.decays, 1, out);
        case NORIA_OP_GROUPED:
            return keep_present(&op->grouped.stack, 1, out);
        case NORIA_OP_STORE:
            return keep_present((int32_t[]){op->store.gate_biases, op->store.norm.weight, op->store.rope_frequencies},
                                3, out);
        case NORIA_OP_INDEX:
            return keep_present(&op->index.rope_frequencies, 1, out);
        case NORIA_OP_LATENT:
            return keep_present(
                (int32_t[]){op->latent.sinks, op->latent.query_norm.weight, op->latent.rope_frequencies}, 3, out);
        case NORIA_OP_STREAMS:
            return keep_present((int32_t[]){op->streams.bases, op->streams.scales}, 2, out);
        default:
            return 0;
    }
}

int32_t op_fills(const noria_op *op) {
    if (op->kind == NORIA_OP_ATTENTION && op->attention.supply != NORIA_NOTHING) return op->attention.state;
    return op->kind == NORIA_OP_STORE ? op->store.state : NORIA_NONE;
}

int32_t program_vocabulary(const noria_program *program) {
    int32_t size = INT32_MAX;
    for (const noria_op *op = program->ops; op < program->ops + program->n_ops; op++)
        if (op->kind == NORIA_OP_EMBED && program->weights[op->embed.table].rows < size)
            size = program->weights[op->embed.table].rows;
    return size;
}

/* Without memory it only adds up the sizes, so one walk both measures and copies. */
typedef struct {
    char *memory;
    size_t used;
} arena;

static void *append(arena *a, const void *source, size_t size) {
    enum { ALIGNMENT = 16 };
    char *copy = a->memory ? a->memory + a->used : NULL;
    if (copy && size) memcpy(copy, source, size);
    a->used += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    return copy;
}

static const char *append_text(arena *a, const char *text) { return append(a, text, strlen(text) + 1); }

static noria_program *copy_into(arena *a, const noria_program *p) {
    noria_program *copy = append(a, p, sizeof *p);
    noria_program fields = *p;
    noria_weight *weights = append(a, p->weights, (size_t)p->n_weights * sizeof *p->weights);
    fields.weights = weights;
    fields.files = append(a, p->files, (size_t)p->n_files * sizeof *p->files);
    fields.buffers = append(a, p->buffers, (size_t)p->n_buffers * sizeof *p->buffers);
    fields.states = append(a, p->states, (size_t)p->n_states * sizeof *p->states);
    fields.fixed_states = append(a, p->fixed_states, (size_t)p->n_fixed_states * sizeof *p->fixed_states);
    fields.ops = append(a, p->ops, (size_t)p->n_ops * sizeof *p->ops);
    for (int32_t i = 0; i < p->n_files; i++) {
        const char *path = append_text(a, p->files[i]);
        if (copy) fields.files[i] = path;
    }
    for (int32_t i = 0; i < p->n_weights; i++) {
        noria_weight w = p->weights[i];
        w.name = append_text(a, w.name);
        w.values = w.file == NORIA_NONE ? append(a, w.values, weight_bytes(&w)) : NULL;
        if (copy) weights[i] = w;
    }
    if (copy) *copy = fields;
    return copy;
}

noria_program *program_copy(const noria_program *program) {
    arena measured = {0};
    copy_into(&measured, program);
    arena filled = {.memory = malloc(measured.used)};
    return filled.memory ? copy_into(&filled, program) : NULL;
}
