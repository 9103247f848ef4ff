#include "team.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

#include "os.h"

#define OWN_CACHE_LINE _Alignas(128)

/* Long enough to span the gap between two steps, short enough to yield to a busy neighbour. */
static const double SPIN_SECONDS = 300e-6;
/* A full scan by every member would cost members squared; the leader alone looks everywhere. */
enum { NEIGHBOURS_HELPED = 4 };
enum { MOST_CLAIMED = 8 };

/* A word that threads wait on: they spin briefly, then sleep. */
typedef struct {
    OWN_CACHE_LINE uint32_t value;
    uint32_t sleepers;
} beacon;

typedef struct {
    OWN_CACHE_LINE uint64_t share; /* the next task in the low half, the end in the high half */
    team *owner;
    pthread_t thread;
} member;

struct team {
    beacon round, finished;
    OWN_CACHE_LINE team_task *run;
    void *context;
    OWN_CACHE_LINE int size, started;
    bool closing;
    member members[];
};

static uint32_t await_change(beacon *b, uint32_t seen) {
    double deadline = 0;
    for (unsigned spins = 1;; spins++) {
        uint32_t value = __atomic_load_n(&b->value, __ATOMIC_ACQUIRE);
        if (value != seen) return value;
        os_relax();
        if (spins % 256) continue;
        double now = os_seconds();
        if (!deadline) deadline = now + SPIN_SECONDS;
        if (now < deadline) continue;
        __atomic_add_fetch(&b->sleepers, 1, __ATOMIC_SEQ_CST);
        os_wait(&b->value, seen);
        __atomic_sub_fetch(&b->sleepers, 1, __ATOMIC_SEQ_CST);
    }
}

static void advance(beacon *b, uint32_t amount) {
    __atomic_add_fetch(&b->value, amount, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&b->sleepers, __ATOMIC_SEQ_CST)) os_wake_all(&b->value);
}

/* Takes a quarter of what is left, so that claims are few and the last are small. The owner takes from the front and
 * helpers from the back, which leaves each a run of neighbours. Returns how many tasks there are from `*first`. */
static uint32_t claim(uint64_t *share, bool is_owner, uint32_t *first) {
    for (uint64_t seen = __atomic_load_n(share, __ATOMIC_RELAXED);;) {
        uint32_t next = (uint32_t)seen, end = (uint32_t)(seen >> 32), count = (end - next + 3) / 4;
        if (!count) return 0;
        if (count > MOST_CLAIMED) count = MOST_CLAIMED;
        *first = is_owner ? next : end - count;
        uint64_t left = is_owner ? seen + count : seen - ((uint64_t)count << 32);
        if (__atomic_compare_exchange_n(share, &seen, left, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) return count;
    }
}

/* A round cannot end while a claimed task is unreported, so `run` is safe to read after a claim. */
static uint32_t work(team *t, int self, int shares) {
    uint32_t done = 0;
    for (int i = 0; i < shares; i++) {
        uint64_t *share = &t->members[(self + i) % t->size].share;
        for (uint32_t first, count; (count = claim(share, i == 0, &first)); done += count)
            for (uint32_t task = first; task < first + count; task++) t->run(t->context, (int)task, self);
    }
    return done;
}

static void *serve(void *argument) {
    member *self = argument;
    team *t = self->owner;
    int shares = t->size < 1 + NEIGHBOURS_HELPED ? t->size : 1 + NEIGHBOURS_HELPED;
    for (uint32_t round = 0;;) {
        round = await_change(&t->round, round);
        if (__atomic_load_n(&t->closing, __ATOMIC_RELAXED)) return NULL;
        uint32_t done = work(t, (int)(self - t->members), shares);
        if (done) advance(&t->finished, done);
    }
}

void team_run(team *t, team_task *run, void *context, int count) {
    if (count == 1 || t->size == 1) {
        for (int task = 0; task < count; task++) run(context, task, 0);
        return;
    }
    t->run = run;
    t->context = context;
    uint32_t finished = __atomic_load_n(&t->finished.value, __ATOMIC_RELAXED), goal = finished + (uint32_t)count;
    uint64_t size = (uint64_t)t->size, first = 0;
    for (uint64_t i = 0; i < size; i++) {
        uint64_t end = ((i + 1) * (uint64_t)count + size - 1) / size;
        __atomic_store_n(&t->members[i].share, end << 32 | first, __ATOMIC_RELEASE);
        first = end;
    }
    advance(&t->round, 1);
    goal -= work(t, 0, t->size);
    while (finished != goal) finished = await_change(&t->finished, finished);
}

static size_t team_bytes(int members) { return sizeof(team) + (size_t)members * sizeof(member); }

team *team_open(int members) {
    team *t = os_reserve(team_bytes(members));
    if (!t) return NULL;
    t->size = members;
    /* Ctrl-C and the like belong to the caller's threads. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    for (t->started = 1; t->started < members; t->started++) {
        member *m = &t->members[t->started];
        m->owner = t;
        if (pthread_create(&m->thread, NULL, serve, m)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (t->started == members) return t;
    team_close(t);
    return NULL;
}

void team_close(team *t) {
    if (!t) return;
    __atomic_store_n(&t->closing, true, __ATOMIC_RELAXED);
    advance(&t->round, 1);
    for (int i = 1; i < t->started; i++) pthread_join(t->members[i].thread, NULL);
    os_release(t, team_bytes(t->size));
}
