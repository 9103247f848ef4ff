#include "host_tier.h"

#include <stdlib.h>

#include "error.h"
#include "os.h"
#include "store.h"

/* A direct read starts at the sector boundary before the matrix and ends at the one after it. */
uint64_t noria_slot_bytes(uint64_t matrix_bytes) { return align_up(matrix_bytes) + STAGING_ALIGNMENT; }

static noria_status create_cache(host_tier *host, int32_t n_layers, uint64_t budget, noria_error *error) {
    layer_shape *shapes = calloc((uint32_t)n_layers, sizeof *shapes);
    if (!shapes) return out_of_memory(error);
    for (int32_t i = 0; i < n_layers; i++) {
        shapes[i].experts = layer_experts(&host->layers[i]);
        for (int k = 0; k < JOB_RANGES; k++)
            shapes[i].slot_bytes += noria_slot_bytes(matrix_bytes(host->layers[i].stacks[k]));
    }
    noria_status status = slots_create(&host->cache, shapes, n_layers, budget, error);
    free(shapes);
    return status;
}

noria_status host_open(host_tier *host, const streamed_layer *layers, int32_t n_layers, weight_store *store,
                       uint64_t budget, noria_error *error) {
    *host = (host_tier){.layers = layers, .store = store};
    TRY(create_cache(host, n_layers, budget, error));
    TRY(arena_open(&host->arena, host->cache.bytes, error));
    weight_lock_copy(store, host->arena.memory, host->cache.bytes);
    host->jobs = calloc((size_t)host->cache.n_slots, sizeof *host->jobs);
    host->loading = calloc((size_t)host->cache.n_slots, sizeof *host->loading);
    host->experts = calloc((size_t)host->cache.n_slots, sizeof *host->experts);
    if (!host->jobs || !host->experts || !host->loading) return out_of_memory(error);
    return reader_open(&host->reader, error);
}

void host_close(host_tier *host) {
    reader_close(host->reader);
    arena_close(&host->arena);
    free(host->jobs);
    free(host->experts);
    free(host->loading);
    slots_free(&host->cache);
}

static uint64_t matrix_offset(const noria_weight *stack, int32_t expert) {
    return stack->offset + (uint64_t)expert * file_stride(stack);
}

static void start_read(host_tier *host, int32_t slot, bool is_guess) {
    cache_slot *s = &host->cache.slots[slot];
    read_job *job = &host->jobs[slot];
    *job = (read_job){0};
    char *out = host->arena.memory + s->offset;
    arena_note_use(&host->arena, s->offset + s->capacity);
    const void *matrices[JOB_RANGES];
    for (int k = 0; k < JOB_RANGES; k++) {
        const noria_weight *stack = host->layers[s->holder.layer].stacks[k];
        uint64_t first = matrix_offset(stack, s->holder.expert);
        job->ranges[k] =
            (read_range){store_file(host->store, stack->file), align_down(first), first + matrix_bytes(stack), out};
        matrices[k] = out + (first - align_down(first));
        out += noria_slot_bytes(matrix_bytes(stack));
    }
    host->experts[slot] = (host_expert){{s->holder.expert, matrices[0], matrices[1], matrices[2], false}, 0};
    s->pins++;
    host->loading[host->n_loading++] = slot;
    reader_submit(host->reader, job, is_guess);
}

bool host_request(host_tier *host, expert_id id, urgency level) {
    if (slots_find(&host->cache, id) != NORIA_NONE) return true;
    host->cache.usable_bytes = arena_usable_bytes(&host->arena, host->waited_seconds);
    int32_t slot = slots_claim(&host->cache, id, level);
    if (slot != NORIA_NONE) start_read(host, slot, level == GUESSED);
    return slot != NORIA_NONE;
}

void host_promote(host_tier *host, expert_id id) {
    int32_t slot = slots_find(&host->cache, id);
    if (slot == NORIA_NONE || job_state(&host->jobs[slot]) == READ_DONE) return;
    if (!reader_submit(host->reader, &host->jobs[slot], false)) host->cache.slots[slot].fetched_as = NEEDED;
}

noria_status host_collect(host_tier *host, noria_error *error) {
    host->events_seen = reader_events(host->reader);
    bool demand_failed = false;
    int32_t still_loading = 0;
    for (int32_t i = 0; i < host->n_loading; i++) {
        int32_t slot = host->loading[i];
        read_state state = job_state(&host->jobs[slot]);
        if (state == READ_BUSY) {
            host->loading[still_loading++] = slot;
            continue;
        }
        cache_slot *s = &host->cache.slots[slot];
        s->pins--;
        demand_failed |= state == READ_FAILED && s->fetched_as == NEEDED;
        if (state != READ_DONE) slots_vacate(&host->cache, slot);
    }
    host->n_loading = still_loading;
    return demand_failed ? reader_failure(host->reader, error) : NORIA_OK;
}

void host_wait(host_tier *host) {
    double start = os_seconds();
    reader_wait(host->reader, host->events_seen, !arena_is_growing(&host->arena));
    host->waited_seconds += os_seconds() - start;
}

void host_abandon(host_tier *host) {
    reader_drop(host->reader, true);
    /* Nobody waits for these any more, so their failure must not end a later step. */
    for (int32_t i = 0; i < host->n_loading; i++) host->cache.slots[host->loading[i]].fetched_as = IDLE;
}

int32_t host_ready_slot(const host_tier *host, expert_id id) {
    int32_t slot = slots_find(&host->cache, id);
    return slot != NORIA_NONE && job_state(&host->jobs[slot]) == READ_DONE ? slot : NORIA_NONE;
}
