/* MPI is loaded at run time through MPICH's binary interface, so that building needs none of it. */
#include "ranks.h"

#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "error.h"
#include "os.h"

enum { WORLD = 0x44000000, BYTE = 0x4c00010d, ERRORS_RETURN = 0x54000001, MAX_ERROR_TEXT = 512 };
#define IN_PLACE ((void *)-1)
#define IGNORE_STATUS ((void *)1)

/* MPI only polls, so a wait spins and then naps. A yield instead would give a busy neighbour a whole time slice.
 * Naps are a small share of the wait so far, so they add little to it. */
static const double SPIN_SECONDS[] = {[MAY_BE_LONG] = 0.005, [UNDER_WAY] = 0.02}, CROWDED_SPIN_SECONDS = 10e-6;
static const double NAP_SHARE[] = {[MAY_BE_LONG] = 1.0 / 32, [UNDER_WAY] = 1.0 / 1024};
static const double SHORTEST_NAP_SECONDS = 1e-6, LONGEST_NAP_SECONDS = 0.05;

#define MPI_FUNCTIONS(X)                                                                         \
    X(Init, int *, char ***)                                                                     \
    X(Finalize, void)                                                                            \
    X(Comm_rank, int, int *)                                                                     \
    X(Comm_size, int, int *)                                                                     \
    X(Comm_set_errhandler, int, int)                                                             \
    X(Error_string, int, char *, int *)                                                          \
    X(Test, int *, int *, void *)                                                                \
    X(Ibcast, void *, int, int, int, int, int *)                                                 \
    X(Iallgather, const void *, int, int, void *, int, int, int, int *)                          \
    X(Iallgatherv, const void *, int, int, void *, const int *, const int *, int, int, int *)    \
    X(Igatherv, const void *, int, int, void *, const int *, const int *, int, int, int, int *)  \
    X(Iscatterv, const void *, const int *, const int *, int, void *, int, int, int, int, int *) \
    X(Ialltoallv, const void *, const int *, const int *, int, void *, const int *, const int *, int, int, int *)

struct noria_ranks {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    MPI_FUNCTIONS(DECLARE)
    const noria_control *control;
    int own, count;
    bool crowded;
    int problem; /* MPI's first error code */
    bool broken; /* a collective was left unfinished, so MPI must not be called again */
};

/* The library is never unloaded: it leaves threads and exit handlers behind. */
static noria_status join(noria_ranks *r, const char *path, noria_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    if (!library) return fail(error, "cannot load MPI: %s", dlerror());
#define LOOK_UP(name, ...) \
    if (!(r->name = dlsym(library, "MPI_" #name))) return fail(error, "%s has no MPI_" #name, path);
    MPI_FUNCTIONS(LOOK_UP)
    if (r->Init(NULL, NULL) || r->Comm_set_errhandler(WORLD, ERRORS_RETURN) || r->Comm_rank(WORLD, &r->own) ||
        r->Comm_size(WORLD, &r->count))
        return fail(error, "MPI did not start");
    if (r->count > NORIA_MAX_RANKS) return fail(error, "%d ranks are more than %d", r->count, NORIA_MAX_RANKS);
    return NORIA_OK;
}

noria_ranks *noria_ranks_open(const char *mpi_library, const noria_control *control, noria_error *error) {
    noria_ranks *r = calloc(1, sizeof *r);
    if ((r ? join(r, mpi_library, error) : out_of_memory(error)) != NORIA_OK) {
        free(r);
        return NULL;
    }
    r->control = control;
    r->crowded = true;
    return r;
}

void noria_ranks_set_crowded(noria_ranks *r, bool crowded) { r->crowded = crowded; }

void noria_ranks_finish(noria_ranks *r) {
    if (!r->broken) r->Finalize();
    r->broken = true;
}

noria_status noria_ranks_gather(noria_ranks *r, const void *own, int32_t size, void *all, noria_error *error) {
    return ranks_wait(r, ranks_gather_everywhere(r, own, size, all), MAY_BE_LONG, NULL, error);
}

bool noria_ranks_broken(const noria_ranks *r) { return r->broken; }
void ranks_break(noria_ranks *r) { r->broken = true; }
int32_t ranks_own(const noria_ranks *r) { return r->own; }
int32_t ranks_count(const noria_ranks *r) { return r->count; }

#define START(function, ...)                                                              \
    rank_request request = 0;                                                             \
    if (!r->broken) r->broken = (r->problem = r->function(__VA_ARGS__, WORLD, &request)); \
    return request

rank_request ranks_broadcast(noria_ranks *r, void *data, int size) { START(Ibcast, data, size, BYTE, 0); }

rank_request ranks_gather_everywhere(noria_ranks *r, const void *own, int size, void *all) {
    START(Iallgather, own, size, BYTE, all, size, BYTE);
}

rank_request ranks_spread_blocks(noria_ranks *r, void *data, const rank_blocks *blocks) {
    START(Iallgatherv, IN_PLACE, 0, BYTE, data, blocks->sizes, blocks->starts, BYTE);
}

rank_request ranks_swap_blocks(noria_ranks *r, const void *out, const rank_blocks *sent, void *in,
                               const rank_blocks *received) {
    START(Ialltoallv, out, sent->sizes, sent->starts, BYTE, in, received->sizes, received->starts, BYTE);
}

rank_request ranks_collect_blocks(noria_ranks *r, const void *own, void *all, const rank_blocks *blocks) {
    START(Igatherv, own, blocks->sizes[r->own], BYTE, all, blocks->sizes, blocks->starts, BYTE, 0);
}

rank_request ranks_deal_blocks(noria_ranks *r, const void *all, const rank_blocks *blocks, void *own) {
    START(Iscatterv, all, blocks->sizes, blocks->starts, BYTE, own, blocks->sizes[r->own], BYTE, 0);
}

static void pause_between_polls(const noria_ranks *r, double waited, wait_kind kind) {
    if (waited < (r->crowded ? CROWDED_SPIN_SECONDS : SPIN_SECONDS[kind])) return;
    double nap = fmin(SHORTEST_NAP_SECONDS + waited * NAP_SHARE[kind], LONGEST_NAP_SECONDS);
    nanosleep(&(struct timespec){.tv_nsec = (long)(nap * 1e9)}, NULL);
}

noria_status ranks_wait(noria_ranks *r, rank_request request, wait_kind kind, const noria_control *also_watched,
                        noria_error *error) {
    for (double start = os_seconds(); !r->broken; pause_between_polls(r, os_seconds() - start, kind)) {
        int done = 0;
        if ((r->broken = (r->problem = r->Test(&request, &done, IGNORE_STATUS)))) break;
        if (done) return NORIA_OK;
        if ((r->broken = is_cancelled(r->control) || (also_watched && is_cancelled(also_watched))))
            return NORIA_CANCELLED;
    }
    char text[MAX_ERROR_TEXT] = "an exchange was cut short";
    if (r->problem) r->Error_string(r->problem, text, &(int){0});
    return fail(error, "the ranks have lost touch: %s", text);
}
