/* A stream, and what launching kernels on it needs to know. */
#ifndef NORIA_CUDA_QUEUE_H
#define NORIA_CUDA_QUEUE_H

#include <algorithm>
#include <vector>

#include "resources.h"

struct Card {
    int index, multiprocessors, shared_bytes;
    /* What the kernels were compiled for, which may be less than the card can do. */
    bool bulk_copies, group_mma;

    /* Overlapped launches came with bulk copies. */
    bool overlaps() const { return bulk_copies; }
};

class Queue {
   public:
    explicit Queue(const Card &card) : card(card), stream_(new_stream()) {}
    Queue(Queue &&) = default;
    /* Queued work must end before the memory that it uses is freed. */
    ~Queue() {
        if (stream_) (void)cudaStreamSynchronize(stream_.get());
    }

    /* A kernel may start while those before it still run. Until it has called await_dependencies, it writes nothing and
     * reads nothing that they write; and at least one of its threads must make that call. */
    template <class Arguments>
    void launch(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes, const Arguments &arguments) {
        if (std::find(known_.begin(), known_.end(), (const void *)kernel) == known_.end()) {
            check(allow_shared_memory(kernel, card.shared_bytes));
            known_.push_back((const void *)kernel);
        }
        check(launch_kernel(kernel, grid, threads, shared_bytes, stream_.get(), after_kernel_, arguments));
        after_kernel_ = card.overlaps();
    }

    /* The stream, for anything but a launch. The next kernel starts only when all before it has ended. */
    cudaStream_t in_order() {
        after_kernel_ = false;
        return stream_.get();
    }

    void to_device(void *to, const void *from, size_t bytes) {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, in_order()));
    }
    void to_host(void *to, const void *from, size_t bytes) {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, in_order()));
    }
    void record(const Event &event) { check(cudaEventRecord(event.get(), in_order())); }
    void follow(const Event &event) { check(cudaStreamWaitEvent(in_order(), event.get(), 0)); }
    void finish() { check(cudaStreamSynchronize(in_order())); }

    const Card card;

   private:
    Stream stream_;
    std::vector<const void *> known_;
    bool after_kernel_ = false;
};

#endif
