/* Where each weight is, and its move from the file's layout to the packed one. */
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "os.h"
#include "program.h"

enum { PACK_TASK_BYTES = HUGE_PAGE_BYTES };
/* Packing saves up to a fifth of a step, and its cost, mostly first touches, varies tenfold between machines.
 * A fixed share of the time keeps short runs from losing more than that share. */
static const double PACKING_SHARE = 0.04;
static const double SLOW_SECONDS_PER_BYTE = 1e-9;

static size_t packed_matrix_bytes(const backend *b, const matrix *m) {
    return (size_t)CEIL_DIV(m->rows, b->kernels->panel_rows) * b->kernels->panel_bytes(m->type, m->columns);
}

/* 0 for a weight that stays as it is. */
static size_t packed_bytes(const backend *b, int32_t index) {
    const cpu_weight *w = &b->weights[index];
    return w->multiplied ? ROUND_UP((size_t)b->program->weights[index].experts * packed_matrix_bytes(b, &w->first), 64)
                         : 0;
}

noria_status load_weights(backend *b, noria_error *error) {
    const noria_program *program = b->program;
    if (!(b->weights = calloc((size_t)program->n_weights + 1, sizeof *b->weights))) return out_of_memory(error);
    for (const noria_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->place != NORIA_ON_CPU) continue;
        int32_t used[MAX_OP_WEIGHTS];
        for (int i = 0, count = op_weights(op, used); i < count; i++) {
            const noria_weight *w = &program->weights[used[i]];
            const void *data = NULL;
            if (!b->setup->streamed[used[i]]) TRY(weight_resident(b->setup->store, used[i], &data, error));
            b->weights[used[i]].first = (matrix){data, w->type, w->columns, w->rows, false};
            b->weights[used[i]].multiplied |= data && w->rows > 1 && op->kind != NORIA_OP_EMBED;
        }
    }
    if (b->setup->settings->repack == NORIA_REPACK_OFF) return NORIA_OK;
    for (int32_t i = 0; i < program->n_weights; i++) b->packing.size += packed_bytes(b, i);
    /* One range, so that small matrices are in huge pages too. Without it the file's layout gives the same answer. */
    if (!(b->packing.memory = os_reserve(b->packing.size))) b->packing.next = program->n_weights;
    return NORIA_OK;
}

void free_weights(backend *b) {
    os_release(b->packing.memory, b->packing.size);
    free(b->weights);
}

matrix matrix_of(const backend *b, int32_t weight, int32_t expert) {
    matrix m = b->weights[weight].first;
    if (expert)
        m.data +=
            (size_t)expert * (m.packed ? packed_matrix_bytes(b, &m) : weight_resident_stride(b->setup->store, weight));
    return m;
}

typedef struct {
    backend *b;
    int32_t weight, task_rows, tasks_per_matrix;
    uint8_t *out;
    bool halves;
} pack_job;

/* Routers are stored as F32, but trained as BF16. Packed as that, they give the same bits for half the reading. */
static bool fits_halves(const backend *b, int32_t index) {
    const matrix *m = &b->weights[index].first;
    if (m->type != TYPE_F32 || b->program->weights[index].experts > 1) return false;
    size_t panel_bytes = b->kernels->panel_bytes(TYPE_BF16, m->columns),
           size = m->rows * row_bytes(m->type, m->columns);
    if (!panel_bytes || panel_bytes > b->kernels->scratch_bytes) return false;
    for (size_t at = 0; at < size; at += sizeof(float))
        if (m->data[at] | m->data[at + 1]) return false;
    return true;
}

static void pack_halves(const pack_job *job, const matrix *m, int32_t first, int32_t end, uint8_t *scratch) {
    const cpu_kernels *k = job->b->kernels;
    for (int32_t row = first; row < end; row += k->panel_rows) {
        matrix panel = {scratch, TYPE_BF16, m->columns, MIN(k->panel_rows, end - row), false};
        const uint8_t *values = m->data + row * row_bytes(m->type, m->columns);
        for (size_t i = 0; i < (size_t)panel.rows * m->columns; i++) memcpy(scratch + 2 * i, values + 4 * i + 2, 2);
        k->pack(&panel, 0, panel.rows, job->out + row * row_bytes(TYPE_BF16, m->columns));
    }
}

static void pack_task(void *context, int task, int member) {
    const pack_job *job = context;
    int32_t expert = task / job->tasks_per_matrix, first = task % job->tasks_per_matrix * job->task_rows;
    matrix m = matrix_of(job->b, job->weight, expert);
    int32_t end = MIN(first + job->task_rows, m.rows);
    if (job->halves)
        pack_halves(job, &m, first, end, scratch_of(job->b, member));
    else
        job->b->kernels->pack(&m, first, end, job->out + (size_t)expert * packed_matrix_bytes(job->b, &m));
    size_t stride = row_bytes(m.type, m.columns), start = (size_t)(m.data - job->b->weights[job->weight].first.data);
    weight_release(job->b->setup->store, job->weight, start + first * stride, (size_t)(end - first) * stride);
}

static void pack_weight(backend *b, int32_t index) {
    cpu_weight *w = &b->weights[index];
    size_t size = packed_bytes(b, index);
    if (!size) return;
    int32_t task_panels = (int32_t)CEIL_DIV(PACK_TASK_BYTES, b->kernels->panel_bytes(w->first.type, w->first.columns));
    pack_job job = {
        b, index, task_panels * b->kernels->panel_rows, 0, b->packing.memory + b->packing.used, fits_halves(b, index)};
    job.tasks_per_matrix = CEIL_DIV(w->first.rows, job.task_rows);
    team_run(b->team, pack_task, &job, b->program->weights[index].experts * job.tasks_per_matrix);
    if (job.halves) w->first.type = TYPE_BF16, size = packed_bytes(b, index);
    weight_lock_copy(b->setup->store, job.out, size);
    w->first.data = job.out;
    w->first.packed = true;
    b->packing.used += size;
}

void pack_all_weights(backend *b) {
    while (b->packing.next < b->program->n_weights && !is_cancelled(b->setup->settings->control))
        pack_weight(b, b->packing.next++);
}

void pack_some_weights(backend *b) {
    packing *p = &b->packing;
    while (p->next < b->program->n_weights &&
           p->seconds_spent + (double)packed_bytes(b, p->next) * SLOW_SECONDS_PER_BYTE <=
               PACKING_SHARE * p->narrow_seconds) {
        double start = os_seconds();
        pack_weight(b, p->next++);
        p->seconds_spent += os_seconds() - start;
    }
}

enum { EXPERT_MATRICES = 3 };

typedef struct {
    backend *b;
    matrix matrices[EXPERT_MATRICES];
    int32_t shares; /* of each matrix */
} expert_job;

/* A packed panel takes the bytes that its rows took, so it goes through the scratch and back. */
static void pack_in_place(void *context, int task, int member) {
    const expert_job *job = context;
    const cpu_kernels *k = job->b->kernels;
    matrix m = job->matrices[task / job->shares];
    int32_t panels = m.rows / k->panel_rows, share = task % job->shares;
    size_t size = k->panel_bytes(m.type, m.columns);
    uint8_t *data = (uint8_t *)m.data, *scratch = scratch_of(job->b, member);
    for (int32_t i = share * panels / job->shares; i < (share + 1) * panels / job->shares; i++) {
        m.data = data + i * size;
        k->pack(&m, 0, k->panel_rows, scratch);
        memcpy(data + i * size, scratch, size);
    }
}

void cpu_pack_expert(backend *b, int32_t op, expert_ref *expert) {
    if (b->setup->settings->repack == NORIA_REPACK_OFF) return;
    const noria_experts *stacks = &b->program->ops[op].experts;
    const int32_t weights[] = {stacks->gate, stacks->up, stacks->down};
    const void *data[] = {expert->gate, expert->up, expert->down};
    expert_job job = {.b = b, .shares = b->threads};
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        matrix *m = &job.matrices[i];
        *m = matrix_of(b, weights[i], 0);
        m->data = data[i];
        size_t size = b->kernels->panel_bytes(m->type, m->columns);
        if (!size || size > b->kernels->scratch_bytes || m->rows % b->kernels->panel_rows) return;
    }
    team_run(b->team, pack_in_place, &job, EXPERT_MATRICES * job.shares);
    expert->packed = true;
}
