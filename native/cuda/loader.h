/* The resident weights, in one allocation: matrices in tiles, and vectors as they are. */
#ifndef NORIA_CUDA_LOADER_H
#define NORIA_CUDA_LOADER_H

#include "backend.h"
#include "kernels.h"

class Weights {
   public:
    Weights(const Card &card, const backend_setup &setup);

    /* A streamed matrix has no data. Biases and factors are read from `first_expert` on. */
    Matrix matrix(int32_t weight, int32_t biases = NORIA_NONE, int32_t factors = NORIA_NONE,
                  int first_expert = 0) const;
    /* Null for NORIA_NONE. */
    const float *vector(int32_t weight) const;
    Norm norm(noria_norm norm) const { return {vector(norm.weight), norm.epsilon}; }

   private:
    static constexpr size_t ABSENT = SIZE_MAX;

    const noria_program &program_;
    std::vector<size_t> matrices_, vectors_; /* offsets, for each weight */
    DeviceMemory memory_;
};

#endif
