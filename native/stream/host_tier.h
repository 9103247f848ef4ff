/* The expert cache in host memory, which reads from the model's files straight into its slots. */
#ifndef NORIA_HOST_TIER_H
#define NORIA_HOST_TIER_H

#include "arena.h"
#include "backend.h"
#include "reader.h"
#include "slots.h"

/* One streamed experts operation. */
typedef struct {
    int32_t op;
    noria_place place;
    const noria_weight *stacks[JOB_RANGES]; /* gate, up, down */
} streamed_layer;

static inline int32_t layer_experts(const streamed_layer *layer) { return layer->stacks[0]->experts; }

/* What a slot holds, once its read is done. */
typedef struct {
    expert_ref matrices;
    int32_t uses;
} host_expert;

typedef struct {
    slot_cache cache;
    const streamed_layer *layers;
    weight_store *store;
    cache_arena arena;
    reader *reader;
    read_job *jobs;       /* per slot */
    host_expert *experts; /* per slot */
    int32_t *loading;     /* the slots whose jobs have not been collected; each is pinned */
    int32_t n_loading;
    uint32_t events_seen;
    double waited_seconds;
} host_tier;

/* The tier needs closing even if this fails. */
noria_status host_open(host_tier *host, const streamed_layer *layers, int32_t n_layers, weight_store *store,
                       uint64_t budget, noria_error *error);
void host_close(host_tier *host);

/* Starts to read an expert unless it is present or on its way. False if no slot can be had now. */
bool host_request(host_tier *host, expert_id id, urgency level);
/* If the expert is on its way as a guess, makes it a demand. */
void host_promote(host_tier *host, expert_id id);
/* Takes in the reads that have ended. Fails if a demand failed; a failed guess is only forgotten. */
noria_status host_collect(host_tier *host, noria_error *error);
/* Sleeps for a short while, or until there is more to collect. */
void host_wait(host_tier *host);
/* Gives up the reads that have not started, and their slots. */
void host_abandon(host_tier *host);

/* The slot that holds all of an expert, or NORIA_NONE. */
int32_t host_ready_slot(const host_tier *host, expert_id id);

#endif
