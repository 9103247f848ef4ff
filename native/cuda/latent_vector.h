/* What the kernels of latent attention share: a vector held by one warp, and a row's place in the step. */
#ifndef NORIA_CUDA_LATENT_VECTOR_H
#define NORIA_CUDA_LATENT_VECTOR_H

#include "fixed_slots.h"
#include "warp.h"
/* After the platform's header. */
#include "latent.h"

struct LatentRope {
    const float *frequencies;
    int pairs;
    float magnitude;

    DEVICE LatentRope unit() const { return {frequencies, pairs, 1}; }
    /* For a pair of a vector of `size`, whose last ones turn. */
    DEVICE float2 rotate(float2 v, int pair, int size, int position, int evicted = 0) const {
        int turning = pair - (size / 2 - pairs);
        if (turning < 0 || turning >= pairs) return v;
        float2 turn = turn_at(frequencies[turning], position, evicted);
        v.x *= magnitude, v.y *= magnitude;
        return {fmaf(v.x, turn.x, -v.y * turn.y), fmaf(v.x, turn.y, v.y * turn.x)};
    }
};

/* A norm over the first `count` values. */
struct LeadingNorm {
    Norm norm;
    int count;
};

/* A lane holds every WARP-th pair of neighbours, and zeros past the end. */
struct LatentVector {
    static constexpr int PAIRS = NORIA_MAX_LATENT_SIZE / 2 / WARP;
    float2 pairs[PAIRS];

    template <class Visit>
    DEVICE void for_pairs(int size, Visit visit) {
        UNROLLED_FOR (int i = 0; i < PAIRS; i++)
            if (int pair = lane_index() + WARP * i; 2 * pair < size) visit(pairs[i], pair);
    }

    static DEVICE LatentVector of(const float *values, int size) {
        LatentVector v = {};
        v.for_pairs(size, [&](float2 &own, int pair) { own = {values[2 * pair], values[2 * pair + 1]}; });
        return v;
    }

    static DEVICE LatentVector of(const uint16_t *halves, int size) {
        LatentVector v = {};
        v.for_pairs(size, [&](float2 &own, int pair) {
            uint32_t bits = ((const uint32_t *)halves)[pair];
            own = {half_to_float(bits & 0xffff), half_to_float(bits >> 16)};
        });
        return v;
    }

    DEVICE void store(float *out, int size) {
        for_pairs(size, [&](float2 &own, int pair) { ((float2 *)out)[pair] = own; });
    }

    DEVICE float dot(const LatentVector &other) const {
        float x = 0, y = 0;
        UNROLLED_FOR (int i = 0; i < PAIRS; i++)
            x = fmaf(pairs[i].x, other.pairs[i].x, x), y = fmaf(pairs[i].y, other.pairs[i].y, y);
        return lanes_sum(x + y);
    }

    DEVICE void scale(float factor) {
        UNROLLED_FOR (int i = 0; i < PAIRS; i++) pairs[i].x *= factor, pairs[i].y *= factor;
    }

    DEVICE void add(float weight, const LatentVector &other) {
        UNROLLED_FOR (int i = 0; i < PAIRS; i++)
            pairs[i] = {fmaf(weight, other.pairs[i].x, pairs[i].x), fmaf(weight, other.pairs[i].y, pairs[i].y)};
    }

    DEVICE void normalise(LeadingNorm leading) {
        const float *weights = leading.norm.weights;
        if (!weights) return;
        float squares = 0;
        for_pairs(leading.count, [&](float2 &own, int) { squares = fmaf(own.x, own.x, fmaf(own.y, own.y, squares)); });
        float factor = inverse_rms(lanes_sum(squares), leading.count, leading.norm.epsilon);
        for_pairs(leading.count, [&](float2 &own, int pair) {
            own.x *= factor * weights[2 * pair], own.y *= factor * weights[2 * pair + 1];
        });
    }

    DEVICE void rotate(const LatentRope &rope, int size, int position, int evicted) {
        for_pairs(size, [&](float2 &own, int pair) { own = rope.rotate(own, pair, size, position, evicted); });
    }
};

/* The rows of a tile that one launch works on: all of them, or with a ring those of some runs. */
struct LatentRows {
    const StepRow *step;
    int first_row;
    entry_layout layout;
    SlotRuns runs; /* none without a ring */

    DEVICE int position(int row) const { return step[first_row + row].position; }
    DEVICE int evicted(int row) const { return layout.ratio == 1 ? step[first_row + row].evicted : 0; }
    DEVICE int kept(int row) const { return evicted(row) ? step[first_row + row].kept : 0; }
    DEVICE uint8_t *const *pages(int row) const { return (uint8_t *const *)step + step[first_row + row].table; }

    /* False for a row of another launch. */
    DEVICE bool find_run(int row, slot_run &run) const {
        for (int i = 0; i < runs.count; i++) {
            run = runs[i];
            if (row >= run.first_row && row < run.first_row + run.n_rows) return true;
        }
        return runs.count == 0;
    }
};

#endif
