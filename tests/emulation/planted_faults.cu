/* Small programs that are right, and wrong when asked to leave out one line. The emulation must tell them apart.
 * Usage: planted_faults CASE [faulty]; it exits with 0 if the result is right. */
#include <map>
#include <string>

#include "cuda/platform.h"

enum { THREADS = 128 };

struct arguments {
    int *in, *out;
    bool faulty;
};

static cudaStream_t stream, side_stream;
static int *host;

/* Every kernel and case reverses `in` into `out`. */
static DEVICE int mirror() { return THREADS - 1 - threadIdx.x; }

__global__ void reverse(arguments a) { a.out[threadIdx.x] = a.in[mirror()]; }

__global__ void block_barrier(arguments a) {
    int *shared = (int *)shared_memory();
    shared[threadIdx.x] = a.in[threadIdx.x];
    if (!a.faulty) __syncthreads();
    a.out[threadIdx.x] = shared[mirror()];
}

__global__ void divergence(arguments a) {
    int value = a.in[mirror() ^ 1];
    if (!a.faulty || threadIdx.x % 2) value = shuffle_xor(value, 1);
    __syncthreads();
    a.out[threadIdx.x] = value;
}

__global__ void overrun(arguments a) {
    a.out[threadIdx.x] = a.in[mirror()];
    if (a.faulty) a.in[THREADS] = 0;
}

__global__ void async_copy(arguments a) {
    if (threadIdx.x < THREADS / 4) copy_async(shared_memory() + 16 * threadIdx.x, a.in + 4 * threadIdx.x, true);
    commit_copies();
    if (!a.faulty) wait_copies<0>();
    __syncthreads();
    a.out[threadIdx.x] = ((int *)shared_memory())[mirror()];
}

__global__ void bulk(arguments a) {
    uint64_t *barrier = (uint64_t *)shared_memory() + THREADS;
    if (threadIdx.x == 0) barrier_init(barrier);
    __syncthreads();
    if (threadIdx.x == 50) bulk_copy(shared_memory(), a.in, 4 * THREADS, barrier);
    barrier_wait(barrier, a.faulty);
    a.out[threadIdx.x] = ((int *)shared_memory())[mirror()];
}

__global__ void reverse_in_place(arguments a) {
    if (!a.faulty) await_dependencies();
    int value = a.out[mirror()];
    __syncthreads();
    a.out[threadIdx.x] = value;
}

static void launch(void (*kernel)(arguments), arguments a, bool overlap = false) {
    launch_kernel(kernel, 1, THREADS, 2048, stream, overlap, a);
}

static void upload(arguments a, cudaStream_t on) {
    cudaMemcpyAsync(a.in, host, 4 * THREADS, cudaMemcpyHostToDevice, on);
}

template <void (*KERNEL)(arguments)>
static void one_kernel(arguments a) {
    upload(a, stream);
    launch(KERNEL, a);
}

static void overlapped_launch(arguments a) {
    one_kernel<reverse>(a);
    launch(reverse_in_place, a, true);
    launch(reverse_in_place, a, true);
}

static void upload_stream(arguments a) {
    cudaEvent_t uploaded;
    cudaEventCreateWithFlags(&uploaded, cudaEventDisableTiming);
    upload(a, side_stream);
    cudaEventRecord(uploaded, side_stream);
    if (!a.faulty) cudaStreamWaitEvent(stream, uploaded);
    launch(reverse, a);
}

static void host_reuse(arguments a) {
    one_kernel<reverse>(a);
    if (!a.faulty) cudaStreamSynchronize(stream);
    host[0] = -1;
}

int main(int count, char **words) {
    const std::map<std::string, void (*)(arguments)> cases = {{"block_barrier", one_kernel<block_barrier>},
                                                              {"divergence", one_kernel<divergence>},
                                                              {"overrun", one_kernel<overrun>},
                                                              {"async_copy", one_kernel<async_copy>},
                                                              {"bulk_copy", one_kernel<bulk>},
                                                              {"overlapped_launch", overlapped_launch},
                                                              {"upload_stream", upload_stream},
                                                              {"host_reuse", host_reuse}};
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&side_stream, cudaStreamNonBlocking);
    cudaMallocHost(&host, 4 * THREADS);
    for (int round = 0; round < 20; round++) { /* The schedule differs from one to the next. */
        arguments a = {nullptr, nullptr, count > 2};
        cudaMalloc(&a.in, 4 * THREADS);
        cudaMalloc(&a.out, 4 * THREADS);
        for (int i = 0; i < THREADS; i++) host[i] = i;
        cases.at(words[1])(a);
        int result[THREADS];
        cudaMemcpyAsync(result, a.out, sizeof result, cudaMemcpyDeviceToHost, stream);
        cudaFree(a.in);
        cudaFree(a.out);
        for (int i = 0; i < THREADS; i++)
            if (result[i] != THREADS - 1 - i) return 1;
    }
}
