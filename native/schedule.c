#include "schedule.h"

#include <stdlib.h>

#include "error.h"

/* Where a buffer's current value came from, at some point of the walk through the program. */
typedef struct {
    int32_t segment;
    bool present[N_PLACES];
} buffer_origin;

static bool is_streamed(const noria_program *p, const noria_op *op, const bool streams_on[N_PLACES]) {
    if (op->kind != NORIA_OP_EXPERTS || !streams_on[op->place]) return false;
    const noria_experts *e = &op->experts;
    return p->weights[e->gate].file != NORIA_NONE && p->weights[e->up].file != NORIA_NONE &&
           p->weights[e->down].file != NORIA_NONE;
}

static void cut_segments(const noria_program *p, const bool streams_on[N_PLACES], schedule *plan) {
    segment *last = NULL;
    for (int32_t i = 0; i < p->n_ops; i++) {
        const noria_op *op = &p->ops[i];
        bool streamed = is_streamed(p, op, streams_on);
        if (!last || last->streamed || streamed || last->place != op->place || op[-1].summed ||
            op[-1].pass_index != op->pass_index) {
            last = &plan->segments[plan->n_segments++];
            *last = (segment){.first_op = i, .place = op->place, .streamed = streamed};
        }
        last->end_op = i + 1;
        plan->runs_on[op->place] = true;
        plan->streams |= streamed;
        if (streamed)
            plan->streamed[op->experts.gate] = plan->streamed[op->experts.up] = plan->streamed[op->experts.down] = true;
    }
}

static noria_status trace_weights(const noria_program *p, const segment *s, schedule *plan, noria_error *error) {
    for (const noria_op *op = p->ops + s->first_op; op < p->ops + s->end_op; op++) {
        int32_t weights[MAX_OP_WEIGHTS];
        for (int i = 0, count = op_weights(op, weights); i < count; i++) {
            bool streamed_here = s->streamed && is_stack_of(&op->experts, weights[i]);
            if (plan->streamed[weights[i]] && !streamed_here)
                return fail(error, "tensor %s cannot be both streamed and resident", p->weights[weights[i]].name);
            plan->uses[weights[i]].on[s->place] = true;
            plan->uses[weights[i]].whole |= op->kind != NORIA_OP_EMBED;
        }
    }
    return NORIA_OK;
}

/* A value that outlives its segment must be kept for every tile, and may have to change device. */
static void trace_buffers(const noria_program *p, int32_t index, buffer_origin *origins, schedule *plan) {
    segment *s = &plan->segments[index];
    s->first_transfer = s->end_transfer = index ? s[-1].end_transfer : 0;
    for (const noria_op *op = p->ops + s->first_op; op < p->ops + s->end_op; op++) {
        int32_t reads[MAX_OP_READS];
        for (int i = 0, count = op_reads(op, reads); i < count; i++) {
            buffer_origin *origin = &origins[reads[i]];
            plan->carried[reads[i]] |= origin->segment != index;
            if (!origin->present[s->place]) plan->transfers[s->end_transfer++] = reads[i];
            origin->present[s->place] = true;
        }
        plan->carried[op->output] |= op->summed || s->streamed;
        origins[op->output] = (buffer_origin){.segment = index};
        origins[op->output].present[s->place] = true;
    }
}

noria_status schedule_build(const noria_program *p, const bool streams_on[N_PLACES], schedule *plan,
                            noria_error *error) {
    *plan = (schedule){.segments = calloc((size_t)p->n_ops, sizeof(segment)),
                       .transfers = calloc((size_t)p->n_ops * MAX_OP_READS, sizeof(int32_t)),
                       .carried = calloc((size_t)p->n_buffers, sizeof(bool)),
                       .streamed = calloc((size_t)p->n_weights + 1, sizeof(bool)),
                       .uses = calloc((size_t)p->n_weights + 1, sizeof(weight_use))};
    if (!plan->segments || !plan->transfers || !plan->carried || !plan->streamed || !plan->uses)
        return out_of_memory(error);
    cut_segments(p, streams_on, plan);
    for (int32_t i = 0; i < plan->n_segments; i++) TRY(trace_weights(p, &plan->segments[i], plan, error));

    buffer_origin *origins = calloc((size_t)p->n_buffers, sizeof *origins);
    if (!origins) return out_of_memory(error);
    for (int32_t i = 0; i < plan->n_segments; i++) trace_buffers(p, i, origins, plan);
    free(origins);
    plan->carried[p->ops[p->n_ops - 1].output] = true;
    return NORIA_OK;
}

void schedule_free(schedule *plan) {
    free(plan->segments);
    free(plan->transfers);
    free(plan->carried);
    free(plan->streamed);
    free(plan->uses);
}
