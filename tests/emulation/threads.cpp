#include "threads.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "device.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

int thread_number;
void *dynamic_shared_memory;

namespace {

enum { STACK_BYTES = 128 << 10, GROUP_SLOTS = MAX_BLOCK_THREADS / 32 + MAX_BLOCK_THREADS / 64 };

struct pending_copy {
    void *destination;
    const void *source;
    size_t size, group;
};

struct fibre {
    void *registers[5]; /* for __builtin_setjmp, which is far cheaper than swapcontext */
    dim3 index;
    int number;
    fibre *next; /* in whichever queue holds it */
    bool exited;
    size_t committed_groups;
    std::vector<pending_copy> copies;
};

struct queue {
    fibre *first, *last;
    int count;

    void push(fibre *f) {
        f->next = nullptr;
        (count++ ? last->next : first) = f;
        last = f;
    }
    fibre *pop() {
        fibre *f = first;
        first = f->next;
        count--;
        return f;
    }
    void move_to_front_of(queue &other) {
        if (!count) return;
        last->next = other.count ? other.first : nullptr;
        other = {first, other.count ? other.last : last, count + other.count};
        count = 0;
    }
};

/* Lanes that exchange values. There are two rounds of them, since a lane can be one exchange ahead. */
struct lane_group {
    queue waiting;
    int alive, round;
    const char *operation;
    size_t size;
    alignas(64) unsigned char values[2][64 * MAX_EXCHANGE_BYTES];
};

fibre fibres[MAX_BLOCK_THREADS], launcher, *current;
int fibres_made, threads_alive;
queue ready, at_barrier;
lane_group groups[GROUP_SLOTS];
const std::function<void()> *thread_body;
const void *running_kernel;

lane_group &group_of(int thread, int lanes) {
    return groups[lanes == 32 ? thread / 32 : MAX_BLOCK_THREADS / 32 + thread / 64];
}

__attribute__((noipa, noreturn)) void resume(fibre *f) {
    current = f;
    threadIdx = f->index;
    thread_number = f->number;
    __builtin_longjmp(f->registers, 1);
}

__attribute__((noipa)) void yield() {
    if (!ready.count && threads_alive)
        fault("deadlock: %d of %d threads wait at a barrier, and the rest for their wave", at_barrier.count,
              threads_alive);
    if (!__builtin_setjmp(current->registers)) resume(ready.count ? ready.pop() : &launcher);
}

/* A released wave goes first, so it runs as far ahead of the others as barriers allow. */
void release_if_complete(lane_group &group, int first_thread, int lanes) {
    if (!group.waiting.count || group.waiting.count < group.alive) return;
    for (int lane = 0; group.alive < lanes && lane < lanes; lane++)
        if (fibres[first_thread + lane].exited) memset(group.values[group.round] + lane * group.size, POISON, group.size);
    group.round ^= 1;
    group.waiting.move_to_front_of(ready);
}

void release_barrier_if_complete() {
    if (at_barrier.count == threads_alive) at_barrier.move_to_front_of(ready);
}

void exit_thread() {
    current->exited = true;
    current->copies.clear();
    threads_alive--;
    for (int lanes = 32; lanes <= EMULATED_WAVE; lanes *= 2) {
        lane_group &group = group_of(thread_number, lanes);
        group.alive--;
        release_if_complete(group, thread_number / lanes * lanes, lanes);
    }
    release_barrier_if_complete();
}

__attribute__((noipa)) void fibre_main() {
    if (!__builtin_setjmp(current->registers)) resume(&launcher);
    for (;;) {
        (*thread_body)();
        exit_thread();
        yield();
    }
}

__attribute__((noipa)) void make_fibre(int number) {
    /* The stacks are staggered, or their tops would all compete for the same cache sets. */
    size_t stagger = number % 64 * 448;
    char *stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) fault("no memory for a fibre's stack");
    mprotect(stack, 1, PROT_NONE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES - stagger;
    makecontext(&context, fibre_main, 0);
    current = &fibres[number];
    current->number = number;
    if (!__builtin_setjmp(launcher.registers)) setcontext(&context);
}

/* Static shared arrays are this library's only thread-local data, so they can be poisoned as one. */
void poison_static_shared_memory() {
    dl_iterate_phdr(
        [](dl_phdr_info *library, size_t, void *) {
            size_t size = 0;
            bool ours = false;
            for (int i = 0; i < library->dlpi_phnum; i++) {
                const auto &segment = library->dlpi_phdr[i];
                if (segment.p_type == PT_TLS) size = segment.p_memsz;
                ours |= (uintptr_t)&launcher - library->dlpi_addr - segment.p_vaddr < segment.p_memsz;
            }
            if (ours && library->dlpi_tls_data) memset(library->dlpi_tls_data, POISON, size);
            return (int)ours;
        },
        nullptr);
}

__attribute__((noipa)) void run_block(int threads, bool backwards) {
    for (int number = 0; number < threads; number += 32)
        for (int lanes = 32; lanes <= EMULATED_WAVE; lanes *= 2)
            group_of(number, lanes).alive = std::min(lanes, threads - number / lanes * lanes);
    for (int i = 0; i < threads; i++) {
        fibre *f = &fibres[backwards ? threads - 1 - i : i];
        f->exited = false;
        ready.push(f);
    }
    threads_alive = threads;
    current = &launcher;
    yield();
}

dim3 unflatten(size_t number, dim3 size) { return dim3(number % size.x, number / size.x % size.y, number / size.x / size.y); }

}  // namespace

unsigned random_below(unsigned limit) {
    static const char *seed = getenv("NORIA_EMULATED_SEED");
    static std::mt19937 generator(seed ? atoi(seed) : 0);
    return generator() % limit;
}

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    Dl_info library;
    if (running_kernel && dladdr(running_kernel, &library))
        fprintf(stderr, "\n  in block (%u, %u, %u), thread %d of the kernel at: addr2line -Cfe %s %#zx", blockIdx.x,
                blockIdx.y, blockIdx.z, thread_number, library.dli_fname,
                (uintptr_t)running_kernel - (uintptr_t)library.dli_fbase);
    fputc('\n', stderr);
    abort();
}

void run_grid(const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread) {
    int threads = block.x * block.y * block.z;
    while (fibres_made < threads) make_fibre(fibres_made++);
    for (int number = 0; number < MAX_BLOCK_THREADS; number++) fibres[number].exited = true;
    for (int number = 0; number < threads; number++) fibres[number].index = unflatten(number, block);
    gridDim = grid, blockDim = block, thread_body = &thread, running_kernel = kernel;

    static guarded_memory shared(MAX_SHARED_BYTES, 16);
    size_t padded_bytes = (shared_bytes + 15) / 16 * 16;
    dynamic_shared_memory = shared.data + MAX_SHARED_BYTES - padded_bytes;
    poison_static_shared_memory();

    /* Hardware promises no order among blocks or threads, so each runs forwards or backwards by chance. */
    size_t blocks = (size_t)grid.x * grid.y * grid.z;
    bool backwards = random_below(2);
    for (size_t i = 0; i < blocks; i++) {
        blockIdx = unflatten(backwards ? blocks - 1 - i : i, grid);
        memset(dynamic_shared_memory, POISON, padded_bytes);
        run_block(threads, random_below(2));
    }
    running_kernel = nullptr;
}

void block_barrier() {
    at_barrier.push(current);
    release_barrier_if_complete();
    yield();
}

const unsigned char *exchange_bytes(const char *operation, int lanes, const void *value, size_t size) {
    lane_group &group = group_of(thread_number, lanes);
    if (!group.waiting.count)
        group.operation = operation, group.size = size;
    else if (group.size != size || (group.operation != operation && strcmp(group.operation, operation)))
        fault("a wave has diverged: one lane is at %s and another at %s", group.operation, operation);
    unsigned char *values = group.values[group.round];
    int lane = thread_number & (lanes - 1);
    if (size == 4) /* Most exchanges; a constant size saves a call. */
        memcpy(values + lane * 4, value, 4);
    else
        memcpy(values + lane * size, value, size);
    group.waiting.push(current);
    release_if_complete(group, thread_number - lane, lanes);
    yield();
    return values;
}

void copy_later(void *destination, const void *source, size_t size) {
    memset(destination, POISON, size);
    current->copies.push_back({destination, source, size, current->committed_groups});
}

void commit_copies() { current->committed_groups++; }

void finish_copies(size_t groups_left) {
    auto &copies = current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + groups_left < current->committed_groups; ++copy)
        memcpy(copy->destination, copy->source, copy->size);
    copies.erase(copies.begin(), copy);
}

}  // namespace emulation
