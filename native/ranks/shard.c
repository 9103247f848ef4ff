#include "shard.h"

#include <limits.h>
#include <string.h>

#include "error.h"
#include "os.h"

enum {
    /* Up to this many bytes arriving at each rank, one round trip beats two with less data. */
    SMALL_SUM_BYTES = 32 << 10,
    SUM_LANES = 16
};

/* Every rank tells every other its status, with a small load if there is one. */
typedef struct {
    _Alignas(16) noria_status status;
    _Alignas(16) char load[];
} note;

static size_t note_bytes(size_t load_bytes) { return sizeof(note) + (load_bytes + 15) / 16 * 16; }

/* The outgoing note comes last. */
static note *note_of(const shard *s, int32_t rank, size_t load_bytes) {
    return (note *)(s->notes + (size_t)rank * note_bytes(load_bytes));
}

static rank_request send_notes(shard *s, noria_status status, const void *load, size_t load_bytes) {
    note *own = note_of(s, s->count, load_bytes);
    own->status = status;
    if (load) memcpy(own->load, load, load_bytes);
    return ranks_gather_everywhere(s->ranks, own, (int)note_bytes(load_bytes), s->notes);
}

/* The status of the lowest rank that failed, with its message; failing that, any cancel. */
static noria_status read_notes(shard *s, size_t load_bytes, noria_error *error) {
    noria_status agreed = NORIA_OK;
    for (int32_t rank = 0; rank < s->count; rank++) {
        noria_status status = note_of(s, rank, load_bytes)->status;
        if (status == NORIA_CANCELLED) agreed = status;
        if (status != NORIA_FAILED) continue;
        TRY(ranks_wait(s->ranks, send_notes(s, status, error, sizeof *error), UNDER_WAY, NULL, error));
        const char *message = note_of(s, rank, sizeof *error)->load;
        return fail(error, "rank %d: %.*s", rank, (int)sizeof *error - 32, message);
    }
    return agreed;
}

static noria_status swap_notes(shard *s, noria_status status, const void *load, size_t load_bytes, noria_error *error) {
    TRY(ranks_wait(s->ranks, send_notes(s, status, load, load_bytes), MAY_BE_LONG, NULL, error));
    return read_notes(s, load_bytes, error);
}

noria_status shard_agree(shard *s, noria_status status, noria_error *error) {
    return swap_notes(s, status, NULL, 0, error);
}

/* ---- Opening ---- */

typedef struct {
    uint64_t unit_bytes[N_UNITS];
    int64_t n_logits;
} shard_sizes;

static noria_status learn_sizes(shard *s, shard_sizes own, const noria_control *control, noria_error *error) {
    TRY(ranks_wait(s->ranks, send_notes(s, NORIA_OK, &own, sizeof own), MAY_BE_LONG, control, error));
    for (int32_t rank = 0; rank < s->count; rank++) {
        const shard_sizes *sizes = (const shard_sizes *)note_of(s, rank, sizeof own)->load;
        for (int unit = 0; unit < N_UNITS; unit++) {
            s->unit_parts[unit].starts[rank] = (int)s->unit_bytes[unit];
            s->unit_parts[unit].sizes[rank] = (int)sizes->unit_bytes[unit];
            s->unit_bytes[unit] += sizes->unit_bytes[unit];
        }
        s->first_tokens[rank + 1] = s->vocabulary += (int32_t)sizes->n_logits;
    }
    return NORIA_OK;
}

static size_t widest_sum(const noria_program *p) {
    int32_t width = 0;
    for (const noria_op *op = p->ops; op < p->ops + p->n_ops; op++)
        if (op->summed && p->buffers[op->output].width > width) width = p->buffers[op->output].width;
    return (size_t)width;
}

noria_status shard_open(shard *s, const noria_program *program, const noria_settings *settings,
                        const size_t own_bytes[N_UNITS], noria_error *error) {
    *s = (shard){.ranks = settings->ranks, .own = ranks_own(settings->ranks), .count = ranks_count(settings->ranks)};
    s->notes_bytes = (size_t)(s->count + 1) * note_bytes(SMALL_SUM_BYTES);
    if (!(s->notes = os_reserve(s->notes_bytes))) return out_of_memory(error);
    shard_sizes own = {{own_bytes[UNIT_PAGE], own_bytes[UNIT_SLOT]},
                       program->buffers[program->ops[program->n_ops - 1].output].width};
    TRY(learn_sizes(s, own, settings->control, error));

    size_t max_rows = (size_t)settings->max_rows, n_entries = (size_t)settings->max_sequences * settings->max_pages;
    s->batch_bytes = max_rows * (sizeof(noria_row) + sizeof(noria_leg)) + n_entries * sizeof(int32_t);
    s->sum_bytes = (max_rows * widest_sum(program) + (size_t)s->count * SUM_LANES) * sizeof(float);
    s->logits_bytes = (size_t)settings->max_outputs * ((size_t)s->vocabulary + 2 * (size_t)s->count) * sizeof(float);
    if (s->batch_bytes > INT_MAX || s->sum_bytes > INT_MAX || s->logits_bytes > INT_MAX ||
        s->unit_bytes[UNIT_PAGE] + s->unit_bytes[UNIT_SLOT] > INT_MAX)
        return fail(error, "the ranks would exchange more than 2 GiB at once; use fewer rows in a step");
    s->batch = os_reserve(s->batch_bytes);
    s->own_page = os_reserve(s->own_page_bytes = own_bytes[UNIT_PAGE] + own_bytes[UNIT_SLOT] + 1);
    s->staging = os_reserve(s->sum_bytes);
    s->incoming = os_reserve(s->sum_bytes);
    s->pieces = os_reserve(s->logits_bytes);
    s->logits = os_reserve(s->logits_bytes);
    s->is_open = s->batch && s->own_page && s->staging && s->incoming && s->pieces && s->logits;
    return s->is_open ? NORIA_OK : out_of_memory(error);
}

static noria_status join_gpus(shard *s, const char *library, device *gpu, noria_error *error) {
    nccl_id id = {0};
    noria_status opened = nccl_open(library, gpu, s->own, s->count, s->sum_bytes / sizeof(float), &s->nccl, &id, error);
    TRY(swap_notes(s, opened, &id, sizeof id, error));
    memcpy(&id, note_of(s, 0, sizeof id)->load, sizeof id);
    return shard_agree(s, nccl_join(s->nccl, id, error), error);
}

noria_status shard_link_gpus(shard *s, const char *library, device *gpu, notice_board *notices, noria_error *error) {
    noria_status status = join_gpus(s, library, gpu, error);
    if (status == NORIA_OK || noria_ranks_broken(s->ranks)) return status;
    nccl_close(s->nccl);
    s->nccl = NULL;
    notice_add(notices, NOTICE_NO_NCCL, "sums between the GPUs go through the host, which is slower (%s)",
               error->message);
    return NORIA_OK;
}

void shard_close(shard *s) {
    if (s->is_open && s->own == 0) shard_pass_order(s, &(order){.kind = ORDER_CLOSE}, &(noria_error){0});
    nccl_close(s->nccl);
    os_release(s->notes, s->notes_bytes);
    os_release(s->batch, s->batch_bytes);
    os_release(s->own_page, s->own_page_bytes);
    os_release(s->staging, s->sum_bytes);
    os_release(s->incoming, s->sum_bytes);
    os_release(s->pieces, s->logits_bytes);
    os_release(s->logits, s->logits_bytes);
}

/* ---- Orders ---- */

static size_t table_bytes_of(const noria_batch *batch) {
    return (size_t)batch->n_sequences * (size_t)batch->table_stride * sizeof(int32_t);
}

static size_t batch_bytes_of(const noria_batch *batch) {
    return (size_t)batch->n_rows * sizeof(noria_row) + (size_t)batch->n_legs * sizeof(noria_leg) +
           table_bytes_of(batch);
}

/* An array's place in the message. Rank 0 fills it. */
static void *place_array(const shard *s, char **next, const void *given, size_t size) {
    if (s->own == 0 && size) memcpy(*next, given, size);
    return (*next += size) - size;
}

noria_status shard_pass_order(shard *s, order *o, noria_error *error) {
    noria_batch *batch = &o->batch;
    if (s->own == 0 && batch_bytes_of(batch) > s->batch_bytes)
        return fail(error, "the page tables are longer than the pool");
    TRY(ranks_wait(s->ranks, ranks_broadcast(s->ranks, o, sizeof *o), MAY_BE_LONG, NULL, error));
    if (batch->n_rows == 0) return NORIA_OK;
    if (batch_bytes_of(batch) > s->batch_bytes) return fail(error, "rank 0 has other limits than rank %d", s->own);
    char *next = s->batch;
    batch->rows = place_array(s, &next, batch->rows, (size_t)batch->n_rows * sizeof(noria_row));
    batch->legs = place_array(s, &next, batch->legs, (size_t)batch->n_legs * sizeof(noria_leg));
    batch->page_tables = place_array(s, &next, batch->page_tables, table_bytes_of(batch));
    return ranks_wait(s->ranks, ranks_broadcast(s->ranks, s->batch, (int)(next - s->batch)), UNDER_WAY, NULL, error);
}

/* ---- Sums ---- */

static inline void add_lanes(float *out, const float *const *terms, int32_t n_terms, size_t at, size_t lanes) {
    float sums[SUM_LANES];
    memcpy(sums, terms[0] + at, lanes * sizeof(float));
    for (int32_t term = 1; term < n_terms; term++)
        for (size_t lane = 0; lane < lanes; lane++) sums[lane] += terms[term][at + lane];
    memcpy(out + at, sums, lanes * sizeof(float));
}

/* `out` may be one of the terms. */
static void add_in_order(float *out, const float *const *terms, int32_t n_terms, size_t count) {
    size_t at = 0;
    for (; at + SUM_LANES <= count; at += SUM_LANES) add_lanes(out, terms, n_terms, at, SUM_LANES);
    if (at < count) add_lanes(out, terms, n_terms, at, count - at);
}

static noria_status sum_small(shard *s, noria_status status, float *values, size_t count, noria_error *error) {
    TRY(swap_notes(s, status, values, count * sizeof(float), error));
    const float *terms[NORIA_MAX_RANKS] = {0};
    for (int32_t rank = 0; rank < s->count; rank++)
        terms[rank] = (const float *)note_of(s, rank, count * sizeof(float))->load;
    add_in_order(values, terms, s->count, count);
    return NORIA_OK;
}

/* Each rank adds up one block of the values, and then hands it round. */
static noria_status sum_large(shard *s, noria_status status, float *values, size_t count, noria_error *error) {
    rank_blocks blocks = {0}, received = {0};
    for (int32_t rank = 0; rank < s->count; rank++) {
        blocks.starts[rank] = (int)(count * rank / s->count * sizeof(float));
        blocks.sizes[rank] = (int)(count * (rank + 1) / s->count * sizeof(float)) - blocks.starts[rank];
    }
    float *own_block = values + blocks.starts[s->own] / sizeof(float);
    size_t own_count = (size_t)blocks.sizes[s->own] / sizeof(float);
    const float *terms[NORIA_MAX_RANKS] = {0};
    for (int32_t rank = 0; rank < s->count; rank++) {
        received.starts[rank] = rank * blocks.sizes[s->own];
        received.sizes[rank] = blocks.sizes[s->own];
        terms[rank] = rank == s->own ? own_block : s->incoming + rank * own_count;
    }
    rank_blocks sent = blocks;
    sent.sizes[s->own] = received.sizes[s->own] = 0;

    rank_request notes = send_notes(s, status, NULL, 0);
    rank_request swap = ranks_swap_blocks(s->ranks, values, &sent, s->incoming, &received);
    TRY(ranks_wait(s->ranks, notes, MAY_BE_LONG, NULL, error));
    TRY(ranks_wait(s->ranks, swap, UNDER_WAY, NULL, error));
    TRY(read_notes(s, 0, error));
    add_in_order(own_block, terms, s->count, own_count);
    return ranks_wait(s->ranks, ranks_spread_blocks(s->ranks, values, &blocks), UNDER_WAY, NULL, error);
}

/* A narrow step never waits for the GPU here: a rank that has failed sends what it has, and says so at the end. */
static noria_status sum_on_gpus(shard *s, noria_status own, int32_t buffer, int32_t n_rows, size_t count,
                                noria_error *error) {
    if (n_rows > NORIA_NARROW_ROWS) TRY(shard_agree(s, own, error));
    noria_status status = nccl_sum(s->nccl, buffer, count, error);
    if (status != NORIA_OK) ranks_break(s->ranks);
    return status;
}

noria_status shard_sum(shard *s, noria_status *own, device *d, int32_t buffer, int32_t n_rows, noria_error *error) {
    size_t count = (size_t)n_rows * (size_t)d->setup.program->buffers[buffer].width, size = count * sizeof(float);
    if (s->nccl) return sum_on_gpus(s, *own, buffer, n_rows, count, error);
    const void *data = NULL;
    if (*own == NORIA_OK) *own = d->api->read_buffer(d->instance, buffer, n_rows, &data, error);
    double start = os_seconds();
    bool in_place = *own == NORIA_OK && d->api == &noria_cpu_backend;
    float *values = in_place ? (float *)data : s->staging;
    if (*own == NORIA_OK && !in_place) memcpy(values, data, size);
    TRY((size * (size_t)(s->count - 1) <= SMALL_SUM_BYTES ? sum_small : sum_large)(s, *own, values, count, error));
    if (!in_place) *own = d->api->write_buffer(d->instance, buffer, n_rows, values, error);
    s->exchange_seconds += os_seconds() - start;
    return NORIA_OK;
}

/* ---- Results ---- */

void stats_add(noria_stats *total, const noria_stats *part) {
    total->weight_bytes += part->weight_bytes;
    total->expert_hits += part->expert_hits;
    total->expert_misses += part->expert_misses;
    total->bytes_read += part->bytes_read;
    total->bytes_uploaded += part->bytes_uploaded;
    total->prefetched += part->prefetched;
    total->prefetches_used += part->prefetches_used;
}

noria_status shard_end_step(shard *s, noria_status status, const noria_stats *own, noria_error *error) {
    TRY(swap_notes(s, status, own, sizeof *own, error));
    s->others = (noria_stats){0};
    for (int32_t rank = 0; rank < s->count; rank++)
        if (rank != s->own) stats_add(&s->others, (const noria_stats *)note_of(s, rank, sizeof *own)->load);
    return NORIA_OK;
}

static size_t logits_of(const shard *s, int32_t rank) {
    return (size_t)(s->first_tokens[rank + 1] - s->first_tokens[rank]);
}

noria_status shard_join_logits(shard *s, int32_t n_rows, const float **logits, noria_error *error) {
    rank_blocks blocks;
    for (int32_t rank = 0; rank < s->count; rank++) {
        blocks.starts[rank] = n_rows * s->first_tokens[rank] * (int)sizeof(float);
        blocks.sizes[rank] = n_rows * (int)(logits_of(s, rank) * sizeof(float));
    }
    TRY(ranks_wait(s->ranks, ranks_collect_blocks(s->ranks, *logits, s->pieces, &blocks), UNDER_WAY, NULL, error));
    *logits = n_rows == 1 ? s->pieces : s->logits;
    if (n_rows == 1 || s->own != 0) return NORIA_OK;
    const float *piece = s->pieces;
    for (int32_t rank = 0; rank < s->count; rank++)
        for (size_t row = 0; row < (size_t)n_rows; row++, piece += logits_of(s, rank))
            memcpy(s->logits + row * s->vocabulary + s->first_tokens[rank], piece, logits_of(s, rank) * sizeof(float));
    return NORIA_OK;
}

noria_status shard_join_tokens(shard *s, int32_t n_rows, const float *logits, int32_t *tokens, noria_error *error) {
    noria_score *own = (noria_score *)s->logits, *all = (noria_score *)s->pieces;
    for (int32_t row = 0; row < n_rows; row++, logits += logits_of(s, s->own))
        own[row] = tokens[row] == NORIA_NONE
                       ? (noria_score){NORIA_NONE, 0}
                       : (noria_score){s->first_tokens[s->own] + tokens[row], logits[tokens[row]]};
    TRY(ranks_wait(s->ranks, ranks_gather_everywhere(s->ranks, own, n_rows * (int)sizeof *own, all), UNDER_WAY, NULL,
                   error));
    for (int32_t row = 0; row < n_rows; row++) {
        noria_score best = all[row];
        for (int32_t rank = 1; rank < s->count && best.token != NORIA_NONE; rank++) {
            noria_score other = all[rank * n_rows + row];
            if (other.token == NORIA_NONE || other.value > best.value) best = other;
        }
        tokens[row] = best.token;
    }
    return NORIA_OK;
}

noria_status shard_collect_page(shard *s, state_unit unit, void *page, noria_error *error) {
    return ranks_wait(s->ranks, ranks_collect_blocks(s->ranks, s->own_page, page, &s->unit_parts[unit]), UNDER_WAY,
                      NULL, error);
}

noria_status shard_deal_page(shard *s, state_unit unit, const void *page, noria_error *error) {
    return ranks_wait(s->ranks, ranks_deal_blocks(s->ranks, page, &s->unit_parts[unit], s->own_page), UNDER_WAY, NULL,
                      error);
}
