#include "batch.h"

#include <stdlib.h>

#include "error.h"

/* What the batch's runs of adjacent rows claim for themselves. Neither list may hold a repeat. */
typedef struct {
    int32_t *sequences, *written_pages;
    int32_t n_sequences, n_written_pages;
} claims;

static int compare_indexes(const void *a, const void *b) { return *(const int32_t *)a - *(const int32_t *)b; }

static int32_t find_repeat(int32_t *indexes, int32_t count) {
    qsort(indexes, (size_t)count, sizeof *indexes, compare_indexes);
    for (int32_t i = 1; i < count; i++)
        if (indexes[i] == indexes[i - 1]) return indexes[i];
    return NORIA_NONE;
}

static noria_status check_run(const noria_batch *batch, const noria_row *first, const noria_row *last,
                              int32_t max_pages, claims *claimed, noria_error *error) {
    int32_t last_page = last->position / NORIA_PAGE_POSITIONS;
    if (last_page >= batch->table_stride || last_page >= max_pages)
        return fail(error, "position %d lies past the pages of sequence %d", last->position, last->sequence);
    const int32_t *table = batch->page_tables + (size_t)first->sequence * (size_t)batch->table_stride;
    for (int32_t i = 0; i <= last_page; i++) {
        if (table[i] < 0 || table[i] >= max_pages)
            return fail(error, "page %d is outside the pool of %d pages", table[i], max_pages);
        if (i >= first->position / NORIA_PAGE_POSITIONS) claimed->written_pages[claimed->n_written_pages++] = table[i];
    }
    claimed->sequences[claimed->n_sequences++] = first->sequence;
    return NORIA_OK;
}

static bool has_valid_eviction(const noria_row *row, const noria_row *first, const noria_settings *settings) {
    if (row->kept != first->kept || row->evicted != first->evicted) return false;
    if (!row->evicted) return !row->kept;
    return settings->rolling && row->evicted > 0 && row->kept >= 0 && row->kept <= row->position &&
           (row->kept | row->evicted) % NORIA_PAGE_POSITIONS == 0;
}

static noria_status check_rows(const noria_batch *batch, const noria_settings *settings, int32_t vocabulary,
                               claims *claimed, noria_error *error) {
    const noria_row *first = batch->rows, *end = batch->rows + batch->n_rows;
    int32_t n_outputs = 0;
    for (const noria_row *row = first; row < end; row++) {
        if (row->token < 0 || row->token >= vocabulary)
            return fail(error, "token %d is outside the model's vocabulary of %d", row->token, vocabulary);
        if (row->sequence < 0 || row->sequence >= batch->n_sequences)
            return fail(error, "sequence %d has no page table", row->sequence);
        if (row->position < 0 || (int64_t)row->position - first->position != row - first)
            return fail(error, "the positions of sequence %d are negative or not consecutive", row->sequence);
        if (!has_valid_eviction(row, first, settings))
            return fail(error, "sequence %d cannot keep %d positions and evict %d", row->sequence, row->kept,
                        row->evicted);
        n_outputs += row->wants_logits != 0;
        if (row + 1 == end || row[1].sequence != row->sequence) {
            TRY(check_run(batch, first, row, settings->max_pages, claimed, error));
            first = row + 1;
        }
    }
    if (n_outputs > settings->max_outputs)
        return fail(error, "%d rows want logits, but the limit is %d", n_outputs, settings->max_outputs);
    int32_t repeat = find_repeat(claimed->sequences, claimed->n_sequences);
    if (repeat != NORIA_NONE) return fail(error, "the rows of sequence %d are not adjacent", repeat);
    repeat = find_repeat(claimed->written_pages, claimed->n_written_pages);
    return repeat == NORIA_NONE ? NORIA_OK : fail(error, "the step would write page %d twice", repeat);
}

noria_status batch_validate(const noria_batch *batch, const noria_settings *settings, int32_t vocabulary,
                            noria_error *error) {
    if (batch->n_rows < 1 || batch->n_rows > settings->max_rows)
        return fail(error, "a step takes 1 to %d rows, not %d", settings->max_rows, batch->n_rows);
    if (batch->n_sequences < 1 || batch->n_sequences > settings->max_sequences)
        return fail(error, "a step takes 1 to %d sequences, not %d", settings->max_sequences, batch->n_sequences);
    if (!batch->rows || !batch->page_tables) return fail(error, "the batch lacks its rows or page tables");
    int32_t *lists = malloc(2 * (size_t)batch->n_rows * sizeof *lists);
    if (!lists) return out_of_memory(error);
    claims claimed = {.sequences = lists, .written_pages = lists + batch->n_rows};
    noria_status status = check_rows(batch, settings, vocabulary, &claimed, error);
    free(lists);
    return status;
}

tile batch_next_tile(const noria_batch *batch, tile previous, int32_t most_rows) {
    tile next = {.first_row = previous.first_row + previous.n_rows,
                 .first_output = previous.first_output + previous.n_outputs};
    for (; next.n_rows < most_rows && next.first_row + next.n_rows < batch->n_rows; next.n_rows++)
        next.n_outputs += batch->rows[next.first_row + next.n_rows].wants_logits != 0;
    return next;
}
