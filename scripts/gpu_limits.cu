/* Measures what bounds a GPU's decode, in GB/s, and prints it as JSON.
 *   gpu_limits         reading device memory, and uploading from pinned memory
 *   gpu_limits FILE    reading that file past the page cache */
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "cuda/platform.h"

enum : size_t { MIB = 1 << 20, DISK_READ_BYTES = MIB, DISK_THREADS = 32, DISK_READS_EACH = 32 };

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorString(status));
    exit(1);
}

/* The best of a few runs, since the limit is what the hardware can do. */
template <class Work>
static double best_rate(size_t bytes, int runs, Work work) {
    double best = 0;
    for (int run = 0; run < runs; run++) {
        auto start = std::chrono::steady_clock::now();
        work();
        std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
        best = std::max(best, bytes / seconds.count() / 1e9);
    }
    return best;
}

struct span {
    uint4 *data;
    size_t count;
};

__global__ void read_all(span memory) {
    uint32_t sum = 0;
#pragma unroll 4
    for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < memory.count; i += gridDim.x * blockDim.x) {
        uint4 value = memory.data[i];
        sum += value.x ^ value.y ^ value.z ^ value.w;
    }
    if (sum == 1) memory.data[0].x = sum; /* keeps the loads */
}

static void measure_device() {
    cudaDeviceProp properties;
    size_t free_bytes, total_bytes, link_bytes = 256 * MIB;
    check(cudaGetDeviceProperties(&properties, 0));
    check(cudaMemGetInfo(&free_bytes, &total_bytes));
    size_t bytes = std::min<size_t>(8192 * MIB, free_bytes / 2 / MIB * MIB);
    link_bytes = std::min(link_bytes, bytes);
    span memory = {nullptr, bytes / sizeof(uint4)};
    char *host;
    check(cudaMalloc(&memory.data, bytes));
    check(cudaMallocHost(&host, link_bytes));
    check(cudaMemsetAsync(memory.data, 0x5a, bytes, nullptr));
    double read = best_rate(bytes, 10, [&] {
        check(launch_kernel(read_all, 64 * properties.multiProcessorCount, 256, 0, nullptr, false, memory));
        check(cudaDeviceSynchronize());
    });
    double link = best_rate(link_bytes, 10, [&] {
        check(cudaMemcpyAsync(memory.data, host, link_bytes, cudaMemcpyHostToDevice, nullptr));
        check(cudaDeviceSynchronize());
    });
    printf("{\"card\": \"%s\", \"memory\": %.1f, \"link\": %.2f}\n", properties.name, read, link);
}

static void measure_disk(const char *path) {
    int file = open(path, O_RDONLY | O_DIRECT);
    off_t size = file < 0 ? 0 : lseek(file, 0, SEEK_END);
    if (size < (off_t)DISK_READ_BYTES) {
        fprintf(stderr, "%s is too short or cannot be read past the page cache\n", path);
        exit(1);
    }
    char *buffers = (char *)aligned_alloc(4096, DISK_THREADS * DISK_READ_BYTES);
    std::mt19937 seeds;
    auto reader = [&](char *buffer, std::mt19937 random) {
        for (size_t i = 0; i < DISK_READS_EACH; i++) {
            off_t offset = random() % (size / DISK_READ_BYTES) * DISK_READ_BYTES;
            if (pread(file, buffer, DISK_READ_BYTES, offset) != (ssize_t)DISK_READ_BYTES) perror(path), _exit(1);
        }
    };
    double disk = best_rate(DISK_THREADS * DISK_READS_EACH * DISK_READ_BYTES, 3, [&] {
        std::vector<std::thread> threads;
        for (size_t i = 0; i < DISK_THREADS; i++)
            threads.emplace_back(reader, buffers + i * DISK_READ_BYTES, std::mt19937(seeds()));
        for (std::thread &thread : threads) thread.join();
    });
    printf("{\"disk\": %.2f}\n", disk);
}

int main(int count, char **words) { count > 1 ? measure_disk(words[1]) : measure_device(); }
