/* Prints the gigabytes a second that some threads read from memory, for scripts/race.py.
 *
 *     cc -O2 -pthread scripts/memory_rate.c -o .build/memory_rate && .build/memory_rate THREADS */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { MOST_THREADS = 1024, HUGE_PAGE = 2 << 20, SHARE_BYTES = 128 << 20, PASSES = 48, AHEAD = 8192, CACHE_LINE = 64 };

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void *read_share(void *share) {
    for (int pass = 0; pass < PASSES; pass++) {
        for (const char *at = share; at < (char *)share + SHARE_BYTES; at += CACHE_LINE) {
            __builtin_prefetch(at + AHEAD);
            (void)*(const volatile char *)at;
        }
    }
    return NULL;
}

int main(int count, char **arguments) {
    int n_threads = count == 2 ? atoi(arguments[1]) : 0;
    if (n_threads < 1 || n_threads > MOST_THREADS) return fprintf(stderr, "usage: memory_rate THREADS\n"), 2;
    size_t size = (size_t)n_threads * SHARE_BYTES;
    char *memory = aligned_alloc(HUGE_PAGE, size + HUGE_PAGE);
    if (!memory) return perror("memory_rate"), 1;
    madvise(memory, size, MADV_HUGEPAGE);
    memset(memory, 1, size);
    pthread_t threads[MOST_THREADS];
    double start = seconds();
    for (int i = 0; i < n_threads; i++)
        if (pthread_create(&threads[i], NULL, read_share, memory + (size_t)i * SHARE_BYTES)) return 1;
    for (int i = 0; i < n_threads; i++) pthread_join(threads[i], NULL);
    printf("%.2f\n", (double)size * PASSES / (seconds() - start) / 1e9);
    return 0;
}
