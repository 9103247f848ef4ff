/* Plain pread: containers often forbid io_uring, and batching the system calls gains nothing at these sizes. */
#include "reader.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "os.h"

enum {
    N_THREADS = 8,
    GUESS_DEPTH = 3, /* a guess starts only with fewer reads than this in flight */
    PIECE_BYTES = 2 << 20
};
static const double LONGEST_WAIT_SECONDS = 0.05;
/* A core that has gone to sleep is slow to wake, for the reading thread too. */
static const double SPIN_SECONDS = 500e-6;

typedef struct job_queue {
    read_job *first, *last;
} job_queue;

struct reader {
    pthread_mutex_t lock;
    pthread_cond_t work;
    pthread_t threads[N_THREADS];
    int32_t n_threads, in_flight;
    job_queue demands, guesses;
    bool closing;
    uint32_t events;
    reader_totals totals;
    noria_error failure;
};

static void enqueue(job_queue *queue, read_job *job) {
    job->queue = queue;
    job->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static void dequeue(read_job *job) {
    job_queue *queue = job->queue;
    if (!queue) return;
    read_job *previous = NULL;
    for (read_job *other = queue->first; other != job; other = other->next) previous = other;
    *(previous ? &previous->next : &queue->first) = job->next;
    if (queue->last == job) queue->last = previous;
    job->queue = NULL;
}

static bool has_started(const read_job *job) { return job->next_range > 0 || job->range_progress > 0; }

/* Ends the job if nothing more will happen to it. */
static bool settle(reader *r, read_job *job) {
    if (job->queue || job->in_flight) return false;
    read_state state = job->failed ? READ_FAILED : job->next_range == JOB_RANGES ? READ_DONE : READ_DROPPED;
    __atomic_store_n(&job->state, state, __ATOMIC_RELEASE);
    __atomic_fetch_add(&r->events, 1, __ATOMIC_RELEASE);
    return true;
}

static read_job *next_job(const reader *r) {
    return r->demands.first ? r->demands.first : r->in_flight < GUESS_DEPTH ? r->guesses.first : NULL;
}

static read_range take_piece(reader *r, read_job *job) {
    if (job->queue == &r->guesses && !has_started(job)) r->totals.guesses_started++;
    read_range piece = job->ranges[job->next_range];
    piece.start += job->range_progress;
    piece.out += job->range_progress;
    uint64_t left = piece.end - piece.start, n_pieces = (left + PIECE_BYTES - 1) / PIECE_BYTES;
    if (n_pieces > 1) {
        piece.end = piece.start + align_up(left / n_pieces);
        job->range_progress += piece.end - piece.start;
    } else {
        job->range_progress = 0;
        if (++job->next_range == JOB_RANGES) dequeue(job);
    }
    job->in_flight++;
    r->in_flight++;
    return piece;
}

/* Called with the lock held; reads without it. */
static void read_piece(reader *r, read_job *job) {
    read_range piece = take_piece(r, job);
    bool more_work = next_job(r);
    pthread_mutex_unlock(&r->lock);
    if (more_work) pthread_cond_signal(&r->work);
    noria_error error;
    noria_status status = file_read(piece.file, piece.start, piece.end, piece.out, false, &error);
    pthread_mutex_lock(&r->lock);
    job->in_flight--;
    r->in_flight--;
    if (status == NORIA_OK) {
        r->totals.bytes += piece.end - piece.start;
    } else {
        r->failure = error;
        job->failed = true;
        dequeue(job);
    }
    if (!settle(r, job)) return;
    pthread_mutex_unlock(&r->lock);
    os_wake_all(&r->events);
    pthread_mutex_lock(&r->lock);
}

static void *serve(void *argument) {
    reader *r = argument;
    os_run_in_short_bursts();
    pthread_mutex_lock(&r->lock);
    while (!r->closing) {
        read_job *job = next_job(r);
        if (job)
            read_piece(r, job);
        else
            pthread_cond_wait(&r->work, &r->lock);
    }
    pthread_mutex_unlock(&r->lock);
    return NULL;
}

noria_status reader_open(reader **out, noria_error *error) {
    reader *r = *out = malloc(sizeof *r);
    if (!r) return out_of_memory(error);
    *r = (reader){.lock = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER};
    int problem = 0;
    while (r->n_threads < N_THREADS && !(problem = os_start_thread(&r->threads[r->n_threads], serve, r)))
        r->n_threads++;
    return r->n_threads ? NORIA_OK : fail(error, "cannot start a thread to read experts: %s", strerror(problem));
}

void reader_close(reader *r) {
    if (!r) return;
    pthread_mutex_lock(&r->lock);
    r->closing = true;
    pthread_mutex_unlock(&r->lock);
    pthread_cond_broadcast(&r->work);
    for (int32_t i = 0; i < r->n_threads; i++) pthread_join(r->threads[i], NULL);
    pthread_cond_destroy(&r->work);
    free(r);
}

bool reader_submit(reader *r, read_job *job, bool is_guess) {
    job_queue *queue = is_guess ? &r->guesses : &r->demands;
    pthread_mutex_lock(&r->lock);
    bool started = has_started(job), was_idle = !next_job(r);
    if (job->queue != queue && job->next_range < JOB_RANGES && !job->failed) {
        dequeue(job);
        enqueue(queue, job);
        __atomic_store_n(&job->state, READ_BUSY, __ATOMIC_RELAXED);
    }
    bool wake = was_idle && next_job(r); /* each thread that takes a piece wakes the next */
    pthread_mutex_unlock(&r->lock);
    if (wake) pthread_cond_signal(&r->work);
    return started;
}

void reader_drop(reader *r, bool demands_too) {
    pthread_mutex_lock(&r->lock);
    for (read_job *job; (job = r->guesses.first ? r->guesses.first : demands_too ? r->demands.first : NULL);) {
        dequeue(job);
        settle(r, job);
    }
    pthread_mutex_unlock(&r->lock);
}

uint32_t reader_events(reader *r) { return __atomic_load_n(&r->events, __ATOMIC_ACQUIRE); }

void reader_wait(reader *r, uint32_t events, bool spin) {
    for (double deadline = os_seconds() + SPIN_SECONDS; spin && os_seconds() < deadline; os_relax())
        if (reader_events(r) != events) return;
    os_wait_for(&r->events, events, LONGEST_WAIT_SECONDS);
}

noria_status reader_failure(reader *r, noria_error *error) {
    pthread_mutex_lock(&r->lock);
    *error = r->failure;
    pthread_mutex_unlock(&r->lock);
    return NORIA_FAILED;
}

reader_totals reader_count(reader *r) {
    pthread_mutex_lock(&r->lock);
    reader_totals totals = r->totals;
    pthread_mutex_unlock(&r->lock);
    return totals;
}
