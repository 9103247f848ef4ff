/* The victim is the expert whose next use is expected last. Layers run in a cycle, so that is the
 * distance to its layer plus a whole cycle for each token that will pass it over. Counting the
 * distance is what avoids LRU's cliff: LRU always evicts the layer that is about to run. */
#include "slots.h"

#include <math.h>
#include <stdlib.h>

#include "error.h"

/* An expert's chance of use blends its share of the last few tokens with its share of many. */
static const float RECENT_RATE = 0.5f, STEADY_RATE = 0.02f, RECENT_WEIGHT = 0.18f, LEAST_CHANCE = 1e-3f;

struct expert_record {
    int32_t slot;
    urgency level;
    float recent_share, steady_share;
    float tokens_skipped; /* expected before its next use */
};

struct layer_record {
    layer_shape shape;
    expert_record *experts;
    float rows_seen;
};

static expert_record *record_of(const slot_cache *cache, expert_id id) {
    return &cache->layers[id.layer].experts[id.expert];
}

static bool add_slot(slot_cache *cache, size_t capacity, uint64_t budget) {
    if (capacity > budget - cache->bytes) return false;
    cache->slots[cache->n_slots++] =
        (cache_slot){.offset = cache->bytes, .capacity = capacity, .holder.layer = NORIA_NONE};
    cache->bytes += capacity;
    return true;
}

/* The largest layer comes first, because its slots can hold any expert. The others share the rest evenly. */
static noria_status cut_slots(slot_cache *cache, const layer_shape *layers, uint64_t budget, noria_error *error) {
    const layer_shape *largest = layers, *end = layers + cache->n_layers;
    for (const layer_shape *layer = layers; layer < end; layer++)
        if (layer->slot_bytes > largest->slot_bytes) largest = layer;
    for (int32_t i = 0; i < largest->experts; i++) add_slot(cache, largest->slot_bytes, budget);
    if (cache->n_slots == 0)
        return fail(error, "an expert cache of %llu bytes is too small: the minimum is %zu, one expert",
                    (unsigned long long)budget, largest->slot_bytes);
    for (int32_t round = 0, added = 1; added; round++) {
        added = 0;
        for (const layer_shape *layer = layers; layer < end; layer++)
            if (layer != largest && round < layer->experts) added += add_slot(cache, layer->slot_bytes, budget);
    }
    return NORIA_OK;
}

noria_status slots_create(slot_cache *cache, const layer_shape *layers, int32_t n_layers, uint64_t budget,
                          noria_error *error) {
    size_t n_experts = 0;
    for (int32_t i = 0; i < n_layers; i++) n_experts += (size_t)layers[i].experts;
    if (n_experts == 0 || n_experts > INT32_MAX) return fail(error, "cannot cache %zu experts", n_experts);
    *cache = (slot_cache){.slots = calloc(n_experts, sizeof(cache_slot)),
                          .n_layers = n_layers,
                          .usable_bytes = SIZE_MAX,
                          .layers = calloc((uint32_t)n_layers, sizeof(layer_record)),
                          .experts = calloc(n_experts, sizeof(expert_record))};
    if (!cache->slots || !cache->layers || !cache->experts) return out_of_memory(error);
    for (size_t i = 0; i < n_experts; i++)
        cache->experts[i] = (expert_record){.slot = NORIA_NONE, .tokens_skipped = 1 / LEAST_CHANCE};
    expert_record *first = cache->experts;
    for (int32_t i = 0; i < n_layers; first += layers[i++].experts)
        cache->layers[i] = (layer_record){.shape = layers[i], .experts = first};
    return cut_slots(cache, layers, budget, error);
}

void slots_free(slot_cache *cache) {
    free(cache->slots);
    free(cache->layers);
    free(cache->experts);
}

/* The weight of `rows` new rows in a moving average, which is a plain mean while it is young. */
static float blend_rate(float rate, float rows, float rows_seen) {
    return fmaxf(1 - powf(1 - rate, rows), rows / (rows_seen + rows));
}

/* Shares that fade to nothing would become denormal, and slow. */
static float blend(float average, float value, float rate) { return fmaxf(average + rate * (value - average), 1e-9f); }

void slots_begin_layer(slot_cache *cache, int32_t layer, const int32_t *uses, int32_t n_rows) {
    layer_record *l = &cache->layers[layer];
    float rows = (float)n_rows;
    float recent_rate = blend_rate(RECENT_RATE, rows, l->rows_seen);
    float steady_rate = blend_rate(STEADY_RATE, rows, l->rows_seen);
    l->rows_seen += rows;
    for (int32_t i = 0; i < l->shape.experts; i++) {
        expert_record *e = &l->experts[i];
        e->recent_share = blend(e->recent_share, (float)uses[i] / rows, recent_rate);
        e->steady_share = blend(e->steady_share, (float)uses[i] / rows, steady_rate);
        float chance = RECENT_WEIGHT * e->recent_share + (1 - RECENT_WEIGHT) * e->steady_share;
        e->tokens_skipped = 1 / fmaxf(chance, LEAST_CHANCE) - 1;
        e->level = uses[i] ? NEEDED : IDLE;
    }
    cache->running_layer = layer;
    cache->running_rows = n_rows;
}

void slots_set_urgency(slot_cache *cache, expert_id id, urgency level) { record_of(cache, id)->level = level; }

void slots_relax_layer(slot_cache *cache, int32_t layer) {
    for (int32_t i = 0; i < cache->layers[layer].shape.experts; i++) cache->layers[layer].experts[i].level = IDLE;
}

int32_t slots_find(const slot_cache *cache, expert_id id) { return record_of(cache, id)->slot; }

static float layers_until_use(const slot_cache *cache, expert_id id) {
    const expert_record *e = record_of(cache, id);
    if (e->level != IDLE) return (float)id.expert / (float)cache->layers[id.layer].shape.experts / (float)e->level;
    int32_t ahead = id.layer - cache->running_layer;
    /* A layer that this step has yet to run sees all of the step's rows at once. */
    if (ahead > 0) return (float)ahead + (float)cache->n_layers * e->tokens_skipped / (float)cache->running_rows;
    return (float)ahead + (float)cache->n_layers * (1 + e->tokens_skipped);
}

static int32_t choose_victim(const slot_cache *cache, size_t size, urgency level) {
    const float empty = 1e30f;
    int32_t victim = NORIA_NONE;
    float latest = -1;
    for (int32_t i = 0; i < cache->n_slots && latest < empty; i++) {
        const cache_slot *slot = &cache->slots[i];
        if (i && slot->offset + slot->capacity > cache->usable_bytes) break;
        if (slot->pins || slot->capacity < size) continue;
        bool is_empty = slot->holder.layer == NORIA_NONE;
        if (!is_empty && record_of(cache, slot->holder)->level >= level) continue;
        float wait = is_empty ? empty : layers_until_use(cache, slot->holder);
        if (slot->capacity > size) wait *= 0.99f * (float)size / (float)slot->capacity; /* it would waste room */
        if (wait > latest) {
            latest = wait;
            victim = i;
        }
    }
    return victim;
}

int32_t slots_claim(slot_cache *cache, expert_id id, urgency level) {
    int32_t slot = choose_victim(cache, cache->layers[id.layer].shape.slot_bytes, level);
    if (slot == NORIA_NONE) return slot;
    slots_vacate(cache, slot);
    expert_record *e = record_of(cache, id);
    e->slot = slot;
    e->level = level == OVERDUE ? NEEDED : level;
    cache->slots[slot].holder = id;
    cache->slots[slot].fetched_as = e->level;
    return slot;
}

void slots_vacate(slot_cache *cache, int32_t slot) {
    expert_id *holder = &cache->slots[slot].holder;
    if (holder->layer != NORIA_NONE) record_of(cache, *holder)->slot = NORIA_NONE;
    holder->layer = NORIA_NONE;
}
