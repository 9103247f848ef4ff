/* What the library needs from the operating system beyond POSIX. */
#ifndef NORIA_OS_H
#define NORIA_OS_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { HUGE_PAGE_BYTES = 2 << 20 };

/* Zeroed memory that is committed when first touched, in huge pages where it is that large.
 * NULL if there is none. */
void *os_reserve(size_t size);
void os_release(void *memory, size_t size);

/* Commits whole pages of reserved memory without changing them. Does nothing before Linux 5.14. */
void os_commit(void *memory, size_t size);
/* Gives back the whole pages inside a range, locked or not. */
void os_discard(const void *memory, size_t size);
/* Reads in a range of a mapped file and fills its page tables. False if the file cannot supply it. */
bool os_populate(const void *memory, size_t size);
/* Keeps a range in memory from when each page is first touched. False, with errno, if refused. */
bool os_lock(const void *memory, size_t size);
uint64_t os_physical_bytes(void);
/* Opens a file for reads that bypass the page cache; -1 if refused. */
int os_open_direct(const char *path);
void os_stop_read_ahead(int file);
/* Takes a range of a file out of the page cache. */
void os_drop_cached(int file, uint64_t start, uint64_t size);
struct stat;
uint64_t os_modified_nanoseconds(const struct stat *status);

/* Sleeps while `*word` is `expected`; may return early. */
void os_wait(uint32_t *word, uint32_t expected);
void os_wait_for(uint32_t *word, uint32_t expected, double most_seconds);
void os_wake_all(uint32_t *word);

/* Starts a thread that takes no signals: Ctrl-C must reach one that can act on it. Returns 0 or an error number. */
int os_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
/* Lets the calling thread run only on a core that has nothing else to do. */
void os_run_when_idle(void);
/* Asks that the calling thread, which runs only briefly, get a busy core as soon as it wakes. */
void os_run_in_short_bursts(void);

#ifdef __aarch64__
bool os_has_arm_dot_product(void);
#endif

/* A monotonic clock. */
double os_seconds(void);

/* One turn of a spinning wait. */
static inline void os_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#ifdef __cplusplus
}
#endif
#endif
