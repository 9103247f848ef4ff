/* backend.h for a GPU. */
#include <new>

#include "runner.h"

struct backend : Runner {
    using Runner::Runner;
};

namespace {

constexpr int32_t TILE_ROWS = 2048;

/* The current device belongs to the thread, and callers may change threads between calls. */
template <class Work>
noria_status on_device(int index, noria_error *error, Work work) {
    try {
        check(cudaSetDevice(index));
        work();
        return NORIA_OK;
    } catch (const Failure &failure) {
        *error = failure.error;
        return failure.status;
    } catch (const std::bad_alloc &) {
        return out_of_memory(error);
    } catch (const std::exception &failure) {
        return fail(error, "%s", failure.what());
    }
}

backend_api make_api() {
    backend_api api = {};
    api.tile_rows = TILE_ROWS;
    api.describe = [](int32_t index, noria_gpu *out, noria_error *error) {
        return on_device(index, error, [&] {
            cudaDeviceProp properties;
            size_t free_bytes, total_bytes;
            check(cudaGetDeviceProperties(&properties, index));
            check(cudaMemGetInfo(&free_bytes, &total_bytes));
            snprintf(out->name, sizeof out->name, "%.*s", (int)sizeof out->name - 1, properties.name);
            out->free_bytes = free_bytes, out->total_bytes = total_bytes;
        });
    };
    api.open = [](const backend_setup *setup, backend **out, noria_error *error) {
        return on_device(setup->settings->gpu_index, error, [&] { *out = new backend(*setup); });
    };
    api.close = [](backend *b) {
        (void)cudaSetDevice(b->card.index);
        delete b;
    };

    api.page_bytes = [](const backend *b) { return b->pages.page_bytes(); };
    api.read_page = [](backend *b, int32_t page, void *out, noria_error *error) {
        return on_device(b->card.index, error, [&] {
            b->queue.to_host(out, b->pages.page(page), b->pages.page_bytes());
            b->queue.finish();
        });
    };
    api.write_page = [](backend *b, int32_t page, const void *data, noria_error *error) {
        return on_device(b->card.index, error, [&] {
            b->queue.to_device(b->pages.page(page), data, b->pages.page_bytes());
            b->queue.finish();
        });
    };

    api.fixed_bytes = [](const backend *b) { return b->fixed.slot_bytes(); };
    api.read_fixed = [](backend *b, int32_t slot, void *out, noria_error *error) {
        return on_device(b->card.index, error, [&] {
            b->queue.to_host(out, b->fixed.slot(b->queue, slot), b->fixed.slot_bytes());
            b->queue.finish();
        });
    };
    api.write_fixed = [](backend *b, int32_t slot, const void *data, noria_error *error) {
        return on_device(b->card.index, error, [&] {
            b->queue.to_device(b->fixed.slot(b->queue, slot), data, b->fixed.slot_bytes());
            b->queue.finish();
        });
    };

    api.begin = [](backend *b, const noria_batch *batch, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->begin(*batch); });
    };
    api.run = [](backend *b, int32_t first_op, int32_t end_op, tile rows, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->run(first_op, end_op, rows); });
    };
    api.read_buffer = [](backend *b, int32_t buffer, int32_t n_rows, const void **data, noria_error *error) {
        return on_device(b->card.index, error, [&] { *data = b->buffers.read(b->queue, buffer, n_rows); });
    };
    api.read_largest = [](backend *b, int32_t buffer, int32_t n_rows, const int32_t **indexes, noria_error *error) {
        return on_device(b->card.index, error, [&] { *indexes = b->buffers.read_largest(b->queue, buffer, n_rows); });
    };
    api.write_buffer = [](backend *b, int32_t buffer, int32_t n_rows, const void *data, noria_error *error) {
        size_t bytes = (size_t)n_rows * b->setup.program->buffers[buffer].width * sizeof(float);
        return on_device(b->card.index, error, [&] { b->queue.to_device(b->buffers.at(buffer), data, bytes); });
    };

    api.experts_begin = [](backend *b, int32_t op, tile rows, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->experts_begin(op, rows); });
    };
    api.experts_run = [](backend *b, const expert_ref *wave, int32_t count, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->experts_run(wave, count); });
    };
    api.experts_end = [](backend *b, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->experts_end(); });
    };

    api.slot_bytes = [](const backend *b) { return b->slots.slot_bytes(); };
    api.reserve_slots = [](backend *b, int32_t count, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->slots.reserve(count); });
    };
    api.pin = [](backend *b, void *memory, size_t size) {
        noria_error ignored;
        return on_device(b->card.index, &ignored, [&] { b->slots.pin(memory, size); }) == NORIA_OK;
    };
    api.upload = [](backend *b, int32_t op, const expert_ref *source, int32_t slot, expert_ref *placed,
                    noria_error *error) {
        const noria_experts &experts = b->setup.program->ops[op].experts;
        return on_device(b->card.index, error, [&] { *placed = b->slots.upload(experts, *source, slot); });
    };
    api.uploaded = [](backend *b, int32_t slot, bool wait, bool *done, noria_error *error) {
        return on_device(b->card.index, error, [&] { *done = b->slots.uploaded(slot, wait); });
    };

    api.reserve_terms = [](backend *b, size_t count, float **terms, noria_error *error) {
        return on_device(b->card.index, error, [&] { *terms = b->terms.reserve(count); });
    };
    api.lend_buffer = [](backend *b, int32_t buffer, float **values, void **stream, noria_error *error) {
        return on_device(b->card.index, error, [&] { *values = b->buffers.at(buffer), *stream = b->queue.in_order(); });
    };
    api.add_terms = [](backend *b, int32_t n_terms, size_t count, float *out, noria_error *error) {
        return on_device(b->card.index, error, [&] { b->terms.add(b->queue, n_terms, count, out); });
    };
    return api;
}

}  // namespace

extern "C" {
__attribute__((visibility("default"))) backend_api noria_gpu_backend = make_api();
}
