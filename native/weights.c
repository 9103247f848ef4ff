#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "os.h"
#include "store.h"

/* Between two pieces a load reports progress and looks at the cancel flag. */
enum { LOAD_PIECE_BYTES = 8 << 20, GATHER_BYTES = 512 << 10 };

typedef struct {
    const char *data; /* NULL until it is asked for */
    char *allocation; /* NULL where the weight is mapped */
    size_t allocation_size;
} resident_weight;

struct weight_store {
    const noria_program *program;
    const noria_settings *settings;
    const schedule *plan;
    notice_board *notices;
    weight_file *files;
    int32_t n_open_files;
    resident_weight *residents;
    pthread_mutex_t residents_lock;
    bool loading, fits_in_memory;
};

/* A weight lies in its file as equal runs of bytes. */
typedef struct {
    size_t count, width, stride;
} file_runs;

static file_runs runs_of(const noria_weight *w) {
    if (w->row_stride) return (file_runs){(size_t)w->rows, row_bytes(w->type, w->columns), w->row_stride};
    if (w->expert_stride) return (file_runs){(size_t)w->experts, matrix_bytes(w), w->expert_stride};
    return (file_runs){1, weight_bytes(w), weight_bytes(w)};
}

static size_t extent_of(file_runs runs) { return (runs.count - 1) * runs.stride + runs.width; }

static noria_status check_placement(const weight_store *store, const noria_weight *w, noria_error *error) {
    if (w->file == NORIA_NONE) return NORIA_OK;
    const weight_file *file = &store->files[w->file];
    uint64_t size = (uint64_t)file->at_open.st_size;
    uint64_t extent = extent_of(runs_of(w));
    if (w->offset <= size && extent <= size - w->offset) return NORIA_OK;
    return fail(error, "tensor %s lies past the end of %s; the file is cut short", w->name, file->path);
}

noria_status store_open(const noria_program *program, const noria_settings *settings, const schedule *plan,
                        notice_board *notices, weight_store **out, noria_error *error) {
    weight_store *store = *out = malloc(sizeof *store);
    if (!store) return out_of_memory(error);
    *store = (weight_store){.program = program,
                            .settings = settings,
                            .plan = plan,
                            .notices = notices,
                            .files = calloc((size_t)program->n_files + 1, sizeof(weight_file)),
                            .residents = calloc((size_t)program->n_weights + 1, sizeof(resident_weight)),
                            .residents_lock = PTHREAD_MUTEX_INITIALIZER,
                            .loading = true};
    if (!store->files || !store->residents) return out_of_memory(error);
    for (int32_t i = 0; i < program->n_files; i++) {
        store->n_open_files++;
        TRY(file_open(&store->files[i], program->files[i], notices, error));
    }
    uint64_t load_bytes[N_PLACES] = {0};
    for (int32_t i = 0; i < program->n_weights; i++) {
        const noria_weight *w = &program->weights[i];
        TRY(check_placement(store, w, error));
        for (int place = 0; place < N_PLACES; place++)
            if (plan->uses[i].on[place] && !plan->streamed[i] && w->file != NORIA_NONE)
                load_bytes[place] += weight_bytes(w);
    }
    store->fits_in_memory = load_bytes[NORIA_ON_CPU] < os_physical_bytes();
    set_progress(settings->control, 0, load_bytes[NORIA_ON_CPU] + load_bytes[NORIA_ON_GPU]);
    return NORIA_OK;
}

void store_close(weight_store *store) {
    if (!store) return;
    for (int32_t i = 0; store->residents && i < store->program->n_weights; i++)
        os_release(store->residents[i].allocation, store->residents[i].allocation_size);
    for (int32_t i = 0; i < store->n_open_files; i++) file_close(&store->files[i]);
    free(store->residents);
    free(store->files);
    free(store);
}

weight_file *store_file(weight_store *store, int32_t file) { return &store->files[file]; }

noria_status store_finish_load(weight_store *store, noria_error *error) {
    __atomic_store_n(&store->loading, false, __ATOMIC_RELAXED);
    for (int32_t i = 0; i < store->n_open_files; i++) TRY(file_check_intact(&store->files[i], error));
    return NORIA_OK;
}

noria_status store_check_step(const weight_store *store, noria_error *error) {
    for (int32_t i = 0; i < store->n_open_files; i++)
        if (store->files[i].mapping || store->plan->streams) TRY(file_check_intact(&store->files[i], error));
    return NORIA_OK;
}

static noria_status report_loaded(weight_store *store, size_t size) {
    if (!__atomic_load_n(&store->loading, __ATOMIC_RELAXED)) return NORIA_OK;
    add_progress(store->settings->control, size);
    return is_cancelled(store->settings->control) ? NORIA_CANCELLED : NORIA_OK;
}

static size_t next_piece(size_t remaining) { return remaining < LOAD_PIECE_BYTES ? remaining : LOAD_PIECE_BYTES; }

static noria_status map_weight(weight_store *store, int32_t weight, const char **data, noria_error *error) {
    const noria_weight *w = &store->program->weights[weight];
    weight_file *file = &store->files[w->file];
    TRY(file_map(file, data, error));
    *data += w->offset;
    /* A step touches a few rows of a table, and reading ahead in a model beyond memory evicts itself. */
    bool populate = store->settings->lock_memory || (store->plan->uses[weight].whole && store->fits_in_memory);
    if (!populate) return report_loaded(store, weight_bytes(w));
    file_runs runs = runs_of(w);
    for (size_t run = 0; run < runs.count; run++) {
        for (size_t done = 0; done < runs.width; done += LOAD_PIECE_BYTES) {
            if (!os_populate(*data + run * runs.stride + done, next_piece(runs.width - done)))
                return fail(error, "cannot read tensor %s from %s", w->name, file->path);
            TRY(report_loaded(store, next_piece(runs.width - done)));
        }
    }
    return NORIA_OK;
}

static noria_status copy_weight(weight_store *store, int32_t weight, const char **data, noria_error *error) {
    const noria_weight *w = &store->program->weights[weight];
    resident_weight *resident = &store->residents[weight];
    uint64_t start = align_down(w->offset), end = w->offset + weight_bytes(w);
    if (!resident->allocation) {
        resident->allocation_size = align_up(end) - start;
        resident->allocation = os_reserve(resident->allocation_size);
    }
    if (!resident->allocation) return fail(error, "out of memory for tensor %s", w->name);
    bool cached = store->settings->load_mode == NORIA_LOAD_READ && !store->plan->streams;
    for (uint64_t at = start; at < end; at += LOAD_PIECE_BYTES) {
        uint64_t stop = at + next_piece(end - at);
        TRY(file_read(&store->files[w->file], at, stop, resident->allocation + (at - start), cached, error));
        TRY(report_loaded(store, stop - (at == start ? w->offset : at)));
    }
    *data = resident->allocation + (w->offset - start);
    return NORIA_OK;
}

/* Bytes [offset, offset + size) of a weight whose rows or experts lie apart in the file. */
static noria_status gather_rows(weight_store *store, const noria_weight *w, size_t offset, size_t size, char *out,
                                bool cached, noria_error *error) {
    size_t width = runs_of(w).width, stride = runs_of(w).stride, end = offset + size;
    size_t piece_rows = GATHER_BYTES / stride + 1;
    char *piece = aligned_alloc(STAGING_ALIGNMENT, align_up((piece_rows - 1) * stride + width) + 2 * STAGING_ALIGNMENT);
    noria_status status = piece ? NORIA_OK : out_of_memory(error);
    for (size_t at = offset; at < end && status == NORIA_OK;) {
        size_t stop = (at / width + piece_rows) * width < end ? (at / width + piece_rows) * width : end;
        uint64_t start = align_down(w->offset + at / width * stride + at % width);
        uint64_t last = w->offset + (stop - 1) / width * stride + (stop - 1) % width + 1;
        status = file_read(&store->files[w->file], start, last, piece, cached, error);
        if (status == NORIA_OK) status = report_loaded(store, stop - at);
        for (size_t count; at < stop; at += count) {
            count = width - at % width < stop - at ? width - at % width : stop - at;
            memcpy(out + (at - offset), piece + (w->offset + at / width * stride + at % width - start), count);
        }
    }
    free(piece);
    return status;
}

static noria_status gather_weight(weight_store *store, int32_t weight, const char **data, noria_error *error) {
    const noria_weight *w = &store->program->weights[weight];
    resident_weight *resident = &store->residents[weight];
    if (!resident->allocation) resident->allocation = os_reserve(resident->allocation_size = weight_bytes(w));
    if (!(*data = resident->allocation)) return fail(error, "out of memory for tensor %s", w->name);
    bool cached = store->settings->load_mode != NORIA_LOAD_DIRECT && !store->plan->streams;
    return gather_rows(store, w, 0, weight_bytes(w), resident->allocation, cached, error);
}

static noria_status load_weight(weight_store *store, int32_t weight, noria_error *error) {
    const noria_weight *w = &store->program->weights[weight];
    const char *data = (const char *)w->values;
    if (w->file != NORIA_NONE) {
        /* Beside an expert cache, mapped pages would be the first that the system takes back. */
        bool mapped = store->settings->load_mode == NORIA_LOAD_MAPPED &&
                      !(store->plan->streams && store->plan->uses[weight].whole);
        bool gathered = w->row_stride || (w->expert_stride && !mapped);
        TRY((gathered ? gather_weight : mapped ? map_weight : copy_weight)(store, weight, &data, error));
        weight_lock_copy(store, (void *)data, gathered ? weight_bytes(w) : extent_of(runs_of(w)));
    }
    store->residents[weight].data = data;
    return NORIA_OK;
}

noria_status weight_resident(weight_store *store, int32_t weight, const void **data, noria_error *error) {
    pthread_mutex_lock(&store->residents_lock);
    noria_status status = store->residents[weight].data ? NORIA_OK : load_weight(store, weight, error);
    *data = store->residents[weight].data;
    pthread_mutex_unlock(&store->residents_lock);
    return status;
}

size_t weight_resident_stride(const weight_store *store, int32_t weight) {
    const noria_weight *w = &store->program->weights[weight];
    return store->residents[weight].allocation ? matrix_bytes(w) : file_stride(w);
}

void weight_release(weight_store *store, int32_t weight, size_t offset, size_t size) {
    if (store->program->weights[weight].file != NORIA_NONE) os_discard(store->residents[weight].data + offset, size);
}

void weight_lock_copy(weight_store *store, void *copy, size_t size) {
    if (store->settings->lock_memory && !os_lock(copy, size))
        notice_add(store->notices, NOTICE_NO_LOCK, "cannot lock the weights in memory: %s (see `ulimit -l`)",
                   strerror(errno));
}

noria_status weight_read(weight_store *store, int32_t weight, size_t offset, size_t size, void *staging,
                         const void **data, noria_error *error) {
    const noria_weight *w = &store->program->weights[weight];
    if (w->file == NORIA_NONE) {
        *data = memcpy(staging, (const char *)w->values + offset, size);
        return NORIA_OK;
    }
    if (w->row_stride || w->expert_stride) {
        *data = staging;
        return gather_rows(store, w, offset, size, staging, false, error);
    }
    uint64_t first = w->offset + offset, start = align_down(first);
    TRY(file_read(&store->files[w->file], start, first + size, staging, false, error));
    *data = (char *)staging + (first - start);
    return report_loaded(store, size);
}
