/* Where each weight is, and its move from the file's layout to the packed one. */
#include <stdlib.h>

#include "cpu.h"
#include "os.h"
#include "program.h"

enum {
    PACK_TASK_BYTES = HUGE_PAGE_BYTES,
    TRIAL_BYTES = 16 << 20, /* packed first to learn the cost, which varies tenfold between machines */
    ORDINARY_REPLY_TOKENS = 128
};
static const double PACKING_SAVES = 0.2; /* of a narrow step */

static size_t packed_matrix_bytes(const backend *b, const matrix *m) {
    return (size_t)CEIL_DIV(m->rows, b->kernels->panel_rows) * b->kernels->panel_bytes(m->type, m->columns);
}

/* 0 for a weight that stays as it is. */
static size_t packed_bytes(const backend *b, int32_t index) {
    const cpu_weight *w = &b->weights[index];
    return w->multiplied ? (size_t)b->program->weights[index].experts * packed_matrix_bytes(b, &w->first) : 0;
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
    for (int32_t i = 0; i < program->n_weights; i++) b->packing.bytes += packed_bytes(b, i);
    return NORIA_OK;
}

void free_weights(backend *b) {
    for (int32_t i = 0; b->weights && i < b->program->n_weights; i++)
        if (b->weights[i].packed_size) os_release((void *)b->weights[i].first.data, b->weights[i].packed_size);
    free(b->weights);
}

matrix matrix_of(const backend *b, int32_t weight, int32_t expert) {
    matrix m = b->weights[weight].first;
    if (expert)
        m.data += (size_t)expert * (m.packed ? packed_matrix_bytes(b, &m) : matrix_bytes(&b->program->weights[weight]));
    return m;
}

typedef struct {
    backend *b;
    int32_t weight, task_rows, tasks_per_matrix;
    uint8_t *out;
} pack_job;

static void pack_task(void *context, int task, int member) {
    (void)member;
    const pack_job *job = context;
    int32_t expert = task / job->tasks_per_matrix, first = task % job->tasks_per_matrix * job->task_rows;
    matrix m = matrix_of(job->b, job->weight, expert);
    int32_t end = MIN(first + job->task_rows, m.rows);
    job->b->kernels->pack(&m, first, end, job->out + (size_t)expert * packed_matrix_bytes(job->b, &m));
    size_t stride = row_bytes(m.type, m.columns);
    weight_release(job->b->setup->store, job->weight, ((size_t)expert * m.rows + first) * stride,
                   (size_t)(end - first) * stride);
}

static void pack_weight(backend *b, int32_t index) {
    cpu_weight *w = &b->weights[index];
    size_t size = packed_bytes(b, index);
    if (!size) return;
    double start = os_seconds();
    int32_t task_panels = (int32_t)CEIL_DIV(PACK_TASK_BYTES, b->kernels->panel_bytes(w->first.type, w->first.columns));
    pack_job job = {b, index, task_panels * b->kernels->panel_rows, 0, os_reserve(size)};
    if (!job.out) return; /* the file's layout gives the same answer */
    job.tasks_per_matrix = CEIL_DIV(w->first.rows, job.task_rows);
    team_run(b->team, pack_task, &job, b->program->weights[index].experts * job.tasks_per_matrix);
    weight_lock_copy(b->setup->store, job.out, size);
    w->first.data = job.out;
    w->first.packed = true;
    w->packed_size = size;
    b->packing.bytes_done += size;
    b->packing.seconds_spent += os_seconds() - start;
}

bool pack_weights(backend *b, double seconds) {
    double deadline = os_seconds() + seconds;
    while (b->packing.next < b->program->n_weights) {
        if (os_seconds() > deadline || is_cancelled(b->setup->settings->control)) return false;
        pack_weight(b, b->packing.next++);
    }
    return true;
}

void pack_if_it_pays(backend *b) {
    packing *p = &b->packing;
    if (!p->narrow_steps) return;
    double step = p->narrow_seconds / p->narrow_steps;
    /* A run is expected to go on for as long as it has run, plus an ordinary reply. */
    double saving = PACKING_SAVES * step * (p->narrow_steps + ORDINARY_REPLY_TOKENS);
    double cost = p->bytes_done < TRIAL_BYTES ? 0 : p->seconds_spent / (double)p->bytes_done * (double)p->bytes;
    if (cost < saving) pack_weights(b, step);
}
