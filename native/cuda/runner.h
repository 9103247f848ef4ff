/* Turns a program's operations into launches. */
#ifndef NORIA_CUDA_RUNNER_H
#define NORIA_CUDA_RUNNER_H

#include <array>
#include <map>

#include "buffers.h"
#include "fixed_slots.h"
#include "loader.h"
#include "pages.h"
#include "slots.h"
#include "terms.h"

class Runner {
   public:
    explicit Runner(const backend_setup &setup);
    ~Runner();

    /* As in backend.h. */
    void begin(const noria_batch &batch);
    void run(int32_t first_op, int32_t end_op, tile rows);
    void experts_begin(int32_t op, tile rows);
    void experts_run(const expert_ref *wave, int32_t count);
    void experts_end();

    const backend_setup setup;
    const Card card;
    Queue queue;
    Buffers buffers;
    Pages pages;
    FixedSlots fixed;
    Weights weights;
    Slots slots;
    Terms terms;

   private:
    /* An experts operation on some rows. */
    struct Experts {
        int32_t op;
        Product gate_and_up, down;
        PairSum sum;
        int n_rows;
        bool narrow;
    };

    int rows_in(int32_t buffer, tile rows) const;
    bool is_narrow(int32_t buffer) const { return rows_in(buffer, step_) <= NORIA_NARROW_ROWS; }
    template <class Work>
    void timed(int32_t op, Work work);
    Graph capture(int32_t first_op, int32_t end_op, tile rows);
    void launch_ops(int32_t first_op, int32_t end_op, tile rows);
    void pace();

    void launch(int32_t op, int32_t end_op, tile rows);
    Product product_of(const noria_op &op, noria_norm norm, tile rows) const;
    void multiply(const Product &product, int32_t input, tile rows);
    void matmul(const noria_op &op, tile rows);
    Attention attention_of(const noria_op &op, tile rows, int skipped) const;
    void attend_rows(const noria_op &op, tile rows);
    void attention(const noria_op &op, tile rows);
    void blend(const noria_op &op, tile rows);
    void delta_rule(const noria_op &op, tile rows);
    void decaying_sum(const noria_op &op, tile rows);
    void grouped(const noria_op &op, tile rows);
    void store(const noria_op &op, tile rows);
    void choose(const noria_op &op, tile rows);
    void latent(const noria_op &op, tile rows);
    void streams(const noria_op &op, tile rows);
    KeptRows inputs_of(const noria_op &op, tile rows) const;
    void route(int32_t op, int32_t end_op, tile rows);

    Experts experts_of(int32_t op, tile rows) const;
    bool takes_routing_whole(int32_t op) const;
    void resident_experts(int32_t op, tile rows);
    Grouping grouping_of(const Experts &experts) const;
    void sort_rows(const Experts &experts);
    void compute_pairs(const Experts &experts, const Wave &wave);

    const noria_program &program_;
    int most_routed_ = 0; /* experts that a router chooses among */
    const noria_batch *batch_ = nullptr;
    tile step_ = {};
    Choice pending_choice_ = {}; /* a route has left its choice to the next operation */
    Experts streamed_ = {};
    std::map<std::array<int32_t, 4>, Graph> graphs_;
    Event started_, ended_, paces_[2];
    size_t n_paces_ = 0;
};

#endif
