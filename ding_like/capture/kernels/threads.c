/* Helper threads, which take pieces of the caller's instruction.
 *
 * The caller waits only for pieces that a helper has begun, and runs all others itself. So helpers may sleep or be late:
 * between instructions they spin briefly, and one that finds its core in demand leaves it for a while.
 */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"

enum { MOST_THREADS = 64, OPEN = 1 << 15, NEXT_JOB = 1 << 16 };
static const double SPIN_S = 1e-3, WINDOW_S = 8e-3, LEAST_SHARE = 0.7, SHORTEST_REST_S = 0.01, LONGEST_REST_S = 1;

static struct Pool {
    /* The job's number, whether helpers may still enter it, and how many are inside. */
    _Atomic uint64_t state ALIGNED;
    Piece *run ALIGNED;
    const Instruction *op;
    count pieces, threads, helpers;
    _Atomic count core;
    fenv_t rounding; /* torch.set_flush_denormal changes the caller's alone */
    atomic_int failed, is_taken ALIGNED, sleeping ALIGNED;
    struct {
        _Atomic count next ALIGNED;
    } shares[MOST_THREADS];
    pthread_mutex_t lock;
    pthread_cond_t has_work;
} pool;

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Give the core to any other thread that wants it, but not so often as to miss news. */
static void idle(count turn) {
    if (turn % 512 == 511) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

/* A thread begins with its own share, whose data its cache is likely to hold, and then helps with the others. */
static void work(count thread) {
    for (count turn = 0; turn < pool.threads; turn++) {
        count share = (thread + turn) % pool.threads, end = (share + 1) * pool.pieces / pool.threads, piece;
        while ((piece = pool.shares[share].next++) < end)
            if (pool.run(pool.op, piece, pool.pieces)) pool.failed = 1;
    }
}

#if defined(__linux__)
static count present_core(void) { return sched_getcpu(); }

/* In a virtual machine Linux often wakes a thread on its waker's core, though another is idle. */
static void keep_off(count core) {
    static __thread cpu_set_t allowed;
    if (core < 0 || core != present_core()) return;
    if (!CPU_COUNT(&allowed)) sched_getaffinity(0, sizeof allowed, &allowed);
    cpu_set_t others = allowed;
    CPU_CLR(core, &others);
    sched_setaffinity(0, sizeof others, &others);
}
#else
static count present_core(void) { return -1; }
static void keep_off(count core) {}
#endif

static void sleep_until_a_job(uint64_t last) {
    pthread_mutex_lock(&pool.lock);
    for (pool.sleeping++; pool.state / NEXT_JOB == last;) pthread_cond_wait(&pool.has_work, &pool.lock);
    pool.sleeping--;
    pthread_mutex_unlock(&pool.lock);
}

/* Returns whether the helper had a share in the job. */
static int take_part(count thread, uint64_t job) {
    keep_off(pool.core);
    uint64_t state = pool.state;
    do {
        if (state / NEXT_JOB != job || !(state & OPEN)) return 0;
    } while (!atomic_compare_exchange_weak(&pool.state, &state, state + 1));
    int has_share = thread < pool.threads;
    if (has_share) {
        fesetenv(&pool.rounding);
        work(thread);
    }
    pool.state--;
    return has_share;
}

/* A stretch of time in which a helper was awake: when it began, by the clock and by the thread's processor time. */
typedef struct {
    double began_at, used_before, rest;
} Window;

/* Begins the next window. A helper that others have kept from its core rests first, and longer each time. */
static void rest_if_crowded(Window *window, double now) {
    double used = seconds(CLOCK_THREAD_CPUTIME_ID), rest = SHORTEST_REST_S / 2;
    if (used - window->used_before < LEAST_SHARE * (now - window->began_at)) {
        rest = MIN(2 * window->rest, LONGEST_REST_S);
        nanosleep(&(struct timespec){(time_t)rest, (long)(1e9 * (rest - (time_t)rest))}, 0);
    }
    *window = (Window){seconds(CLOCK_MONOTONIC), used, rest};
}

static void *help(void *thread) {
    Window window = {seconds(CLOCK_MONOTONIC), 0, SHORTEST_REST_S};
    double needed_at = 0;
    uint64_t job = 0;
    for (count turn = 0;; turn++) {
        int had_share = 0;
        if (pool.state / NEXT_JOB != job) {
            had_share = take_part((count)thread, job = pool.state / NEXT_JOB);
        } else {
            idle(turn);
            if (turn % 512) continue;
        }
        double now = seconds(CLOCK_MONOTONIC);
        if (had_share) needed_at = now;
        if (now - window.began_at > WINDOW_S) {
            rest_if_crowded(&window, now);
        } else if (now - needed_at > SPIN_S) {
            sleep_until_a_job(job);
            needed_at = seconds(CLOCK_MONOTONIC);
            window.began_at += needed_at - now; /* the sleep does not count */
        }
    }
    return 0;
}

/* A forked child has none of the helpers. */
static void empty_pool(void) {
    pool = (struct Pool){.lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void on_load(void) {
    empty_pool();
    pthread_atfork(0, 0, empty_pool);
}

/* Signals are for Python's threads. If the system refuses a thread, the others take its share. */
static void start_helpers(count helpers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.helpers < helpers;)
        if (!pthread_create(&thread, 0, help, (void *)++pool.helpers)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

int run_pieces(Piece *run, const Instruction *op, count pieces, count threads) {
    threads = MIN(MIN(threads, pieces), MOST_THREADS);
    if (threads < 2 || atomic_exchange(&pool.is_taken, 1)) {
        for (count piece = 0; piece < pieces; piece++)
            if (run(op, piece, pieces)) return 1;
        return 0;
    }
    if (pool.helpers < threads - 1) start_helpers(threads - 1);
    pool.run = run, pool.op = op, pool.pieces = pieces, pool.threads = threads, pool.failed = 0;
    pool.core = present_core();
    fegetenv(&pool.rounding);
    for (count share = 0; share < threads; share++) pool.shares[share].next = share * pieces / threads;
    pool.state += NEXT_JOB + OPEN;
    if (pool.sleeping) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.has_work);
        pthread_mutex_unlock(&pool.lock);
    }
    work(0);
    pool.state -= OPEN;
    for (count turn = 0; pool.state % OPEN; turn++) idle(turn);
    int failed = pool.failed;
    pool.is_taken = 0;
    return failed;
}
