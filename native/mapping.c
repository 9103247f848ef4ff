/* Signal handlers belong to the whole process, so this file holds the library's only global state. */
#include "mapping.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Records are reused but never freed, so that the handler can walk them without a lock. */
struct file_mapping {
    _Atomic(char *) data; /* NULL while the record is unused */
    atomic_size_t size;
    atomic_bool damaged;
    file_mapping *next;
};

static _Atomic(file_mapping *) records;
static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction earlier_action;

static bool replace_with_zeros(const void *address) {
    for (file_mapping *m = records; m; m = m->next) {
        char *data = m->data;
        if (!data || (uintptr_t)address - (uintptr_t)data >= m->size) continue;
        m->damaged = true;
        return mmap(data, m->size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    int saved_errno = errno;
    bool is_fault = info->si_code > 0;
    if (!is_fault || !replace_with_zeros(info->si_addr)) {
        /* Not ours. A fault happens again on return, and then reaches the earlier handler. */
        sigaction(number, &earlier_action, NULL);
        if (!is_fault) raise(number);
    }
    errno = saved_errno;
}

static file_mapping *unused_record(void) {
    for (file_mapping *m = records; m; m = m->next)
        if (!m->data) return m;
    file_mapping *m = calloc(1, sizeof *m);
    if (!m) return NULL;
    if (!records)
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &earlier_action);
    m->next = records;
    records = m;
    return m;
}

file_mapping *mapping_open(int descriptor, size_t size) {
    char *data = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) return NULL;
    pthread_mutex_lock(&records_lock);
    file_mapping *m = unused_record();
    if (m) {
        m->damaged = false;
        m->size = size;
        m->data = data;
    }
    pthread_mutex_unlock(&records_lock);
    if (!m) munmap(data, size);
    return m;
}

void mapping_close(file_mapping *m) {
    if (!m) return;
    size_t size = m->size;
    munmap(atomic_exchange(&m->data, NULL), size);
}

const char *mapping_data(const file_mapping *m) { return m->data; }

bool mapping_damaged(const file_mapping *m) { return m->damaged; }
