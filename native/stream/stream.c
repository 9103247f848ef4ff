/* A layer runs in waves. Each wave takes the experts that have arrived, while the reads for the
 * others, and then for the next layer's guesses, go on behind it. */
#include "stream.h"

#include <stdlib.h>

#include "batch.h"
#include "device_tier.h"
#include "error.h"
#include "os.h"
#include "routing.h"
#include "trust.h"

enum {
    /* Between two waves slots are refilled and a cancel is noticed. A GPU's waves cost launches instead. */
    LONGEST_CPU_WAVE = 16,
    /* An upload cannot be taken back, so in a narrow step only the surest guesses may use the link. */
    NARROW_GUESS_UPLOADS = 2,
    USES_BEFORE_PACKING = 6
};

struct expert_stream {
    const noria_program *program;
    noria_control *control;
    device *devices;
    streamed_layer *layers;
    int32_t n_layers;
    int32_t *layer_of_op;
    host_tier host;
    device_tier gpu; /* unopened where no GPU layer streams */
    noria_stats stats;
    guess_trust trust;
    int32_t *grades; /* per expert of the next layer: of the guess that it is on trial for, or NORIA_NONE */
    int32_t trial_layer;

    /* Of the running layer. */
    int32_t layer;
    routing_tally needed;  /* `named` shrinks as the experts run */
    routing_tally guessed; /* for the layer after it */
    int32_t n_guesses_read, n_guesses_uploaded;
    int32_t *host_uses;
    expert_ref *wave;
};

static noria_status list_layers(expert_stream *s, const schedule *plan, noria_error *error) {
    const noria_program *p = s->program;
    s->layers = calloc((size_t)plan->n_segments, sizeof *s->layers);
    s->layer_of_op = calloc((size_t)p->n_ops, sizeof *s->layer_of_op);
    if (!s->layers || !s->layer_of_op) return out_of_memory(error);
    int32_t most_experts = 1;
    for (const segment *seg = plan->segments; seg < plan->segments + plan->n_segments; seg++) {
        if (!seg->streamed) continue;
        const noria_experts *e = &p->ops[seg->first_op].experts;
        s->layer_of_op[seg->first_op] = s->n_layers;
        s->layers[s->n_layers++] = (streamed_layer){
            seg->first_op, seg->place, {&p->weights[e->gate], &p->weights[e->up], &p->weights[e->down]}};
        if (p->weights[e->gate].experts > most_experts) most_experts = p->weights[e->gate].experts;
    }
    s->host_uses = calloc((size_t)most_experts, sizeof *s->host_uses);
    s->wave = calloc((size_t)most_experts, sizeof *s->wave);
    s->grades = calloc((size_t)most_experts, sizeof *s->grades);
    if (!s->host_uses || !s->wave || !s->grades) return out_of_memory(error);
    TRY(tally_create(&s->needed, most_experts, error));
    return tally_create(&s->guessed, most_experts, error);
}

noria_status stream_open(const schedule *plan, device devices[N_PLACES], notice_board *notices, expert_stream **out,
                         noria_error *error) {
    const backend_setup *setup = &devices[plan->segments[0].place].setup;
    const noria_settings *settings = setup->settings;
    expert_stream *s = *out = malloc(sizeof *s);
    if (!s) return out_of_memory(error);
    *s = (expert_stream){
        .program = setup->program, .control = settings->control, .devices = devices, .trial_layer = NORIA_NONE};
    TRY(list_layers(s, plan, error));
    /* Where only the GPU's memory is short, the host's cache has room for every expert. */
    uint64_t host_budget = settings->expert_cache_bytes ? settings->expert_cache_bytes : UINT64_MAX;
    TRY(host_open(&s->host, s->layers, s->n_layers, setup->store, host_budget, error));
    for (int32_t i = 0; i < s->n_layers; i++)
        if (s->layers[i].place == NORIA_ON_GPU)
            return device_tier_open(&s->gpu, &devices[NORIA_ON_GPU], &s->host, settings->gpu_expert_cache_bytes,
                                    notices, error);
    return NORIA_OK;
}

void stream_close(expert_stream *s) {
    if (!s) return;
    device_tier_close(&s->gpu);
    host_close(&s->host);
    tally_free(&s->needed);
    tally_free(&s->guessed);
    free(s->grades);
    free(s->wave);
    free(s->host_uses);
    free(s->layer_of_op);
    free(s->layers);
    free(s);
}

static bool on_gpu(const expert_stream *s, int32_t layer) { return s->layers[layer].place == NORIA_ON_GPU; }

static bool in_gpu_cache(const expert_stream *s, expert_id id) {
    return on_gpu(s, id.layer) && slots_find(&s->gpu.cache, id) != NORIA_NONE;
}

/* The cache that a layer computes from. */
static slot_cache *nearest_cache(expert_stream *s, int32_t layer) {
    return on_gpu(s, layer) ? &s->gpu.cache : &s->host.cache;
}

static bool is_wide(const routing_tally *tally) { return tally->n_rows > NORIA_NARROW_ROWS; }
static expert_id needed_expert(const expert_stream *s, int32_t i) { return (expert_id){s->layer, s->needed.named[i]}; }
static expert_id guessed_expert(const expert_stream *s, int32_t i) {
    return (expert_id){s->layer + 1, s->guessed.named[i]};
}

static noria_status read_needs(expert_stream *s, const noria_op *op, int32_t n_rows, noria_error *error) {
    int32_t n_experts = layer_experts(&s->layers[s->layer]);
    TRY(tally_read(&s->needed, &s->devices[op->place], op->experts.routing, n_rows, &op->experts, NULL, error));
    for (int32_t e = 0; e < n_experts && s->trial_layer == s->layer; e++)
        if (s->grades[e] != NORIA_NONE) trust_learn(&s->trust, s->grades[e], s->needed.uses[e]);
    s->trial_layer = NORIA_NONE;
    /* The host learns only of what the GPU lacks, so the two caches come to hold different experts. */
    for (int32_t e = 0; e < n_experts; e++)
        s->host_uses[e] = in_gpu_cache(s, (expert_id){s->layer, e}) ? 0 : s->needed.uses[e];
    slots_begin_layer(&s->host.cache, s->layer, s->host_uses, n_rows);
    if (on_gpu(s, s->layer)) slots_begin_layer(&s->gpu.cache, s->layer, s->needed.uses, n_rows);
    for (int32_t i = 0; i < s->needed.n_named; i++) host_promote(&s->host, needed_expert(s, i));
    reader_drop(s->host.reader, false);
    return NORIA_OK;
}

static bool next_experts_stream(const expert_stream *s) {
    if (s->layer + 1 == s->n_layers) return false;
    int32_t op = s->layers[s->layer].op + 1;
    while (s->program->ops[op].kind != NORIA_OP_EXPERTS) op++;
    return op == s->layers[s->layer + 1].op;
}

/* Puts each guess that needs a read on trial, and keeps those of the grades that have done well. */
static void sift_guesses(expert_stream *s) {
    tally_sort_by_share(&s->guessed);
    s->trial_layer = s->layer + 1;
    for (int32_t e = 0; e < layer_experts(&s->layers[s->trial_layer]); e++) s->grades[e] = NORIA_NONE;
    int32_t kept = 0;
    for (int32_t i = 0; i < s->guessed.n_named; i++) {
        expert_id id = guessed_expert(s, i);
        bool needs_read = !in_gpu_cache(s, id) && slots_find(&s->host.cache, id) == NORIA_NONE;
        if (needs_read) s->grades[id.expert] = trust_grade(i, s->guessed.n_named);
        if (!needs_read || trust_allows(&s->trust, s->grades[id.expert])) s->guessed.named[kept++] = id.expert;
    }
    s->guessed.n_named = kept;
}

static noria_status read_guesses(expert_stream *s, const noria_op *op, const noria_batch *batch, noria_error *error) {
    s->guessed.n_named = s->n_guesses_read = s->n_guesses_uploaded = 0;
    if (op->experts.lookahead == NORIA_NONE || !next_experts_stream(s)) return NORIA_OK;
    const noria_op *next = &s->program->ops[s->layers[s->layer + 1].op];
    const noria_buffer *buffers = s->program->buffers;
    bool narrows = buffers[next->input].outputs_only && !buffers[op->input].outputs_only;
    TRY(tally_read(&s->guessed, &s->devices[op->place], op->experts.lookahead, s->needed.n_rows, &next->experts,
                   narrows ? batch : NULL, error));
    if (!is_wide(&s->guessed)) sift_guesses(s); /* a wide step uses nearly all, in ascending order */
    for (int32_t i = 0; i < s->guessed.n_named; i++) {
        expert_id id = guessed_expert(s, i);
        slots_set_urgency(nearest_cache(s, id.layer), id, GUESSED);
        if (!in_gpu_cache(s, id)) slots_set_urgency(&s->host.cache, id, GUESSED);
    }
    return NORIA_OK;
}

/* Each request stops at the first expert that finds no slot, so nothing overtakes an earlier need. */
static void request_reads(expert_stream *s, urgency first_level) {
    for (int32_t i = 0; i < s->needed.n_named; i++) {
        expert_id id = needed_expert(s, i);
        if (!in_gpu_cache(s, id) && !host_request(&s->host, id, i ? NEEDED : first_level)) return;
    }
    for (; s->n_guesses_read < s->guessed.n_named; s->n_guesses_read++) {
        expert_id id = guessed_expert(s, s->n_guesses_read);
        if (!in_gpu_cache(s, id) && !host_request(&s->host, id, GUESSED)) return;
    }
}

static noria_status request_uploads(expert_stream *s, urgency first_level, noria_error *error) {
    for (int32_t i = 0; i < s->needed.n_named; i++) {
        bool present;
        TRY(device_tier_request(&s->gpu, needed_expert(s, i), i ? NEEDED : first_level, &present, error));
        if (!present && is_wide(&s->needed)) break;
    }
    return NORIA_OK;
}

/* In a wide step this is the second of two layer buffers: it fills while the first is computed. */
static noria_status upload_guesses(expert_stream *s, noria_error *error) {
    for (int32_t i = 0; i < s->guessed.n_named && on_gpu(s, s->layer + 1); i++) {
        if (!is_wide(&s->guessed) && s->n_guesses_uploaded == NARROW_GUESS_UPLOADS) break;
        expert_id id = guessed_expert(s, i);
        if (in_gpu_cache(s, id)) continue;
        bool present;
        TRY(device_tier_request(&s->gpu, id, GUESSED, &present, error));
        s->n_guesses_uploaded += present;
        s->stats.prefetched += present;
    }
    return NORIA_OK;
}

static int32_t ready_slot(const expert_stream *s, expert_id id) {
    return on_gpu(s, id.layer) ? slots_find(&s->gpu.cache, id) : host_ready_slot(&s->host, id);
}

static void count_prefetch(expert_stream *s, slot_cache *cache, expert_id id) {
    int32_t slot = slots_find(cache, id);
    if (slot == NORIA_NONE) return;
    s->stats.prefetches_used += cache->slots[slot].fetched_as == GUESSED;
    cache->slots[slot].fetched_as = IDLE;
}

/* Packing costs about as much as a use and saves a part of each later one, so it waits for signs of a long stay. */
static expert_ref use_on_cpu(expert_stream *s, host_expert *expert) {
    if (!is_wide(&s->needed) && expert->uses < USES_BEFORE_PACKING && ++expert->uses == USES_BEFORE_PACKING)
        cpu_pack_expert(s->devices[NORIA_ON_CPU].instance, s->layers[s->layer].op, &expert->matrices);
    return expert->matrices;
}

/* The expert may lose its slot at the next claim, which comes after the wave has run or been queued. */
static expert_ref take_expert(expert_stream *s, expert_id id, int32_t slot) {
    slot_cache *cache = nearest_cache(s, id.layer);
    bool was_cached = cache->slots[slot].fetched_as == IDLE;
    s->stats.expert_hits += was_cached;
    s->stats.expert_misses += !was_cached;
    for (int k = 0; k < JOB_RANGES; k++) s->stats.weight_bytes += matrix_bytes(s->layers[id.layer].stacks[k]);
    count_prefetch(s, cache, id);
    slots_set_urgency(cache, id, IDLE);
    if (!on_gpu(s, id.layer)) return use_on_cpu(s, &s->host.experts[slot]);
    if (!was_cached) count_prefetch(s, &s->host.cache, id);
    return s->gpu.experts[slot];
}

/* Moves the experts that can run from the needs to the wave. */
static int32_t gather_wave(expert_stream *s, bool leave_new_uploads) {
    slot_cache *cache = nearest_cache(s, s->layer);
    int32_t most = (cache->n_slots + 1) / 2; /* the other half loads meanwhile */
    if (!on_gpu(s, s->layer) && most > LONGEST_CPU_WAVE) most = LONGEST_CPU_WAVE;
    int32_t count = 0, left = 0;
    for (int32_t i = 0; i < s->needed.n_named; i++) {
        expert_id id = needed_expert(s, i);
        bool has_turn = count < most && (left == 0 || !is_wide(&s->needed));
        int32_t slot = has_turn ? ready_slot(s, id) : NORIA_NONE;
        if (slot != NORIA_NONE && !(leave_new_uploads && cache->slots[slot].fetched_as == NEEDED))
            s->wave[count++] = take_expert(s, id, slot);
        else
            s->needed.named[left++] = id.expert;
    }
    s->needed.n_named = left;
    return count;
}

/* Where nothing is on its way, the slots are all held by experts whose turn comes later. */
static noria_status wait_for_experts(expert_stream *s, urgency *first_level, noria_error *error) {
    double start = os_seconds();
    if (s->host.n_loading)
        host_wait(&s->host);
    else if (s->gpu.n_uploads)
        TRY(device_tier_collect(&s->gpu, true, error));
    else if (*first_level == OVERDUE)
        return fail(error, "the expert cache has no slot to give");
    else
        *first_level = OVERDUE;
    s->stats.stalled_seconds += os_seconds() - start;
    return NORIA_OK;
}

static noria_status run_waves(expert_stream *s, device *d, noria_error *error) {
    bool gpu_layer = on_gpu(s, s->layer);
    /* On a GPU, a narrow step first computes the cached experts alone, while the others upload. */
    bool hits_first = gpu_layer && !is_wide(&s->needed);
    urgency first_level = NEEDED;
    while (s->needed.n_named) {
        if (is_cancelled(s->control)) return NORIA_CANCELLED;
        TRY(host_collect(&s->host, error));
        TRY(device_tier_collect(&s->gpu, false, error));
        request_reads(s, first_level);
        if (gpu_layer) TRY(request_uploads(s, first_level, error));
        int32_t count = gather_wave(s, hits_first);
        if (count) {
            TRY(d->api->experts_run(d->instance, s->wave, count, error));
            first_level = NEEDED;
        } else if (!hits_first) {
            TRY(wait_for_experts(s, &first_level, error));
        }
        hits_first = false;
    }
    request_reads(s, NEEDED);
    return upload_guesses(s, error);
}

noria_status stream_run(expert_stream *s, int32_t index, const noria_batch *batch, tile step, noria_error *error) {
    const noria_op *op = &s->program->ops[index];
    device *d = &s->devices[op->place];
    int32_t n_rows = tile_rows_of(s->program, op->input, step);
    if (n_rows == 0) return NORIA_OK;
    s->layer = s->layer_of_op[index];
    TRY(read_needs(s, op, n_rows, error));
    TRY(read_guesses(s, op, batch, error));
    TRY(host_collect(&s->host, error));
    request_reads(s, NEEDED);
    TRY(d->api->experts_begin(d->instance, index, step, error));
    TRY(run_waves(s, d, error));
    return d->api->experts_end(d->instance, error);
}

void stream_abandon(expert_stream *s) {
    host_abandon(&s->host);
    for (int32_t layer = 0; layer < s->n_layers; layer++) {
        slots_relax_layer(&s->host.cache, layer);
        slots_relax_layer(nearest_cache(s, layer), layer);
    }
}

noria_stats stream_stats(const expert_stream *s) {
    reader_totals reads = reader_count(s->host.reader);
    noria_stats stats = s->stats;
    stats.bytes_read = reads.bytes;
    stats.bytes_uploaded = s->gpu.bytes_uploaded;
    stats.prefetched += reads.guesses_started;
    return stats;
}
