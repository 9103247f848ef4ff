#include "device_tier.h"

#include <stdlib.h>

#include "error.h"

static noria_status create_cache(device_tier *tier, uint64_t budget, noria_error *error) {
    const host_tier *host = tier->host;
    size_t slot_bytes = tier->gpu->api->slot_bytes(tier->gpu->instance);
    layer_shape *shapes = calloc((uint32_t)host->cache.n_layers, sizeof *shapes);
    if (!shapes) return out_of_memory(error);
    for (int32_t i = 0; i < host->cache.n_layers; i++)
        if (host->layers[i].place == NORIA_ON_GPU)
            shapes[i] = (layer_shape){layer_experts(&host->layers[i]), slot_bytes};
    noria_status status = slots_create(&tier->cache, shapes, host->cache.n_layers, budget, error);
    free(shapes);
    return status;
}

noria_status device_tier_open(device_tier *tier, device *gpu, host_tier *host, uint64_t budget, notice_board *notices,
                              noria_error *error) {
    *tier = (device_tier){.gpu = gpu, .host = host};
    TRY(create_cache(tier, budget, error));
    tier->experts = calloc((size_t)tier->cache.n_slots, sizeof *tier->experts);
    tier->uploads = calloc((size_t)host->cache.n_slots, sizeof *tier->uploads);
    if (!tier->experts || !tier->uploads) return out_of_memory(error);
    TRY(gpu->api->reserve_slots(gpu->instance, tier->cache.n_slots, error));
    if (!gpu->api->pin(gpu->instance, host->arena.memory, host->cache.bytes))
        notice_add(notices, NOTICE_NO_PINNING,
                   "the GPU's driver would not pin the expert cache, so uploads are slower");
    return NORIA_OK;
}

void device_tier_close(device_tier *tier) {
    free(tier->experts);
    free(tier->uploads);
    slots_free(&tier->cache);
}

noria_status device_tier_collect(device_tier *tier, bool wait, noria_error *error) {
    for (; tier->n_uploads; wait = false) {
        pending_upload oldest = tier->uploads[tier->first_upload];
        bool done = false;
        TRY(tier->gpu->api->uploaded(tier->gpu->instance, oldest.device_slot, wait, &done, error));
        if (!done) break;
        tier->host->cache.slots[oldest.host_slot].pins--;
        tier->first_upload = (tier->first_upload + 1) % tier->host->cache.n_slots;
        tier->n_uploads--;
    }
    return NORIA_OK;
}

static noria_status upload(device_tier *tier, expert_id id, pending_upload slots, noria_error *error) {
    host_tier *host = tier->host;
    const streamed_layer *layer = &host->layers[id.layer];
    if (tier->n_uploads == host->cache.n_slots) TRY(device_tier_collect(tier, true, error));
    expert_ref source = host->experts[slots.host_slot].matrices;
    TRY(tier->gpu->api->upload(tier->gpu->instance, layer->op, &source, slots.device_slot,
                               &tier->experts[slots.device_slot], error));
    tier->uploads[(tier->first_upload + tier->n_uploads++) % host->cache.n_slots] = slots;
    for (int k = 0; k < JOB_RANGES; k++) tier->bytes_uploaded += matrix_bytes(layer->stacks[k]);
    host->cache.slots[slots.host_slot].pins++;
    slots_set_urgency(&host->cache, id, IDLE);
    return NORIA_OK;
}

noria_status device_tier_request(device_tier *tier, expert_id id, urgency level, bool *present, noria_error *error) {
    *present = slots_find(&tier->cache, id) != NORIA_NONE;
    int32_t host_slot = host_ready_slot(tier->host, id);
    if (*present || host_slot == NORIA_NONE) return NORIA_OK;
    int32_t slot = slots_claim(&tier->cache, id, level);
    if (slot == NORIA_NONE) return NORIA_OK;
    noria_status status = upload(tier, id, (pending_upload){slot, host_slot}, error);
    *present = status == NORIA_OK;
    if (!*present) slots_vacate(&tier->cache, slot);
    return status;
}
