// Runs a program on a persistent pool of threads.
//
// The items of all operations are numbered in order, and threads claim them from one counter. An operation that waits
// starts when all earlier items are done, whoever did them. So no thread waits for another to arrive: one that the
// system has set aside delays the rest only if it was in the middle of an item.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "program.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum {
    SPINS_BEFORE_YIELDING = 64,
    LINGER_NS = 500 * 1000,  // Longer than the gap between two steps, so that a stream pays for no wake-ups.
    STACK_BYTES = 1 << 20,
};

typedef struct {
    _Alignas(128) atomic_int claimed;
    _Alignas(128) atomic_int done;

    _Alignas(128) atomic_uint round;  // Counts programs, so that a worker can tell a new one.
    atomic_bool open;                 // While set, workers may join the program below.
    atomic_int joined;
    atomic_bool closing, abandoned;
    const Op *ops;
    int op_count;
    const Step *step;

    const Kernel *kernels;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int worker_count;
    pthread_t workers[];
} Pool;

static void relax(unsigned *spins) {
    if (++*spins > SPINS_BEFORE_YIELDING) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void await_done(Pool *pool, int items) {
    for (unsigned spins = 0; atomic_load_explicit(&pool->done, memory_order_acquire) < items;) relax(&spins);
}

// Returns the program's number of items.
static int work(Pool *pool) {
    int first = 0;
    for (const Op *op = pool->ops; op < pool->ops + pool->op_count; op++) {
        const Kernel *kernel = &pool->kernels[op->kind];
        int end = first + kernel->items(op, pool->step);
        if (op->waits) await_done(pool, first);
        for (int item = atomic_load_explicit(&pool->claimed, memory_order_relaxed); item < end;)
            if (atomic_compare_exchange_weak(&pool->claimed, &item, item + 1)) {
                if (!atomic_load_explicit(&pool->abandoned, memory_order_relaxed))
                    kernel->run(op, pool->step, item - first);
                atomic_fetch_add_explicit(&pool->done, 1, memory_order_release);
                item = atomic_load_explicit(&pool->claimed, memory_order_relaxed);
            }
        first = end;
    }
    return first;
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static unsigned await_round(Pool *pool, unsigned seen) {
    int64_t deadline_ns = now_ns() + LINGER_NS;
    for (unsigned spins = 0; pool->round == seen && now_ns() < deadline_ns;) relax(&spins);
    if (pool->round == seen) {
        pthread_mutex_lock(&pool->mutex);
        while (pool->round == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
        pthread_mutex_unlock(&pool->mutex);
    }
    return pool->round;
}

static void start_round(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pool->round++;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *worker(void *argument) {
    Pool *pool = argument;
    for (unsigned seen = 0; seen = await_round(pool, seen), !pool->closing;) {
        pool->joined++;  // Before looking at `open`, so that pool_run cannot miss a worker that has seen it set.
        if (pool->open) work(pool);
        pool->joined--;
    }
    return NULL;
}

// The kernels for an instruction set, or NULL if this processor cannot run them.
EXPORT const Kernel *kernels_for(const char *name) {
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && strcmp(name, "avx512") == 0) return avx512_kernels;
    if (avx2 && strcmp(name, "avx2") == 0) return avx2_kernels;
#endif
    return strcmp(name, "portable") == 0 ? portable_kernels : NULL;
}

EXPORT void pool_close(Pool *pool) {
    pool->closing = true;
    start_round(pool);
    for (int index = 0; index < pool->worker_count; index++) pthread_join(pool->workers[index], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

// The thread that calls pool_run counts as one of `threads`. Returns NULL if the system refuses the others.
EXPORT Pool *pool_open(const Kernel *kernels, int threads) {
    Pool *pool;
    if (posix_memalign((void **)&pool, _Alignof(Pool), sizeof(Pool) + threads * sizeof(pthread_t))) return NULL;
    *pool = (Pool){.kernels = kernels};
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (pool->worker_count < threads - 1 &&
           pthread_create(&pool->workers[pool->worker_count], &attributes, worker, pool) == 0)
        pool->worker_count++;
    pthread_attr_destroy(&attributes);
    if (pool->worker_count == threads - 1) return pool;
    pool_close(pool);
    return NULL;
}

// From any thread. Every item from now on is skipped.
EXPORT void pool_abandon(Pool *pool) { pool->abandoned = true; }

// Returns whether the whole program ran.
EXPORT bool pool_run(Pool *pool, const Op *ops, int op_count, const Step *step) {
    pool->ops = ops;
    pool->op_count = op_count;
    pool->step = step;
    pool->claimed = 0;
    pool->done = 0;
    pool->open = true;
    start_round(pool);
    await_done(pool, work(pool));
    pool->open = false;
    for (unsigned spins = 0; pool->joined;) relax(&spins);
    return !pool->abandoned;
}
