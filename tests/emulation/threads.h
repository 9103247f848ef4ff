/* A kernel's threads, as fibres on the calling thread. Blocks run one after another. */
#ifndef NORIA_EMULATION_THREADS_H
#define NORIA_EMULATION_THREADS_H

#include <cstddef>
#include <cstring>
#include <functional>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

#pragma GCC visibility push(hidden)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

enum { MAX_BLOCK_THREADS = 1024, MAX_EXCHANGE_BYTES = 64 };

/* What each lane of a group brought to an exchange. A lane that has exited brings poison. */
template <typename T>
struct lane_values {
    const unsigned char *bytes;
    T operator[](int lane) const {
        T value;
        memcpy(&value, bytes + lane * sizeof(T), sizeof(T));
        return value;
    }
};

/* Seeded, so that a failure repeats; NORIA_EMULATED_SEED picks another schedule. */
unsigned random_below(unsigned limit);
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

void run_grid(const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread);

extern int thread_number; /* within the block */
extern void *dynamic_shared_memory;

void block_barrier();
/* Waits for the other lanes of this thread's group of `lanes` (32 or 64). `operation` names the
 * instruction, which all must agree on. The result holds until this thread's next exchange. */
const unsigned char *exchange_bytes(const char *operation, int lanes, const void *value, size_t size);

template <typename T>
lane_values<T> exchange(const char *operation, int lanes, const T &value) {
    static_assert(sizeof(T) <= MAX_EXCHANGE_BYTES);
    return {exchange_bytes(operation, lanes, &value, sizeof(T))};
}

/* Asynchronous copies to shared memory land only when the thread that made them waits. */
void copy_later(void *destination, const void *source, size_t size);
void commit_copies();
void finish_copies(size_t groups_left);

}  // namespace emulation
#pragma GCC visibility pop
#endif
