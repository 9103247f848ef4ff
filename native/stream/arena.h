/* The host cache's memory, which grows with use and in time that would otherwise go unused.
 * In a virtual machine the first touch of a page can cost ten times as much as reading it from the disk. */
#ifndef NORIA_ARENA_H
#define NORIA_ARENA_H

#include <pthread.h>
#include <stddef.h>

#include "noria.h"

enum { ARENA_TOUCHERS = 2 };

/* The touchers take the huge pages in turns. */
typedef struct {
    struct cache_arena *arena;
    uint32_t next_page;
    pthread_t thread;
} toucher;

typedef struct cache_arena {
    char *memory;
    size_t size;
    uint32_t wanted_pages;
    bool closing;
    int32_t n_started;
    toucher touchers[ARENA_TOUCHERS];
} cache_arena;

/* The arena needs closing even if this fails, and must not move. */
noria_status arena_open(cache_arena *arena, size_t size, noria_error *error);
void arena_close(cache_arena *arena);

/* Says that the first `bytes` are in use, so that the ones after them are made ready. */
void arena_note_use(cache_arena *arena, size_t bytes);
/* Whether idle cores have pages to touch. */
bool arena_is_growing(const cache_arena *arena);
/* How far the cache may reach by now, given how long the steps have waited for the disk. */
size_t arena_usable_bytes(const cache_arena *arena, double stalled_seconds);

#endif
