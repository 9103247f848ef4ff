#ifndef NORIA_MODEL_H
#define NORIA_MODEL_H

#include "device.h"
#include "ranks/shard.h"
#include "store.h"
#include "stream/stream.h"

struct noria_model {
    noria_program *program;
    noria_settings settings;
    noria_control own_control; /* where the caller shares none */
    int32_t vocabulary;
    schedule plan;
    notice_board notices;
    weight_store *store;
    device devices[N_PLACES];
    expert_stream *stream; /* NULL where the experts are resident */
    shard shard;           /* unopened where the model is whole */
    uint64_t weight_bytes;
    int32_t *greedy_tokens;
    double *profile;
};

static inline bool is_sharded(const noria_model *m) { return m->settings.ranks; }
noria_stats model_own_stats(const noria_model *m);

/* Each does this rank's part of an order that every rank has. */
noria_status model_run_step(noria_model *m, const order *o, const float **logits, noria_error *error);
noria_status model_move_page(noria_model *m, const order *o, void *page, noria_error *error);

#endif
