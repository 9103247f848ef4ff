/* The terms of a sum over the ranks, which a collectives library delivers to the device. */
#ifndef NORIA_CUDA_TERMS_H
#define NORIA_CUDA_TERMS_H

#include "queue.h"

class Terms {
   public:
    /* As in backend.h. */
    float *reserve(size_t count);
    void add(Queue &queue, int n_terms, size_t count, float *out) const;

   private:
    DeviceMemory memory_;
};

#endif
