/* A model's life: opening, pages and closing. Steps are in executor.c. */
#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "fixed_state.h"

void noria_control_cancel(noria_control *control, bool cancel) {
    __atomic_store_n(&control->cancel, cancel, __ATOMIC_RELAXED);
}

noria_control noria_control_read(const noria_control *control) {
    return (noria_control){is_cancelled(control), __atomic_load_n(&control->done, __ATOMIC_RELAXED),
                           __atomic_load_n(&control->total, __ATOMIC_RELAXED)};
}

static bool copy_text(const char **text, const char *source) { return !source || (*text = strdup(source)); }

static noria_status copy_inputs(noria_model *m, const noria_program *program, const noria_settings *settings,
                                noria_error *error) {
    m->settings = *settings;
    m->settings.cpu_tier = m->settings.gpu_plugin = m->settings.nccl_library = NULL;
    if (!settings->control) m->settings.control = &m->own_control;
    m->program = program_copy(program);
    m->vocabulary = program_vocabulary(program);
    if (settings->profile) m->profile = calloc((size_t)program->n_ops, sizeof *m->profile);
    m->greedy_tokens = calloc((size_t)settings->max_outputs, sizeof *m->greedy_tokens);
    bool copied = m->program && m->greedy_tokens && (m->profile || !settings->profile) &&
                  copy_text(&m->settings.cpu_tier, settings->cpu_tier) &&
                  copy_text(&m->settings.gpu_plugin, settings->gpu_plugin);
    return copied ? NORIA_OK : out_of_memory(error);
}

/* A page or a slot is the CPU's part followed by the GPU's, for each rank in turn. */
static size_t part_bytes(const device *d, state_unit unit) {
    return d->instance ? (unit == UNIT_PAGE ? d->api->page_bytes : d->api->fixed_bytes)(d->instance) : 0;
}

static size_t own_bytes(const noria_model *m, state_unit unit) {
    return part_bytes(&m->devices[NORIA_ON_CPU], unit) + part_bytes(&m->devices[NORIA_ON_GPU], unit);
}

static noria_status load(noria_model *m, const noria_program *program, const noria_settings *settings,
                         noria_error *error) {
    TRY(program_validate(program, error));
    TRY(settings_validate(settings, error));
    TRY(copy_inputs(m, program, settings, error));
    bool streams_on[N_PLACES] = {[NORIA_ON_CPU] = settings->expert_cache_bytes > 0,
                                 [NORIA_ON_GPU] = settings->gpu_expert_cache_bytes > 0};
    TRY(schedule_build(m->program, streams_on, &m->plan, error));
    TRY(store_open(m->program, &m->settings, &m->plan, &m->notices, &m->store, error));
    backend_setup setup = {.program = m->program,
                           .settings = &m->settings,
                           .store = m->store,
                           .carried = m->plan.carried,
                           .streamed = m->plan.streamed,
                           .profile = m->profile};
    for (int place = 0; place < N_PLACES; place++)
        if (m->plan.runs_on[place]) TRY(device_open(&m->devices[place], place, setup, error));
    if (m->plan.streams) TRY(stream_open(&m->plan, m->devices, &m->notices, &m->stream, error));
    TRY(store_finish_load(m->store, error));
    if (is_cancelled(m->settings.control)) return NORIA_CANCELLED;
    if (!is_sharded(m)) return NORIA_OK;
    size_t unit_bytes[N_UNITS] = {own_bytes(m, UNIT_PAGE), own_bytes(m, UNIT_SLOT)};
    TRY(shard_open(&m->shard, m->program, &m->settings, unit_bytes, error));
    m->vocabulary = m->shard.vocabulary;
    if (!settings->nccl_library || !m->plan.runs_on[NORIA_ON_GPU]) return NORIA_OK;
    for (const noria_op *op = program->ops; op < program->ops + program->n_ops; op++)
        if (op->summed && op->place != NORIA_ON_GPU) return fail(error, "NCCL cannot sum what the CPU computes");
    return shard_link_gpus(&m->shard, settings->nccl_library, &m->devices[NORIA_ON_GPU], &m->notices, error);
}

noria_model *noria_model_open(const noria_program *program, const noria_settings *settings, noria_error *error) {
    noria_model *m = calloc(1, sizeof *m);
    noria_status status = m ? load(m, program, settings, error) : out_of_memory(error);
    if (status == NORIA_OK) return m;
    if (status == NORIA_CANCELLED) fail(error, "cancelled");
    noria_model_close(m);
    return NULL;
}

void noria_model_close(noria_model *m) {
    if (!m) return;
    shard_close(&m->shard);
    for (int place = 0; place < N_PLACES; place++) device_close(&m->devices[place]);
    stream_close(m->stream);
    store_close(m->store);
    schedule_free(&m->plan);
    free((char *)m->settings.cpu_tier);
    free((char *)m->settings.gpu_plugin);
    free(m->profile);
    free(m->greedy_tokens);
    free(m->program);
    free(m);
}

void noria_model_use_idle_time(noria_model *m) {
    if (m->devices[NORIA_ON_CPU].instance) cpu_use_idle_time(m->devices[NORIA_ON_CPU].instance);
}

static uint64_t whole_bytes(const noria_model *m, state_unit unit) {
    return is_sharded(m) ? m->shard.unit_bytes[unit] : own_bytes(m, unit);
}

uint64_t noria_model_page_bytes(const noria_model *m) { return whole_bytes(m, UNIT_PAGE); }
uint64_t noria_model_slot_bytes(const noria_model *m) { return whole_bytes(m, UNIT_SLOT); }

static noria_status move_own_page(noria_model *m, const order *o, char *data, noria_error *error) {
    for (device *d = m->devices; d < m->devices + N_PLACES; data += part_bytes(d++, o->unit)) {
        if (!part_bytes(d, o->unit)) continue;
        if (o->kind == ORDER_READ_PAGE)
            TRY((o->unit == UNIT_PAGE ? d->api->read_page : d->api->read_fixed)(d->instance, o->page, data, error));
        else
            TRY((o->unit == UNIT_PAGE ? d->api->write_page : d->api->write_fixed)(d->instance, o->page, data, error));
        if (o->kind == ORDER_READ_PAGE && o->unit == UNIT_SLOT)
            scrub_slot(m->program, (noria_place)(d - m->devices), o->settled, o->length, data);
    }
    return NORIA_OK;
}

noria_status model_move_page(noria_model *m, const order *o, void *page, noria_error *error) {
    if (!is_sharded(m)) return move_own_page(m, o, page, error);
    if (o->kind == ORDER_WRITE_PAGE) TRY(shard_deal_page(&m->shard, o->unit, page, error));
    TRY(shard_agree(&m->shard, move_own_page(m, o, m->shard.own_page, error), error));
    return o->kind == ORDER_READ_PAGE ? shard_collect_page(&m->shard, o->unit, page, error) : NORIA_OK;
}

static noria_status order_page(noria_model *m, order o, void *page, noria_error *error) {
    if (o.unit == UNIT_SLOT) TRY(expect_slot(o.page, m->settings.max_slots, error));
    if (o.unit == UNIT_PAGE && (o.page < 0 || o.page >= m->settings.max_pages))
        return fail(error, "page %d is outside the pool of %d pages", o.page, m->settings.max_pages);
    if (is_sharded(m)) TRY(shard_pass_order(&m->shard, &o, error));
    return model_move_page(m, &o, page, error);
}

noria_status noria_model_read_page(noria_model *m, int32_t page, void *out, noria_error *error) {
    return order_page(m, (order){.kind = ORDER_READ_PAGE, .page = page}, out, error);
}

noria_status noria_model_write_page(noria_model *m, int32_t page, const void *data, noria_error *error) {
    return order_page(m, (order){.kind = ORDER_WRITE_PAGE, .page = page}, (void *)data, error);
}

noria_status noria_model_read_slot(noria_model *m, int32_t slot, int32_t settled, int32_t length, void *out,
                                   noria_error *error) {
    return order_page(
        m, (order){.kind = ORDER_READ_PAGE, .unit = UNIT_SLOT, .page = slot, .settled = settled, .length = length}, out,
        error);
}

noria_status noria_model_write_slot(noria_model *m, int32_t slot, const void *data, noria_error *error) {
    return order_page(m, (order){.kind = ORDER_WRITE_PAGE, .unit = UNIT_SLOT, .page = slot}, (void *)data, error);
}

/* Rank 0 hears of any failure in an order and reports it, so only a loss of touch ends this early. */
noria_status noria_model_follow(noria_model *m, noria_error *error) {
    if (!is_sharded(m) || m->shard.own == 0) return fail(error, "only a rank after the first can follow");
    for (;;) {
        order o = {0};
        TRY(shard_pass_order(&m->shard, &o, error));
        if (o.kind == ORDER_CLOSE) return NORIA_OK;
        const float *logits;
        noria_status status =
            o.batch.n_rows ? model_run_step(m, &o, &logits, error) : model_move_page(m, &o, NULL, error);
        if (noria_ranks_broken(m->settings.ranks)) return status;
    }
}

noria_stats model_own_stats(const noria_model *m) {
    noria_stats stats = m->stream ? stream_stats(m->stream) : (noria_stats){0};
    stats.weight_bytes += m->weight_bytes;
    stats.exchange_seconds = m->shard.exchange_seconds;
    return stats;
}

noria_stats noria_model_stats(const noria_model *m) {
    noria_stats stats = model_own_stats(m);
    stats_add(&stats, &m->shard.others);
    return stats;
}

const double *noria_model_profile(const noria_model *m) { return m->profile; }

const char *noria_model_notice(noria_model *m) { return notice_take(&m->notices); }
