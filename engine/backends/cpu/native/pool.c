// Runs a program on a persistent pool of threads.
//
// A stage is the operations from one barrier (an Order of WAITS) to the next. Its items are divided into a contiguous
// share for each thread, so that each thread reads its weights sequentially. A thread that finishes its own share takes
// items from the others. A stage starts when all earlier items are done, whichever threads did them. So no thread waits
// for another to arrive, and a thread that the system deschedules delays the rest only if it was in the middle of an
// item. For the same reason the cores need not be equal: a slower one just takes fewer items.
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "program.h"

enum {
    SPIN_NS = 100 * 1000,       // Longer than most waits, unless the awaited thread has been descheduled.
    LINGER_NS = 500 * 1000,     // Longer than the gap between two steps, so that decoding needs no wake-ups.
    SPINS_PER_CLOCK_READ = 64,  // Reading the clock is a system call on some virtual machines.
    TINY_ROWS = 16,
    STACK_BYTES = 1 << 20,
};

typedef struct Pool Pool;

typedef struct {
    // The next item of this thread's share. Items are numbered through the whole program.
    _Alignas(128) atomic_int next_item;
    Pool *pool;
    pthread_t handle;
} Thread;

struct Pool {
    _Alignas(128) atomic_int done;
    atomic_int sleepers;

    _Alignas(128) atomic_uint round;  // Counts programs, so that a worker can tell when a new one starts.
    atomic_bool open;                 // While set, workers may join the program below.
    atomic_int joined;
    atomic_bool closing, abandoned;
    const Op *ops, *ops_end;
    Step step;

    const Kernel *kernels;
    pthread_mutex_t mutex;
    pthread_cond_t round_began, stage_ended;
    Workspace workspace;
    int thread_count;
    Thread threads[];  // The first entry stands for the thread that calls pool_run.
};

// One operation and the range of its items.
typedef struct {
    const Op *op;
    int first_item, end_item;
} Span;

// A thread's own view of a stage. `current` is the operation of its last item, which is mostly that of the next too.
typedef struct {
    Span first, current;
    const Op *ops_end;
    int end_item;
} Stage;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Spins for a short while, and returns whether `items` items are done.
static bool spin_until_done(const Pool *pool, int items) {
    for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++, relax())
        if (pool->done >= items) return true;
    return false;
}

// Waits until `items` items are done, first spinning and then sleeping. It does not yield, because on a busy machine
// that would give other processes a whole time slice at every stage.
static void await_done(Pool *pool, int items) {
    if (spin_until_done(pool, items)) return;
    for (int64_t deadline_ns = now_ns() + SPIN_NS; now_ns() < deadline_ns;)
        if (spin_until_done(pool, items)) return;
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (pool->done < items) pthread_cond_wait(&pool->stage_ended, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void report_done(Pool *pool, const Stage *stage, int items) {
    if (!items || atomic_fetch_add(&pool->done, items) + items < stage->end_item || !pool->sleepers) return;
    pthread_mutex_lock(&pool->mutex);  // Once we hold the mutex, every counted sleeper is inside its wait.
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->stage_ended);
}

static int items_of(const Pool *pool, const Op *op) {
    return op->order == FOLLOWS ? 0 : pool->kernels[op->kind].items(op, &pool->step);
}

static Span span_of(const Pool *pool, const Op *op, int first_item) {
    return (Span){op, first_item, first_item + items_of(pool, op)};
}

static void next_stage(const Pool *pool, Stage *stage) {
    stage->first = stage->current = span_of(pool, stage->ops_end++, stage->end_item);
    stage->end_item = stage->first.end_item;
    while (stage->ops_end < pool->ops_end && stage->ops_end->order != WAITS)
        stage->end_item += items_of(pool, stage->ops_end++);
}

static int share_start(const Pool *pool, const Stage *stage, int share) {
    int64_t items = stage->end_item - stage->first.first_item;
    return stage->first.first_item + (items * share + pool->thread_count - 1) / pool->thread_count;
}

static void run_item(const Pool *pool, Stage *stage, int item) {
    Span *span = &stage->current;
    if (item < span->first_item) *span = stage->first;
    while (item >= span->end_item) *span = span_of(pool, span->op + 1, span->end_item);
    const Op *op = span->op;
    do pool->kernels[op->kind].run(op, &pool->step, item - span->first_item);
    while (++op < stage->ops_end && op->order == FOLLOWS);
}

// Runs the unclaimed items of one share, and returns how many this thread claimed. It claims one at a time, so that a
// slow thread never holds work that a faster one could start. An atomic addition would not do for that, because a
// thread that is late could claim an item of the next stage.
static int drain_share(Pool *pool, Stage *stage, int share) {
    int start = share_start(pool, stage, share), end = share_start(pool, stage, share + 1), done = 0;
    if (start == end) return 0;
    atomic_int *next_item = &pool->threads[share].next_item;
    for (int seen = *next_item, item; (item = max(seen, start)) < end;)
        if (atomic_compare_exchange_weak(next_item, &seen, item + 1)) {
            if (!pool->abandoned) run_item(pool, stage, item);
            done++, seen = *next_item;
        }
    return done;
}

// Works through every stage of the program, and returns the program's total number of items. Looking at another
// thread's share misses the cache, so a thread reports its items before it does that, and stops once all are done.
static int work(Pool *pool, int thread) {
    Stage stage = {.ops_end = pool->ops};
    while (stage.ops_end < pool->ops_end) {
        next_stage(pool, &stage);
        await_done(pool, stage.first.first_item);
        for (int offset = 0; offset < pool->thread_count && pool->done < stage.end_item; offset++)
            report_done(pool, &stage, drain_share(pool, &stage, (thread + offset) % pool->thread_count));
    }
    return stage.end_item;
}

// Waits for the next program. This wait does yield, because between steps the core is needed to stream replies.
static unsigned await_round(Pool *pool, unsigned seen) {
    for (int64_t deadline_ns = now_ns() + LINGER_NS; pool->round == seen && now_ns() < deadline_ns;) sched_yield();
    if (pool->round == seen) {
        pthread_mutex_lock(&pool->mutex);
        while (pool->round == seen) pthread_cond_wait(&pool->round_began, &pool->mutex);
        pthread_mutex_unlock(&pool->mutex);
    }
    return pool->round;
}

static void start_round(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->round++;
    pthread_cond_broadcast(&pool->round_began);
    pthread_mutex_unlock(&pool->mutex);
}

static void *worker(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (unsigned seen = 0; seen = await_round(pool, seen), !pool->closing;) {
        pool->joined++;  // Before looking at `open`, so that pool_run cannot miss a worker that has seen it set.
        if (pool->open) work(pool, self - pool->threads);
        pool->joined--;
    }
    return NULL;
}

EXPORT void pool_close(Pool *pool) {
    pool->closing = true;
    start_round(pool);
    for (int index = 1; index < pool->thread_count; index++) pthread_join(pool->threads[index].handle, NULL);
    pthread_cond_destroy(&pool->round_began);
    pthread_cond_destroy(&pool->stage_ended);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

// Starts a pool. The caller of pool_run counts as one of `threads`. Returns NULL if the system refuses the others.
EXPORT Pool *pool_open(const Kernel *kernels, int threads) {
    Pool *pool;
    size_t bytes = sizeof(Pool) + threads * sizeof(Thread);
    if (posix_memalign((void **)&pool, _Alignof(Pool), bytes)) return NULL;
    memset(pool, 0, bytes);
    pool->kernels = kernels;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->round_began, NULL);
    pthread_cond_init(&pool->stage_ended, NULL);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (pool->thread_count = 1; pool->thread_count < threads; pool->thread_count++) {
        Thread *thread = &pool->threads[pool->thread_count];
        thread->pool = pool;
        if (pthread_create(&thread->handle, &attributes, worker, thread)) break;
    }
    pthread_attr_destroy(&attributes);
    if (pool->thread_count == threads) return pool;
    pool_close(pool);
    return NULL;
}

// Makes the pool skip every item from now on. Any thread may call this.
EXPORT void pool_abandon(Pool *pool) { pool->abandoned = true; }

// Whether the program only embeds a few rows or computes their rope angles, which is all that a card's decode step
// leaves to the host. That takes less time than waking a thread.
static bool is_tiny(const Op *ops, int op_count, const Step *step) {
    while (op_count && (ops[op_count - 1].kind == EMBED || ops[op_count - 1].kind == ANGLES)) op_count--;
    return !op_count && step->row_count <= TINY_ROWS;
}

// Runs a program to its end. Returns false if the pool was abandoned, in which case items may have been skipped.
EXPORT bool pool_run(Pool *pool, const Op *ops, int op_count, const Step *step) {
    pool->ops = ops, pool->ops_end = ops + op_count;
    pool->step = *step, pool->step.workspace = &pool->workspace;
    for (int index = 0; index < pool->thread_count; index++) pool->threads[index].next_item = 0;
    pool->done = 0;
    pool->open = true;
    if (!is_tiny(ops, op_count, step)) start_round(pool);
    await_done(pool, work(pool, 0));
    pool->open = false;
    while (pool->joined) sched_yield();
    return !pool->abandoned;
}
