/* Steps: replayed as graphs where they are narrow, and launched one operation at a time where they are wide. */
#include "runner.h"

namespace {

/* A wide step is queued only this many operations ahead, twice over, so that a cancel takes effect soon. */
constexpr int OPS_IN_A_PACE = 16;

}  // namespace

Runner::Runner(const backend_setup &setup_)
    : setup(setup_),
      card(probe_card(setup.settings->gpu_index)),
      queue(card),
      buffers(queue, setup),
      pages(setup),
      fixed(setup),
      weights(card, setup),
      slots(card, setup),
      program_(*setup.program),
      started_(new_event(cudaEventDefault)),
      ended_(new_event(cudaEventDefault)),
      paces_{new_event(), new_event()} {
    for (const noria_op *op = program_.ops; op < program_.ops + program_.n_ops; op++)
        if (op->kind == NORIA_OP_ROUTE) most_routed_ = std::max(most_routed_, program_.weights[op->route.router].rows);
}

Runner::~Runner() { (void)cudaStreamSynchronize(queue.in_order()); }

int Runner::rows_in(int32_t buffer, tile rows) const {
    return program_.buffers[buffer].outputs_only ? rows.n_outputs : rows.n_rows;
}

void Runner::begin(const noria_batch &batch) {
    queue.finish(); /* a step that failed may have left work behind */
    batch_ = &batch, pending_choice_ = {};
    auto wants_logits = [](const noria_row &row) { return row.wants_logits != 0; };
    step_ = {0, batch.n_rows, 0, (int32_t)std::count_if(batch.rows, batch.rows + batch.n_rows, wants_logits)};
    pages.send(queue, batch);
    fixed.send(queue, batch);
}

template <class Work>
void Runner::timed(int32_t op, Work work) {
    if (!setup.profile) return work();
    queue.record(started_);
    work();
    queue.record(ended_);
    queue.finish();
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, started_.get(), ended_.get()));
    setup.profile[op] += milliseconds / 1e3;
}

void Runner::pace() {
    Event &earlier = paces_[n_paces_++ % 2];
    check(cudaEventSynchronize(earlier.get()));
    queue.record(earlier);
    if (is_cancelled(setup.settings->control)) throw Failure{NORIA_CANCELLED, {}};
}

void Runner::launch_ops(int32_t first_op, int32_t end_op, tile rows) {
    queue.in_order(); /* attention reads early what an earlier tile may still be writing */
    for (int32_t op = first_op; op < end_op; op++) {
        timed(op, [&] { launch(op, end_op, rows); });
        if (step_.n_rows <= NORIA_NARROW_ROWS) continue;
        add_progress(setup.settings->control, rows.n_rows);
        if (op % OPS_IN_A_PACE == OPS_IN_A_PACE - 1) pace();
    }
}

Graph Runner::capture(int32_t first_op, int32_t end_op, tile rows) {
    cudaGraph_t captured = nullptr;
    check(cudaStreamBeginCapture(queue.in_order(), cudaStreamCaptureModeThreadLocal));
    try {
        launch_ops(first_op, end_op, rows);
    } catch (...) {
        if (cudaStreamEndCapture(queue.in_order(), &captured) == cudaSuccess) (void)cudaGraphDestroy(captured);
        throw;
    }
    check(cudaStreamEndCapture(queue.in_order(), &captured));
    Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
    cudaGraphExec_t graph;
    check(cudaGraphInstantiateWithFlags(&graph, captured, 0));
    return Graph(graph);
}

void Runner::run(int32_t first_op, int32_t end_op, tile rows) {
    if (step_.n_rows > NORIA_NARROW_ROWS || setup.profile) return launch_ops(first_op, end_op, rows);
    Graph &graph = graphs_[{first_op, end_op, rows.n_rows, rows.n_outputs}];
    if (!graph) graph = capture(first_op, end_op, rows);
    check(cudaGraphLaunch(graph.get(), queue.in_order()));
}

void Runner::experts_begin(int32_t op, tile rows) {
    streamed_ = experts_of(op, rows);
    timed(op, [&] { sort_rows(streamed_); });
}

void Runner::experts_run(const expert_ref *experts, int32_t count) {
    timed(streamed_.op, [&] {
        for (int32_t done = 0; done < count; done += Wave::MOST) {
            compute_pairs(streamed_, slots.begin_wave(queue, experts + done, std::min(count - done, Wave::MOST)));
            slots.end_wave(queue);
        }
    });
}

void Runner::experts_end() {
    timed(streamed_.op, [&] { add_pairs(queue, streamed_.sum, streamed_.n_rows); });
}
