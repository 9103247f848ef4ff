#include "nccl.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "error.h"

enum {
    BYTES = 0,                   /* ncclInt8 */
    SMALL_SUM_VALUES = 64 << 10, /* over all ranks; up to here one exchange beats two with less data */
    BLOCK_UNIT = 4               /* keeps blocks aligned to 16 bytes */
};

#define NCCL_FUNCTIONS(X)                                                \
    X(int, GetUniqueId, nccl_id *)                                       \
    X(int, CommInitRank, void **, int, nccl_id, int)                     \
    X(int, CommAbort, void *)                                            \
    X(int, GroupStart, void)                                             \
    X(int, GroupEnd, void)                                               \
    X(int, AllGather, const void *, void *, size_t, int, void *, void *) \
    X(int, Send, const void *, size_t, int, int, void *, void *)         \
    X(int, Recv, void *, size_t, int, int, void *, void *)               \
    X(const char *, GetErrorString, int)

struct nccl_link {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    NCCL_FUNCTIONS(DECLARE)
    device *gpu;
    int32_t own, count;
    void *communicator;
    float *terms; /* on the device */
};

static noria_status checked(const nccl_link *l, int result, noria_error *error) {
    return result ? fail(error, "the GPUs' collectives failed: %s", l->GetErrorString(result)) : NORIA_OK;
}

noria_status nccl_open(const char *path, device *gpu, int32_t own, int32_t count, size_t most_values, nccl_link **out,
                       nccl_id *id, noria_error *error) {
    nccl_link *l = *out = malloc(sizeof *l);
    if (!l) return out_of_memory(error);
    *l = (nccl_link){.gpu = gpu, .own = own, .count = count};
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return fail(error, "%s", dlerror());
#define LOOK_UP(result, name, ...) \
    if (!(l->name = dlsym(library, "nccl" #name))) return fail(error, "%s has no nccl" #name, path);
    NCCL_FUNCTIONS(LOOK_UP)
    size_t room = most_values + 2 * BLOCK_UNIT * (size_t)count;
    TRY(gpu->api->reserve_terms(gpu->instance, room > SMALL_SUM_VALUES ? room : SMALL_SUM_VALUES, &l->terms, error));
    return own == 0 ? checked(l, l->GetUniqueId(id), error) : NORIA_OK;
}

noria_status nccl_join(nccl_link *l, nccl_id id, noria_error *error) {
    return checked(l, l->CommInitRank(&l->communicator, l->count, id, l->own), error);
}

/* A destroy would wait for queued sums that a lost rank will never join. */
void nccl_close(nccl_link *l) {
    if (l && l->communicator) l->CommAbort(l->communicator);
    free(l);
}

static size_t block_start(const nccl_link *l, size_t count, int32_t rank) {
    return rank == l->count ? count : count * (size_t)rank / (size_t)l->count / BLOCK_UNIT * BLOCK_UNIT;
}

static size_t share_bytes(const nccl_link *l, size_t count, int32_t rank) {
    return (block_start(l, count, rank + 1) - block_start(l, count, rank)) * sizeof(float);
}

/* Each rank collects the terms of its own block; or, once it has added them, hands the block round. */
static int swap_blocks(const nccl_link *l, float *values, size_t count, bool collecting, void *stream) {
    float *own_block = values + block_start(l, count, l->own);
    size_t own_bytes = share_bytes(l, count, l->own);
    int result = l->GroupStart();
    if (result) return result;
    for (int32_t peer = 0; peer < l->count && !result; peer++) {
        float *block = values + block_start(l, count, peer), *term = l->terms + peer * (own_bytes / sizeof(float));
        size_t bytes = share_bytes(l, count, peer);
        if (collecting) {
            result = l->Send(block, bytes, BYTES, peer, l->communicator, stream);
            if (!result) result = l->Recv(term, own_bytes, BYTES, peer, l->communicator, stream);
        } else if (peer != l->own) {
            result = l->Send(own_block, own_bytes, BYTES, peer, l->communicator, stream);
            if (!result) result = l->Recv(block, bytes, BYTES, peer, l->communicator, stream);
        }
    }
    int ended = l->GroupEnd();
    return result ? result : ended;
}

noria_status nccl_sum(nccl_link *l, int32_t buffer, size_t count, noria_error *error) {
    const backend_api *api = l->gpu->api;
    float *values;
    void *stream;
    TRY(api->lend_buffer(l->gpu->instance, buffer, &values, &stream, error));
    if (count * (size_t)l->count <= SMALL_SUM_VALUES) {
        TRY(checked(l, l->AllGather(values, l->terms, count * sizeof(float), BYTES, l->communicator, stream), error));
        return api->add_terms(l->gpu->instance, l->count, count, values, error);
    }
    TRY(checked(l, swap_blocks(l, values, count, true, stream), error));
    size_t own_count = share_bytes(l, count, l->own) / sizeof(float);
    TRY(api->add_terms(l->gpu->instance, l->count, own_count, values + block_start(l, count, l->own), error));
    TRY(api->lend_buffer(l->gpu->instance, buffer, &values, &stream, error));
    return checked(l, swap_blocks(l, values, count, false, stream), error);
}
