/* Preloaded into a test's process, this makes reads of *.gguf files slow, short or failing.
 * faulty_disk.py sets the fields of `disk` while the library's threads read them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SECTOR = 4096, MAX_DESCRIPTORS = 4096, LOG_LENGTH = 1 << 16 };
enum { OTHER, BUFFERED, DIRECT };

struct {
    atomic_long refuse_direct_open, refuse_direct_read, refuse_locks;
    atomic_long most_delay_microseconds; /* each read sleeps for a random part of this */
    atomic_long most_bytes;              /* of one read */
    atomic_long interrupt_every, fail_every;
    atomic_long stall; /* reads wait while this is set */
    atomic_long reads, direct_reads, misaligned_reads, in_flight, most_in_flight;
    atomic_long offsets[LOG_LENGTH]; /* of each read, in the order in which they started */
} disk;

static atomic_char kinds[MAX_DESCRIPTORS];

static int refuse(int problem) {
    errno = problem;
    return -1;
}

/* O_DIRECT is imitated, so that the tests do not depend on the file system that holds their files. */
int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, int) : 0;
    va_end(arguments);
    const char *suffix = strrchr(path, '.');
    int kind = !suffix || strcmp(suffix, ".gguf") ? OTHER : flags & O_DIRECT ? DIRECT : BUFFERED;
    if (kind == DIRECT && disk.refuse_direct_open) return refuse(EINVAL);
    int descriptor = (int)syscall(SYS_openat, AT_FDCWD, path, kind == DIRECT ? flags & ~O_DIRECT : flags, mode);
    if (descriptor >= 0 && descriptor < MAX_DESCRIPTORS) kinds[descriptor] = (char)kind;
    return descriptor;
}

static bool is_turn(long number, long every) { return every && number % every == every - 1; }

static void take_time(long number) {
    long depth = ++disk.in_flight, most = disk.most_in_flight, delay = disk.most_delay_microseconds;
    while (depth > most && !atomic_compare_exchange_weak(&disk.most_in_flight, &most, depth)) continue;
    if (delay) usleep((useconds_t)(((uint64_t)number * 0x9e3779b97f4a7c15u >> 40) % (uint64_t)delay));
    while (disk.stall) usleep(1000);
    disk.in_flight--;
}

ssize_t pread(int descriptor, void *out, size_t size, off_t offset) {
    ssize_t (*real)(int, void *, size_t, off_t) = dlsym(RTLD_NEXT, "pread64");
    int kind = descriptor >= 0 && descriptor < MAX_DESCRIPTORS ? kinds[descriptor] : OTHER;
    if (kind == OTHER) return real(descriptor, out, size, offset);
    long number = disk.reads++, most = disk.most_bytes;
    disk.offsets[number % LOG_LENGTH] = offset;
    if (kind == DIRECT) {
        bool misaligned = ((uintptr_t)out | size | (uint64_t)offset) % SECTOR;
        disk.misaligned_reads += misaligned;
        if (misaligned || disk.refuse_direct_read) return refuse(EINVAL);
        disk.direct_reads++;
    }
    take_time(number);
    if (is_turn(number, disk.interrupt_every)) return refuse(EINTR);
    if (is_turn(number, disk.fail_every)) {
        memset(out, 0x55, size / 2); /* a failed read may have written anything */
        return refuse(EIO);
    }
    return real(descriptor, out, most && size > (size_t)most ? (size_t)most : size, offset);
}

int mlock2(const void *memory, size_t size, unsigned flags) {
    return disk.refuse_locks ? refuse(ENOMEM) : (int)syscall(SYS_mlock2, memory, size, flags);
}
