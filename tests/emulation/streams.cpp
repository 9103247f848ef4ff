/* Streams, events and graphs. Work waits in its stream until something needs it to have finished. */
#include <chrono>
#include <deque>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "device.h"

using namespace emulation;

namespace {

/* One recording of an event. */
struct mark {
    stream *recorded_in;
    bool reached = false;
    std::chrono::steady_clock::time_point time = {};
};

}  // namespace

struct emulation::stream {
    std::deque<work> pending;
    graph *capture = nullptr;
};

struct emulation::event {
    bool timed;
    std::shared_ptr<mark> latest;
};

struct emulation::graph {
    std::vector<work> nodes;
};

namespace {

stream default_stream;
std::set<stream *> streams = {&default_stream};
std::set<std::thread::id> capturing_threads;

stream &stream_of(cudaStream_t handle) {
    if (handle && !streams.count(handle)) fault("a stream was used after it was destroyed");
    return handle ? *handle : default_stream;
}

/* Adjacent kernels run together, since one that overlaps begins with the one ahead of it. */
void run_next(stream &s) {
    for (bool more = true; more;) {
        work next = std::move(s.pending.front());
        s.pending.pop_front();
        if (!next.kernel) return next.action();
        more = !s.pending.empty() && s.pending.front().kernel;
        run_kernel(*next.kernel, more ? s.pending.front().kernel.get() : nullptr);
    }
}

void drain(stream &s) {
    while (!s.pending.empty()) run_next(s);
}

void reach(const std::shared_ptr<mark> &m) {
    while (m && !m->reached) run_next(*m->recorded_in);
}

}  // namespace

void emulation::queue_work(cudaStream_t handle, work next) {
    stream &s = stream_of(handle);
    if (s.capture) return s.capture->nodes.push_back(std::move(next));
    s.pending.push_back(std::move(next));
    /* Running late shows a missing wait for a write; running early, a missing wait for a read. */
    if (random_below(8) == 0) drain(s);
}

void emulation::forbid_during_capture(const char *call) {
    if (capturing_threads.count(std::this_thread::get_id()))
        fault("%s is not allowed while a graph is being captured", call);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    auto lock = lock_device();
    if (flags != cudaStreamNonBlocking) fault("only non-blocking streams are emulated");
    streams.insert(*handle = new stream);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    auto lock = lock_device();
    if (!handle) return report(cudaErrorInvalidValue);
    drain(stream_of(handle));
    streams.erase(handle);
    delete handle;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    auto lock = lock_device();
    forbid_during_capture("waiting for a stream");
    drain(stream_of(handle));
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    auto lock = lock_device();
    forbid_during_capture("waiting for the device");
    for (stream *s : streams) drain(*s);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned flags) {
    *handle = new event{!(flags & cudaEventDisableTiming), nullptr};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    auto lock = lock_device();
    if (!handle) return report(cudaErrorInvalidValue);
    delete handle;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t in) {
    auto lock = lock_device();
    if (stream_of(in).capture) fault("events inside graphs are not emulated");
    auto m = handle->latest = std::make_shared<mark>(mark{&stream_of(in)});
    queue_work(in, {[m] { m->reached = true, m->time = std::chrono::steady_clock::now(); }});
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t waiter, cudaEvent_t handle, unsigned) {
    auto lock = lock_device();
    if (stream_of(waiter).capture) fault("events inside graphs are not emulated");
    queue_work(waiter, {[m = handle->latest] { reach(m); }});
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    auto lock = lock_device();
    forbid_during_capture("waiting for an event");
    reach(handle->latest);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
    auto lock = lock_device();
    forbid_during_capture("querying an event");
    if (random_below(4) == 0) reach(handle->latest);
    return !handle->latest || handle->latest->reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    auto lock = lock_device();
    if (!start->timed || !end->timed || !start->latest || !end->latest) return report(cudaErrorInvalidValue);
    if (!start->latest->reached || !end->latest->reached) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(end->latest->time - start->latest->time).count();
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
    auto lock = lock_device();
    forbid_during_capture("beginning a capture");
    if (!handle) return report(cudaErrorInvalidValue);
    handle->capture = new graph;
    capturing_threads.insert(std::this_thread::get_id());
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *captured) {
    auto lock = lock_device();
    if (!stream_of(handle).capture) return report(cudaErrorInvalidValue);
    *captured = handle->capture;
    handle->capture = nullptr;
    capturing_threads.erase(std::this_thread::get_id());
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t captured, unsigned long long) {
    *executable = new graph(*captured);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
    auto lock = lock_device();
    for (const work &node : executable->nodes) queue_work(handle, node);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t captured) {
    if (!captured) return report(cudaErrorInvalidValue);
    delete captured;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }
