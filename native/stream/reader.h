/* A pool of threads that keeps many direct reads in flight. One thread submits and waits. */
#ifndef NORIA_READER_H
#define NORIA_READER_H

#include "weight_file.h"

enum { JOB_RANGES = 3 };

typedef struct {
    weight_file *file;
    uint64_t start, end; /* as for file_read */
    char *out;
} read_range;

typedef enum {
    READ_BUSY,
    READ_DONE,
    READ_FAILED,
    READ_DROPPED /* unfinished; submitting it again resumes it */
} read_state;

/* The caller fills in the ranges and zeroes the rest, and leaves the job alone while it is busy. */
typedef struct read_job {
    read_range ranges[JOB_RANGES];
    read_state state;
    bool failed;
    int32_t next_range, in_flight;
    uint64_t range_progress;
    struct job_queue *queue;
    struct read_job *next;
} read_job;

typedef struct reader reader;

noria_status reader_open(reader **out, noria_error *error);
/* Waits for the reads in flight. */
void reader_close(reader *r);

/* A guess is read only while no demand waits and the disk is nearly idle. Submitting a busy job
 * changes its kind. Returns whether any of the job was started before. */
bool reader_submit(reader *r, read_job *job, bool is_guess);
/* Takes back what is not in flight yet: of every job, or of the guesses. */
void reader_drop(reader *r, bool demands_too);

static inline read_state job_state(const read_job *job) { return __atomic_load_n(&job->state, __ATOMIC_ACQUIRE); }
/* Counts the jobs that have stopped being busy. */
uint32_t reader_events(reader *r);
/* Returns once the count is not `events`, or after a short while, so that the caller can check for a cancel.
 * `spin` says that nothing else has a use for the core. */
void reader_wait(reader *r, uint32_t events, bool spin);
/* Describes the latest failed read. */
noria_status reader_failure(reader *r, noria_error *error);

typedef struct {
    uint64_t bytes, guesses_started;
} reader_totals;
reader_totals reader_count(reader *r);

#endif
