#ifndef NORIA_MODEL_H
#define NORIA_MODEL_H

#include "device.h"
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
    uint64_t weight_bytes;
    int32_t *greedy_tokens;
    double *profile;
};

#endif
