/* Latent attention, as every back end sees it: where entries lie, and what a position sees and pools. */
#ifndef NORIA_LATENT_H
#define NORIA_LATENT_H

#include "fixed_state.h"

/* A state of entries, `offset` bytes into each page. */
typedef struct {
    size_t offset;
    int32_t size, ratio;
} entry_layout;

/* An entry lives in the page of the position that completes it. */
FOR_ANY_DEVICE uint16_t *entry_at(uint8_t *const *pages, entry_layout layout, int32_t entry) {
    uint32_t last = (uint32_t)((entry + 1) * layout.ratio - 1);
    uint16_t *first = (uint16_t *)(pages[last / NORIA_PAGE_POSITIONS] + layout.offset);
    return first + last % NORIA_PAGE_POSITIONS / (uint32_t)layout.ratio * (uint32_t)layout.size;
}

FOR_ANY_DEVICE size_t entry_page_bytes(int32_t size, int32_t ratio) {
    return (size_t)((NORIA_PAGE_POSITIONS + ratio - 1) / ratio * size) * sizeof(uint16_t);
}

/* The entries that one position attends to. */
typedef struct {
    uint8_t *const *pages;
    entry_layout layout;
    const uint32_t *chosen; /* NULL for all that are visible */
    int32_t count, visible;
} entry_list;

FOR_ANY_DEVICE entry_list entries_seen(uint8_t *const *pages, entry_layout layout, int32_t position,
                                       const uint32_t *chosen, int32_t most_chosen) {
    int32_t visible = layout.ratio ? (position + 1) / layout.ratio : 0;
    entry_list list = {pages, layout, chosen, chosen && most_chosen < visible ? most_chosen : visible, visible};
    return list;
}

FOR_ANY_DEVICE const uint16_t *listed_entry(const entry_list *list, int32_t i) {
    if (list->chosen && list->chosen[i] < (uint32_t)list->visible) i = (int32_t)list->chosen[i];
    return entry_at(list->pages, list->layout, i);
}

/* A position's row of a buffer whose earlier rows the run's ring keeps. */
FOR_ANY_DEVICE const float *row_at(const slot_run *run, const float *tile_rows, int32_t position) {
    if (position < run->position) return past_row(run, position);
    return tile_rows + (size_t)(run->first_row + position - run->position) * (size_t)run->state.row_values;
}

/* One of the positions that an entry pools. */
typedef struct {
    const float *values, *gates, *biases;
} pooled_row;

/* Where an entry that ends at `last` starts to pool. The ring's tail is as long as the pool, less one. */
FOR_ANY_DEVICE int32_t first_pooled(const slot_run *run, int32_t last) {
    return last > run->state.tail ? last - run->state.tail : 0;
}

FOR_ANY_DEVICE pooled_row pooled_at(const slot_run *run, const float *tile_rows, const float *biases, int32_t size,
                                    int32_t ratio, int32_t last, int32_t position) {
    int32_t width = run->state.row_values / 2, column = last - position < ratio ? width - size : 0;
    const float *row = row_at(run, tile_rows, position);
    pooled_row pooled = {row + column, row + width + column, biases + position % ratio * width + column};
    return pooled;
}

#endif
