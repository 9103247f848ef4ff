/* What the library needs from the operating system beyond POSIX. */
#ifndef NORIA_OS_H
#define NORIA_OS_H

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

/* Sleeps while `*word` is `expected`; may return early. */
void os_wait(uint32_t *word, uint32_t expected);
void os_wake_all(uint32_t *word);

/* A monotonic clock. */
double os_seconds(void);

#ifdef __cplusplus
}
#endif
#endif
