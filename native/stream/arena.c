#include "arena.h"

#include "error.h"
#include "os.h"

enum {
    FIRST_BYTES = 256 << 20, /* usable at once, whatever the cost */
    LEAD_PAGES = 128,
    BYTES_PER_STALLED_SECOND = 64 << 20 /* for a machine that never has a core to spare */
};

static void *touch_ahead(void *argument) {
    toucher *self = argument;
    cache_arena *a = self->arena;
    os_run_when_idle();
    for (uint32_t page = self->next_page;;) {
        uint32_t wanted = __atomic_load_n(&a->wanted_pages, __ATOMIC_ACQUIRE);
        size_t start = (size_t)page * HUGE_PAGE_BYTES;
        if (start >= a->size || __atomic_load_n(&a->closing, __ATOMIC_RELAXED)) return NULL;
        if (page < wanted) {
            os_commit(a->memory + start, a->size - start < HUGE_PAGE_BYTES ? a->size - start : HUGE_PAGE_BYTES);
            __atomic_store_n(&self->next_page, page += ARENA_TOUCHERS, __ATOMIC_RELAXED);
        } else {
            os_wait(&a->wanted_pages, wanted);
        }
    }
}

static void want_pages(cache_arena *a, uint32_t count) {
    __atomic_store_n(&a->wanted_pages, count, __ATOMIC_RELEASE);
    os_wake_all(&a->wanted_pages);
}

noria_status arena_open(cache_arena *a, size_t size, noria_error *error) {
    *a = (cache_arena){.memory = os_reserve(size), .size = size, .wanted_pages = LEAD_PAGES};
    if (!a->memory) return fail(error, "out of memory for an expert cache of %zu MiB", size >> 20);
    for (uint32_t i = 0; i < ARENA_TOUCHERS; i++) a->touchers[i] = (toucher){.arena = a, .next_page = i};
    for (toucher *t = a->touchers; t < a->touchers + ARENA_TOUCHERS; t++, a->n_started++)
        if (os_start_thread(&t->thread, touch_ahead, t)) break;
    return NORIA_OK;
}

void arena_close(cache_arena *a) {
    __atomic_store_n(&a->closing, true, __ATOMIC_RELAXED);
    want_pages(a, UINT32_MAX);
    for (int32_t i = 0; i < a->n_started; i++) pthread_join(a->touchers[i].thread, NULL);
    os_release(a->memory, a->size);
}

void arena_note_use(cache_arena *a, size_t bytes) {
    uint32_t pages = (uint32_t)(bytes / HUGE_PAGE_BYTES) + LEAD_PAGES;
    if (pages > a->wanted_pages) want_pages(a, pages);
}

static size_t touched_bytes(const cache_arena *a) {
    uint32_t pages = UINT32_MAX;
    for (const toucher *t = a->touchers; t < a->touchers + ARENA_TOUCHERS; t++) {
        uint32_t next = __atomic_load_n(&t->next_page, __ATOMIC_RELAXED);
        if (next < pages) pages = next;
    }
    return (size_t)pages * HUGE_PAGE_BYTES;
}

bool arena_is_growing(const cache_arena *a) {
    size_t touched = touched_bytes(a);
    return touched < a->size && touched < (size_t)a->wanted_pages * HUGE_PAGE_BYTES;
}

size_t arena_usable_bytes(const cache_arena *a, double stalled_seconds) {
    size_t touched = touched_bytes(a);
    size_t granted = FIRST_BYTES + (size_t)(stalled_seconds * BYTES_PER_STALLED_SECOND);
    return touched > granted ? touched : granted;
}
