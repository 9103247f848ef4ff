#include "threads.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "device.h"

dim3 threadIdx(0, 0, 0), blockIdx, blockDim, gridDim;

namespace emulation {

uint8_t *block_shared_memory;

namespace {

enum { STACK_BYTES = 128 << 10, SHARED_ALIGNMENT = 1024, MAX_IDLE_SPINS = 1 << 22 };

struct async_groups {
    std::vector<std::pair<size_t, std::function<void()>>> effects; /* each with its group's number */
    size_t committed;
};

struct fibre {
    void *registers[5]; /* for __builtin_setjmp, which is far cheaper than swapcontext */
    fibre *next;        /* in whichever queue holds it */
    unsigned number;
    bool exited;
    async_groups async[ASYNC_KINDS];
};

struct queue {
    fibre *first, *last;
    int count;

    void push(fibre *f) {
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
        last->next = other.first;
        other = {first, other.count ? other.last : last, count + other.count};
        count = 0;
    }
};

struct warp {
    queue waiting;
    int alive, round;
    const char *operation;
    size_t size;
    /* Two rounds of values, since a lane can be one exchange ahead of the others. */
    alignas(64) uint8_t values[2][WARP_LANES * MAX_EXCHANGE_BYTES];
};

/* Room for one running block. */
struct multiprocessor {
    const kernel_launch *launch;
    size_t block;
    bool early; /* the kernel ahead has not run yet */
    int fibres_made, alive;
    queue ready, at_barrier, at_dependency;
    fibre fibres[MAX_BLOCK_THREADS];
    warp warps[MAX_BLOCK_THREADS / WARP_LANES];
    guarded_memory shared{MAX_SHARED_BYTES, SHARED_ALIGNMENT};
};

multiprocessor units[2], *unit = &units[0];
fibre launcher, *current;
size_t idle_spins;

__attribute__((noipa, noreturn)) void resume(fibre *f) {
    current = f;
    threadIdx.x = f->number;
    __builtin_longjmp(f->registers, 1);
}

__attribute__((noipa)) void yield() {
    if (!__builtin_setjmp(current->registers)) resume(unit->ready.count ? unit->ready.pop() : &launcher);
}

/* A released warp goes first, so it runs as far ahead of the others as barriers allow. */
void release_if_complete(warp &w) {
    if (!w.waiting.count || w.waiting.count < w.alive) return;
    const fibre *lanes = &unit->fibres[threadIdx.x / WARP_LANES * WARP_LANES];
    for (int lane = 0; w.alive < WARP_LANES && lane < WARP_LANES; lane++)
        if (lanes[lane].exited) memset(w.values[w.round] + lane * w.size, POISON, w.size);
    w.round ^= 1;
    w.waiting.move_to_front_of(unit->ready);
    idle_spins = 0;
}

void release_barrier_if_complete() {
    if (unit->at_barrier.count == unit->alive) unit->at_barrier.move_to_front_of(unit->ready);
}

void exit_thread() {
    warp &w = unit->warps[threadIdx.x / WARP_LANES];
    for (async_groups &groups : current->async) groups.effects.clear();
    current->exited = true;
    w.alive--, unit->alive--, idle_spins = 0;
    release_if_complete(w);
    release_barrier_if_complete();
}

__attribute__((noipa)) void fibre_main() {
    if (!__builtin_setjmp(current->registers)) resume(&launcher);
    for (;;) {
        unit->launch->thread();
        exit_thread();
        yield();
    }
}

__attribute__((noipa)) void make_fibre(int number) {
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) fault("no memory for a fibre's stack");
    mprotect(stack, 1, PROT_NONE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES - number % 64 * 448; /* Equal tops would share a few cache sets. */
    makecontext(&context, fibre_main, 0);
    current = &unit->fibres[number];
    current->number = number;
    if (!__builtin_setjmp(launcher.registers)) setcontext(&context);
}

/* Runs the unit's block until it ends, or until it needs the kernel ahead. */
void continue_block() {
    const kernel_launch &launch = *unit->launch;
    gridDim = launch.grid, blockDim = launch.threads;
    blockIdx = dim3(unit->block % gridDim.x, unit->block / gridDim.x % gridDim.y, unit->block / gridDim.x / gridDim.y);
    uint8_t *shared_end = unit->shared.data + MAX_SHARED_BYTES;
    block_shared_memory =
        shared_end - (launch.shared_bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
    current = &launcher;
    yield();
    if (unit->at_dependency.count) return;
    if (unit->alive)
        fault("deadlock: %d of %d threads wait at a barrier, and the rest for their warp", unit->at_barrier.count,
              unit->alive);
    if (!is_poison(block_shared_memory + launch.shared_bytes, shared_end))
        fault("a write past the %zu bytes of shared memory", launch.shared_bytes);
    memset(block_shared_memory, POISON, launch.shared_bytes);
}

/* Hardware promises no order among blocks or threads, so each go forwards or backwards by chance. */
void start_block(const kernel_launch &launch, size_t block) {
    int threads = launch.threads;
    while (unit->fibres_made < threads) make_fibre(unit->fibres_made++);
    unit->launch = &launch, unit->block = block, unit->alive = threads;
    for (int first = 0; first < threads; first += WARP_LANES) {
        unit->warps[first / WARP_LANES].alive = std::min<int>(WARP_LANES, threads - first);
        for (int number = first; number < first + WARP_LANES; number++) unit->fibres[number].exited = number >= threads;
    }
    bool backwards = random_below(2);
    for (int i = 0; i < threads; i++) unit->ready.push(&unit->fibres[backwards ? threads - 1 - i : i]);
    continue_block();
}

size_t count_blocks(const kernel_launch &launch) { return (size_t)launch.grid.x * launch.grid.y * launch.grid.z; }

}  // namespace

void run_kernel(const kernel_launch &launch, const kernel_launch *next) {
    bool started = units[0].early || units[1].early;
    multiprocessor *own = &units[units[1].early], *other = &units[!units[1].early];
    if (next && next->overlap) {
        unit = other, unit->early = true;
        start_block(*next, random_below(count_blocks(*next)));
    }
    unit = own, unit->early = false;
    size_t blocks = count_blocks(launch), early_block = started ? unit->block : blocks;
    if (unit->alive) {
        unit->at_dependency.move_to_front_of(unit->ready);
        continue_block();
    }
    bool backwards = random_below(2);
    for (size_t i = 0; i < blocks; i++)
        if (size_t block = backwards ? blocks - 1 - i : i; block != early_block) start_block(launch, block);
    unit->launch = nullptr;
}

unsigned random_below(unsigned limit) {
    static std::mt19937 generator(setting("NORIA_EMULATED_SEED", 0));
    return generator() % limit;
}

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    Dl_info library;
    if (unit->launch && dladdr(unit->launch->kernel, &library))
        fprintf(stderr, "\n  in block (%u, %u, %u), thread %u, of the kernel that this names: addr2line -Cfe %s %#zx",
                blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, library.dli_fname,
                (uintptr_t)unit->launch->kernel - (uintptr_t)library.dli_fbase);
    fputc('\n', stderr);
    abort();
}

void check_shared(const char *operation, const void *address, size_t size, size_t alignment) {
    size_t offset = (uintptr_t)address - (uintptr_t)block_shared_memory, limit = unit->launch->shared_bytes;
    if (offset > limit || size > limit - offset || offset % alignment)
        fault("%s needs %zu bytes aligned to %zu within the %zu of shared memory, and got offset %zd", operation, size,
              alignment, limit, offset);
}

void block_barrier() {
    unit->at_barrier.push(current);
    release_barrier_if_complete();
    yield();
}

void wait_for_previous_kernel() {
    if (!unit->early) return;
    unit->at_dependency.push(current);
    yield();
}

void spin() {
    if (++idle_spins > MAX_IDLE_SPINS) fault("deadlock: a thread waits for a copy that nobody starts");
    (unit->at_dependency.count ? unit->at_dependency : unit->ready).push(current);
    yield();
}

const void *exchange_bytes(const char *operation, const void *value, size_t size) {
    warp &w = unit->warps[threadIdx.x / WARP_LANES];
    if (!w.waiting.count)
        w.operation = operation, w.size = size;
    else if (w.size != size || (w.operation != operation && strcmp(w.operation, operation)))
        fault("a warp has diverged: one lane is at %s and another at %s", w.operation, operation);
    uint8_t *values = w.values[w.round], *own = values + threadIdx.x % WARP_LANES * size;
    if (size == 4) /* Most exchanges; a constant size saves a call. */
        memcpy(own, value, 4);
    else
        memcpy(own, value, size);
    w.waiting.push(current);
    release_if_complete(w);
    yield();
    return values;
}

void defer(async_kind kind, std::function<void()> effect) {
    async_groups &groups = current->async[kind];
    groups.effects.emplace_back(groups.committed, std::move(effect));
}

void commit_group(async_kind kind) { current->async[kind].committed++; }

void finish_groups(async_kind kind, size_t groups_left) {
    async_groups &groups = current->async[kind];
    auto effect = groups.effects.begin();
    for (; effect != groups.effects.end() && effect->first + groups_left < groups.committed; ++effect) effect->second();
    groups.effects.erase(groups.effects.begin(), effect);
}

}  // namespace emulation
