#include "os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

/* AddressSanitizer does not watch mappings, so under it each ends in a poisoned margin. */
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *start, size_t size);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *start, size_t size);
static size_t margin(void) { return __asan_poison_memory_region ? 4096 : 0; }

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t whole_pages(size_t size) {
    size_t page = page_size();
    return (size + page - (size > 0)) / page * page;
}

static char *map_aligned(size_t size) {
    size = whole_pages(size);
    size_t slack = size >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *start = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    if (!slack) return start;
    size_t lead = -(uintptr_t)start % HUGE_PAGE_BYTES;
    if (lead) munmap(start, lead);
    munmap(start + lead + size, slack - lead);
    madvise(start + lead, size, MADV_HUGEPAGE);
    return start + lead;
}

void *os_reserve(size_t size) {
    char *memory = map_aligned(size + margin());
    if (memory && margin()) __asan_poison_memory_region(memory + size, margin());
    return memory;
}

void os_release(void *memory, size_t size) {
    if (memory && margin()) __asan_unpoison_memory_region((char *)memory + size, margin());
    if (memory) munmap(memory, whole_pages(size + margin()));
}

void os_commit(void *memory, size_t size) { madvise(memory, size, MADV_POPULATE_WRITE); }

void os_discard(const void *memory, size_t size) {
    uintptr_t start = whole_pages((uintptr_t)memory), end = ((uintptr_t)memory + size) / page_size() * page_size();
    if (start >= end || madvise((void *)start, end - start, MADV_DONTNEED) == 0) return;
    munlock((void *)start, end - start);
    madvise((void *)start, end - start, MADV_DONTNEED);
}

bool os_populate(const void *memory, size_t size) {
    size_t lead = (uintptr_t)memory % page_size();
    void *start = (char *)memory - lead;
    if (madvise(start, lead + size, MADV_POPULATE_READ) == 0) return true;
    if (errno == EFAULT) return false;
    madvise(start, lead + size, MADV_WILLNEED); /* before Linux 5.14 */
    return true;
}

bool os_lock(const void *memory, size_t size) { return mlock2(memory, size, MLOCK_ONFAULT) == 0; }

uint64_t os_physical_bytes(void) { return (uint64_t)sysconf(_SC_PHYS_PAGES) * page_size(); }

int os_open_direct(const char *path) { return open(path, O_RDONLY | O_CLOEXEC | O_DIRECT); }

void os_stop_read_ahead(int file) { posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM); }

void os_drop_cached(int file, uint64_t start, uint64_t size) {
    posix_fadvise(file, (off_t)start, (off_t)size, POSIX_FADV_DONTNEED);
}

uint64_t os_modified_nanoseconds(const struct stat *status) {
    return (uint64_t)status->st_mtim.tv_sec * 1000000000 + (uint64_t)status->st_mtim.tv_nsec;
}

void os_wait(uint32_t *word, uint32_t expected) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, NULL, NULL, 0);
}

void os_wait_for(uint32_t *word, uint32_t expected, double most_seconds) {
    long nanoseconds = (long)(most_seconds * 1e9);
    struct timespec timeout = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, &timeout, NULL, 0);
}

void os_wake_all(uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0); }

int os_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int problem = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return problem;
}

void os_run_when_idle(void) { sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}); }

/* Since Linux 6.12 a thread with a shorter time slice preempts on waking. Older kernels ignore it. */
void os_run_in_short_bursts(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_nanoseconds, deadline, period;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) || attributes.policy != SCHED_OTHER) return;
    attributes.slice_nanoseconds = 100000;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

#ifdef __aarch64__
bool os_has_arm_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

double os_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
