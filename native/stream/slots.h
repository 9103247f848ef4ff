/* Which expert is in which slot, and which one leaves next. Holds no bytes, so host and device
 * memory share it. For one thread. */
#ifndef NORIA_SLOTS_H
#define NORIA_SLOTS_H

#include <stddef.h>

#include "noria.h"

typedef struct {
    int32_t layer, expert;
} expert_id;

typedef struct {
    int32_t experts; /* 0 for a layer that this cache does not serve */
    size_t slot_bytes;
} layer_shape;

/* An expert can take the slot only of one that is less urgent. */
typedef enum {
    IDLE,
    GUESSED, /* by the look-ahead, for the next layer */
    NEEDED,  /* by the running layer */
    OVERDUE  /* nothing can run until it has a slot */
} urgency;

typedef struct {
    size_t offset, capacity;
    expert_id holder;   /* of layer NORIA_NONE in an empty slot */
    int32_t pins;       /* copies into or out of the slot; it cannot be taken meanwhile */
    urgency fetched_as; /* IDLE once the expert has been used */
} cache_slot;

typedef struct expert_record expert_record;
typedef struct layer_record layer_record;

typedef struct {
    cache_slot *slots;
    int32_t n_slots, n_layers;
    size_t bytes;
    size_t usable_bytes; /* slots that end past this stay empty for now, but for the first */
    layer_record *layers;
    expert_record *experts;
    int32_t running_layer, running_rows;
} slot_cache;

/* Cuts at most `budget` bytes into slots. The cache needs freeing even if this fails. */
noria_status slots_create(slot_cache *cache, const layer_shape *layers, int32_t n_layers, uint64_t budget,
                          noria_error *error);
void slots_free(slot_cache *cache);

/* Starts a layer: of `n_rows` rows, `uses[e]` ask this cache for expert e. Those become NEEDED. */
void slots_begin_layer(slot_cache *cache, int32_t layer, const int32_t *uses, int32_t n_rows);
void slots_set_urgency(slot_cache *cache, expert_id id, urgency level);
/* Makes every expert of a layer IDLE. */
void slots_relax_layer(slot_cache *cache, int32_t layer);

/* Each returns a slot, or NORIA_NONE. */
int32_t slots_find(const slot_cache *cache, expert_id id);
int32_t slots_claim(slot_cache *cache, expert_id id, urgency level);
void slots_vacate(slot_cache *cache, int32_t slot);

#endif
