/* The expert cache in a GPU's memory, which is filled from the host tier. The device itself orders
 * each upload after the waves that read its slot, so only the host's slots need guarding. */
#ifndef NORIA_DEVICE_TIER_H
#define NORIA_DEVICE_TIER_H

#include "device.h"
#include "host_tier.h"

typedef struct {
    int32_t device_slot, host_slot;
} pending_upload;

typedef struct {
    slot_cache cache;
    device *gpu;
    host_tier *host;
    expert_ref *experts;     /* per slot */
    pending_upload *uploads; /* a ring with a place for each host slot, oldest first */
    int32_t first_upload, n_uploads;
    uint64_t bytes_uploaded;
} device_tier;

/* The tier needs closing even if this fails. */
noria_status device_tier_open(device_tier *tier, device *gpu, host_tier *host, uint64_t budget, notice_board *notices,
                              noria_error *error);
void device_tier_close(device_tier *tier);

/* Uploads an expert if the host has it and a slot can be had. `*present` says if waves may name it. */
noria_status device_tier_request(device_tier *tier, expert_id id, urgency level, bool *present, noria_error *error);
/* Unpins the host slots of finished uploads; with `wait`, of at least one. */
noria_status device_tier_collect(device_tier *tier, bool wait, noria_error *error);

#endif
