/* What the kernels offer to the rest of the plug-in. Pointers are to device memory, and rows are dense. */
#ifndef NORIA_CUDA_KERNELS_H
#define NORIA_CUDA_KERNELS_H

#include "layout.h"
#include "noria.h"
#include "queue.h"

/* A tiled matrix, or the first of some experts' matrices that lie `stride` apart. */
struct Matrix {
    const uint8_t *data;
    size_t stride;
    const float *biases, *factors; /* of the first expert that is held, and the others after it; or null */
    int type, tile_bytes, rows;

    HOST_DEVICE float bias(int expert, int row) const { return biases ? biases[(size_t)expert * rows + row] : 0; }
    HOST_DEVICE float factor(int expert) const { return factors ? factors[expert] : 1; }
};

struct Norm {
    const float *weights; /* null for no norm */
    float epsilon;
};

/* noria_matmul. */
struct Product {
    Matrix parts[NORIA_MAX_PARTS];
    int n_parts, columns, width; /* the last two of the input and of the output */
    const float *input;
    float *output;
    Norm norm;
    noria_gate gate;
    float limit, scale;
    bool accumulate;
    const float *routing; /* or null */

    HOST_DEVICE float share(int row) const { return routing ? routing[2 * row + 1] : 1; }
    bool has_floats() const {
        return std::any_of(parts, parts + n_parts, [](const Matrix &m) { return is_float(m.type); });
    }
};

/* The plainest noria_route, a softmax alone, from the router's scores on. */
struct Choice {
    const float *scores;
    int experts, used;
    bool normalize;
};

/* The run of the router's experts that an operation's stacks hold. The others are skipped. */
struct Held {
    int first, count;

    /* NORIA_NONE for one that is not held. */
    HOST_DEVICE int index_of(int routed) const {
        return routed >= first && routed - first < count ? routed - first : NORIA_NONE;
    }
};

/* The held experts to compute, in ascending order where the step is wide, and the place of each among the matrices. */
struct Wave {
    static constexpr int MOST = 64;
    int count; /* 0 for all of them, each at its own index */
    int32_t experts[MOST], places[MOST];
};

/* A row of the step. Its page table lies in the same allocation. */
struct alignas(16) StepRow {
    int32_t token, position;
    int32_t table;      /* counted in pointers from the first StepRow */
    int32_t output_row; /* in the n-th StepRow, the row that gives the n-th output */
    int32_t kept, evicted;
};

/* ---- repack.cu ---- */

struct Repack {
    const uint8_t *source; /* rows as in the file, at any alignment */
    uint8_t *tiles;
    int type, columns, rows;
};

void repack(Queue &queue, const Repack *matrices, int count /* up to NORIA_MAX_PARTS */);

/* ---- narrow.cu: up to NORIA_NARROW_ROWS rows, whose results do not depend on one another ---- */

/* A pair is one of a row's experts: pair p is the (p % used)-th of row p / used. */
enum class Routed {
    NO,
    ROWS_TO_PAIRS,
    PAIRS_TO_PAIRS,
    PAIRS_TO_ROWS /* adds the results up by their shares; every expert is held, and ROWS_TO_PAIRS came just before */
};

struct NarrowRouting {
    Routed mode;
    Choice choice; /* with scores, the kernel makes the choice itself, and ROWS_TO_PAIRS writes it to `routing` */
    int32_t *routing;
    Held held;
    Wave wave;
};

void narrow_product(Queue &queue, const Product &product, int n_rows, const NarrowRouting &routed = {});

/* ---- prepare.cu and wide.cu: any number of rows, on tensor cores ---- */

/* Pairs sorted by expert: those of expert e are pairs[starts[e]] up to pairs[starts[e + 1]]. */
struct Grouping {
    int32_t *starts, *pairs;
    Held held;
    int used;
};

/* A product's input rows in the form that its kernel takes, and a factor for each row's results. */
struct Prepared {
    uint8_t *rows;
    float *factors;

    static HOST_DEVICE size_t row_bytes(int columns) { return 2 * (size_t)round_up(columns, TILE_COLUMNS); }
};

/* Hopper multiplies halves so much faster than it could scale int8 sums that it takes every type as halves. */
inline bool multiplies_halves(const Card &card, const Product &product) {
    return card.group_mma || product.has_floats();
}

/* With `bounds`, only the rows from *bounds[0] up to *bounds[1], of which there are about `n_rows`. */
void prepare_rows(Queue &queue, const Product &product, int n_rows, Prepared out,
                  const int32_t *const (&bounds)[2] = {nullptr, nullptr});

/* The rows between the two products of experts are pairs in the grouping's order. */
struct WideRouting {
    Routed mode; /* not PAIRS_TO_ROWS */
    Grouping grouping;
    Wave wave;
};

void wide_product(Queue &queue, const Product &product, Prepared input, int n_rows, const WideRouting &routed = {});

/* ---- heads.cu and attention.cu ---- */

/* The keys, or the values, of one head in a page: position by position, as halves, or as bytes and then their scales.
 */
HOST_DEVICE int side_bytes(int head_size, bool bytes) {
    return NORIA_PAGE_POSITIONS * (bytes ? head_size + head_size / GROUP_VALUES * 2 : 2 * head_size);
}

/* noria_attention. A page holds, for each of the state's heads, its keys and then its values. */
struct Attention {
    noria_attention op;
    const StepRow *step;
    int first_row; /* of the step, or of its outputs: the one that `input` and `output` start at */
    bool outputs_only, rolling, byte_keys, byte_values;
    float *input, *output;
    size_t state_offset; /* in a page */
    int input_width, kv_heads, head_size, rotated_pairs;
    Norm query_norm, key_norm, value_norm;
    const float *frequencies, *sinks;
    float *partials;   /* attention_partial_bytes of scratch space */
    int32_t *arrivals; /* two zeros for each head of NORIA_NARROW_ROWS rows */

    DEVICE StepRow row(int index) const {
        return step[outputs_only ? step[first_row + index].output_row : first_row + index];
    }
};

size_t attention_partial_bytes(const Card &card, int heads, int kv_heads, int head_size);
/* Attends for a step of one row, where `can_attend_alone`. */
bool can_attend_alone(const Attention &attention);
void attend_alone(Queue &queue, const Attention &attention);
/* Otherwise this comes first. It stores keys and values, and leaves the queries ready in the input. */
void store_heads(Queue &queue, const Attention &attention, int n_rows);
/* Each row by itself, split over its positions. */
void attend_each(Queue &queue, const Attention &attention, int n_rows);
/* Rows of one sequence, which share their reads. */
void attend_together(Queue &queue, const Attention &attention, int n_rows);
/* Comes last, where the attention is exclusive or gated. */
void finish_heads(Queue &queue, const Attention &attention, int n_rows);

/* ---- rows.cu ---- */

Card probe_card(int index);
void embed_rows(Queue &queue, const noria_embed &embed, const Matrix &table, int columns, const StepRow *rows,
                int n_rows, float *out);
/* `input` starts at the step's row `first_row`. */
void select_rows(Queue &queue, const float *input, int first_row, int width, const StepRow *outputs, int n_outputs,
                 float *out);
void find_largest(Queue &queue, const float *rows, int width, int n_rows, int32_t *indexes);

/* ---- experts.cu ---- */

/* Any noria_route, from the router's results on. */
struct Router {
    noria_route rule;
    float *scores;
    uint32_t *keys; /* scratch space, as large as the scores */
    int experts;
    const float *selection_bias;
    const uint32_t *table;
    int table_tokens;
    const StepRow *step;
    int first_row; /* of the step, or of its outputs */
    bool outputs_only;
    int32_t *routing;

    bool is_plain() const {
        return rule.scoring == NORIA_SOFTMAX && !selection_bias && !table && rule.used_groups == rule.groups;
    }
    Choice choice() const { return {scores, experts, rule.used, rule.normalize}; }
};

void route_rows(Queue &queue, const Router &router, int n_rows);
void group_pairs(Queue &queue, const int32_t *routing, int n_rows, const Grouping &grouping);

/* Each row's results, weighed by their shares. */
struct PairSum {
    const float *results;
    const int32_t *routing;
    Held held;
    int used, width;
    float scale, *rows;
    bool accumulate;
};

void add_pairs(Queue &queue, const PairSum &sum, int n_rows);

#endif
