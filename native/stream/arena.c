#include "arena.h"

#include "error.h"
#include "os.h"

enum {
    FIRST_BYTES = 1 << 30, /* usable at once, whatever the cost */
    LEAD_PAGES = 128,
    BYTES_PER_STALLED_SECOND = 64 << 20 /* for a machine that never has a core to spare */
};

static void *touch_ahead(void *argument) {
    cache_arena *a = argument;
    os_run_when_idle();
    for (uint32_t page = 0;;) {
        uint32_t wanted = __atomic_load_n(&a->wanted_pages, __ATOMIC_ACQUIRE);
        size_t start = (size_t)page * HUGE_PAGE_BYTES;
        if (start >= a->size || __atomic_load_n(&a->closing, __ATOMIC_RELAXED)) return NULL;
        if (page < wanted) {
            os_commit(a->memory + start, a->size - start < HUGE_PAGE_BYTES ? a->size - start : HUGE_PAGE_BYTES);
            __atomic_store_n(&a->touched_pages, ++page, __ATOMIC_RELAXED);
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
    a->has_thread = os_start_thread(&a->thread, touch_ahead, a) == 0;
    return NORIA_OK;
}

void arena_close(cache_arena *a) {
    if (a->has_thread) {
        __atomic_store_n(&a->closing, true, __ATOMIC_RELAXED);
        want_pages(a, UINT32_MAX);
        pthread_join(a->thread, NULL);
    }
    os_release(a->memory, a->size);
}

void arena_note_use(cache_arena *a, size_t bytes) {
    uint32_t pages = (uint32_t)(bytes / HUGE_PAGE_BYTES) + LEAD_PAGES;
    if (pages > a->wanted_pages) want_pages(a, pages);
}

size_t arena_usable_bytes(const cache_arena *a, double stalled_seconds) {
    size_t touched = (size_t)__atomic_load_n(&a->touched_pages, __ATOMIC_RELAXED) * HUGE_PAGE_BYTES;
    size_t granted = FIRST_BYTES + (size_t)(stalled_seconds * BYTES_PER_STALLED_SECOND);
    return touched > granted ? touched : granted;
}
