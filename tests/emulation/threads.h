/* A kernel's threads, as fibres on the calling thread. Blocks run one after another. */
#ifndef NORIA_EMULATION_THREADS_H
#define NORIA_EMULATION_THREADS_H

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "variant.h"

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

#pragma GCC visibility push(hidden)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

enum { WARP_LANES = 32, MAX_BLOCK_THREADS = 1024, MAX_EXCHANGE_BYTES = 48, POISON = 0xff /* NaN, or -1 */ };

struct kernel_launch {
    const void *kernel;
    dim3 grid;
    int threads;
    size_t shared_bytes;
    bool overlap; /* may start before the kernel ahead of it ends */
    std::function<void()> thread;
};

/* If `next` overlaps, one of its blocks runs first, as far as its wait for dependencies. */
void run_kernel(const kernel_launch &launch, const kernel_launch *next);

/* Seeded, so that a failure repeats; NORIA_EMULATED_SEED picks another schedule. */
unsigned random_below(unsigned limit);
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

/* ---- For the running thread ---- */

extern uint8_t *block_shared_memory;
void check_shared(const char *operation, const void *address, size_t size, size_t alignment);

void block_barrier();
void wait_for_previous_kernel();
/* Lets other threads run, in a loop that waits for one of them. */
void spin();

/* Waits for the rest of the warp, which must be at the same `operation`, and returns every lane's
 * value until this thread's next exchange. A lane that has exited brings poison. */
const void *exchange_bytes(const char *operation, const void *value, size_t size);

template <class T>
const T *exchange(const char *operation, const T &value) {
    static_assert(sizeof(T) <= MAX_EXCHANGE_BYTES);
    return (const T *)exchange_bytes(operation, &value, sizeof(T));
}

/* Asynchronous instructions take effect only when their thread waits for their group. */
enum async_kind { COPIES, PRODUCTS, ASYNC_KINDS };
void defer(async_kind kind, std::function<void()> effect);
void commit_group(async_kind kind);
void finish_groups(async_kind kind, size_t groups_left);

}  // namespace emulation
#pragma GCC visibility pop
#endif
