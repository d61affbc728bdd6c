// Measures this machine's memory bandwidth and int8 peak: `machine THREADS BUFFER_BYTES PASSES SUSTAINED_MS`.
//   Prints:  bytes a second in the best pass, and sustained; operations a second (a multiply-add is two); and the name
//            of the instruction. "Sustained" is the best mean of the three fastest patterns, each run for SUSTAINED_MS.
//   Work:    threads claim chunks as an engine's do, so a slow core does not hold up a fast one.
//   Limit:   the figures are ceilings. Each loop does the least that any kernel could, on huge pages as weights are.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

// OPAQUE hides a value from the compiler, which would otherwise multiply once and reuse the product.
#if defined(__AVX2__)
#include <immintrin.h>
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))
#if defined(__AVX512VNNI__)
typedef __m512i Bytes, Sums;
#define INSTRUCTION "AVX-512 VNNI"
#define DOT(sums, a, b) _mm512_dpbusd_epi32(sums, a, b)
#elif defined(__AVX512BW__)
typedef __m512i Bytes, Sums;
#define INSTRUCTION "AVX-512 maddubs"
#define DOT(sums, a, b) _mm512_add_epi16(sums, _mm512_maddubs_epi16(a, b))
#elif defined(__AVXVNNI__)
typedef __m256i Bytes, Sums;
#define INSTRUCTION "AVX VNNI"
#define DOT(sums, a, b) _mm256_dpbusd_avx_epi32(sums, a, b)
#else  // Sums stay in 16 bits, as narrow weights allow for a while. Widening them would take a second multiply.
typedef __m256i Bytes, Sums;
#define INSTRUCTION "AVX2 maddubs"
#define DOT(sums, a, b) _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b))
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
typedef int8x16_t Bytes;
typedef int32x4_t Sums;
#define OPAQUE(value) __asm__ volatile("" : "+w"(value))
#define INSTRUCTION "NEON sdot"
#define DOT(sums, a, b) vdotq_s32(sums, a, b)
#else
typedef struct { int8_t at[256]; } Bytes;
typedef uint32_t Sums;
#define OPAQUE(value) __asm__ volatile("" : "+m"(value))
#define INSTRUCTION "plain C"
#define DOT(sums, a, b) plain_dot(sums, &(a), &(b))
static inline Sums plain_dot(Sums sums, const Bytes *a, const Bytes *b) {
    for (size_t index = 0; index < sizeof(Bytes); index++) sums += a->at[index] * b->at[index];
    return sums;
}
#endif

enum {
    LINE_BYTES = 64,
    HUGE_PAGE_BYTES = 2 << 20,
    MAX_STREAMS = 16,
    CHUNK_BYTES = MAX_STREAMS * 2053 * LINE_BYTES,  // A power of two would put all streams in one cache set.
    CHAINS = 12,  // Independent sums: enough to hide the latency, and few enough for 16 registers.
    CHUNK_PRODUCTS = CHAINS << 20,
    PRODUCT_CHUNKS_PER_THREAD = 64,
    SUSTAINED_PATTERNS = 3,
};

typedef struct {
    size_t streams, ahead_bytes;  // With no distance ahead, prefetching is left to the processor.
    int bypasses_caches;
    double bytes_per_s;  // Of its best pass.
} Pattern;

#define PATTERNS_OF(streams) {streams, 0}, {streams, 512}, {streams, 2048}, {streams, 8192}, {streams, 1024, 1}
static Pattern patterns[] = {PATTERNS_OF(1), PATTERNS_OF(2), PATTERNS_OF(4), PATTERNS_OF(8), PATTERNS_OF(MAX_STREAMS)};
enum { PATTERNS = sizeof patterns / sizeof *patterns };

typedef void Task(size_t chunk, Pattern pattern);

static size_t threads, buffer_chunks, passes;
static char *buffer;
static atomic_size_t next_chunk, arrivals;
static double sustained_s, sustained_bytes_per_s, best_operations_per_s;

static void fill(size_t chunk, Pattern unused) {
    memset(buffer + chunk * CHUNK_BYTES, (int)chunk | 1, CHUNK_BYTES);  // Untouched pages are all one page of zeros.
}

// One load brings in a whole line, and leaves the processor the most room to run ahead.
static inline __attribute__((always_inline)) void read_streams(const char *start, size_t streams, Pattern pattern) {
    size_t stream_bytes = CHUNK_BYTES / streams;
    for (size_t offset = 0; offset < stream_bytes; offset += LINE_BYTES) {
#pragma GCC unroll 16
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = start + stream * stream_bytes + offset;
            if (pattern.bypasses_caches) __builtin_prefetch(line + pattern.ahead_bytes, 0, 0);
            else if (pattern.ahead_bytes) __builtin_prefetch(line + pattern.ahead_bytes);
            (void)*(const volatile char *)line;
        }
    }
}

static void read_chunk(size_t chunk, Pattern pattern) {
    const char *start = buffer + chunk % buffer_chunks * CHUNK_BYTES;
    switch (pattern.streams) {  // Constants, so that the inner loop unrolls.
        case 1: read_streams(start, 1, pattern); break;
        case 2: read_streams(start, 2, pattern); break;
        case 4: read_streams(start, 4, pattern); break;
        case 8: read_streams(start, 8, pattern); break;
        default: read_streams(start, MAX_STREAMS, pattern);
    }
}

#define EACH_CHAIN(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)
#define DECLARE(chain) Sums sums##chain = {0};
#define ADVANCE(chain) OPAQUE(a); sums##chain = DOT(sums##chain, a, b); OPAQUE(sums##chain);

static void multiply(size_t chunk, Pattern unused) {
    Bytes a = {3}, b = {5};
    OPAQUE(b);
    EACH_CHAIN(DECLARE)
    for (size_t turn = 0; turn < CHUNK_PRODUCTS / CHAINS / sizeof(Bytes); turn++) {
        EACH_CHAIN(ADVANCE)
    }
}

static void meet(void) {
    size_t everyone = (atomic_fetch_add(&arrivals, 1) / threads + 1) * threads;
    while (atomic_load(&arrivals) < everyone) sched_yield();
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// Every thread calls this. Only the leader's result is valid, because no thread starts before the leader's clock does.
static double chunks_per_s(int is_leader, Task *task, size_t chunks, Pattern pattern) {
    if (is_leader) atomic_store(&next_chunk, 0);
    double began_s = now_s();
    meet();
    for (size_t chunk; (chunk = atomic_fetch_add(&next_chunk, 1)) < chunks;) task(chunk, pattern);
    meet();
    return chunks / (now_s() - began_s);
}

static int faster_first(const void *first, const void *second) {
    double gap = ((const Pattern *)second)->bytes_per_s - ((const Pattern *)first)->bytes_per_s;
    return (gap > 0) - (gap < 0);
}

static void *work(void *leader) {
    int is_leader = leader != NULL;
    double rates[PATTERNS] = {0};
    chunks_per_s(is_leader, fill, buffer_chunks, (Pattern){0});
    for (size_t pass = 0; pass < passes; pass++) {
        for (size_t index = 0; index < PATTERNS; index++) {
            double rate = CHUNK_BYTES * chunks_per_s(is_leader, read_chunk, buffer_chunks, patterns[index]);
            if (rate > rates[index]) rates[index] = rate;
            if (patterns[index].ahead_bytes) continue;  // Multiply only now and then.
            size_t products = PRODUCT_CHUNKS_PER_THREAD * threads;
            rate = 2.0 * CHUNK_PRODUCTS * chunks_per_s(is_leader, multiply, products, (Pattern){0});
            if (is_leader && rate > best_operations_per_s) best_operations_per_s = rate;
        }
    }
    meet();
    if (is_leader) {
        for (size_t index = 0; index < PATTERNS; index++) patterns[index].bytes_per_s = rates[index];
        qsort(patterns, PATTERNS, sizeof *patterns, faster_first);
    }
    meet();
    size_t chunks = sustained_s * patterns[0].bytes_per_s / CHUNK_BYTES;
    for (size_t index = 0; index < SUSTAINED_PATTERNS && sustained_s > 0; index++) {
        double rate = CHUNK_BYTES * chunks_per_s(is_leader, read_chunk, buffer_chunks + chunks, patterns[index]);
        if (is_leader && rate > sustained_bytes_per_s) sustained_bytes_per_s = rate;
    }
    return NULL;
}

static int fail(const char *reason) {
    fprintf(stderr, "%s\n", reason);
    return 1;
}

int main(int count, char **arguments) {
    if (count != 5) return fail("usage: machine THREADS BUFFER_BYTES PASSES SUSTAINED_MS");
    threads = strtoull(arguments[1], NULL, 10);
    buffer_chunks = strtoull(arguments[2], NULL, 10) / CHUNK_BYTES;
    passes = strtoull(arguments[3], NULL, 10);
    sustained_s = strtod(arguments[4], NULL) / 1000;
    if (!threads || !buffer_chunks || !passes) return fail("too few threads, bytes or passes");

    size_t nbytes = (buffer_chunks + 1) * CHUNK_BYTES;  // Prefetches reach past the last chunk.
    if (posix_memalign((void **)&buffer, HUGE_PAGE_BYTES, nbytes)) return fail("no memory for the buffer");
#ifdef MADV_HUGEPAGE
    madvise(buffer, nbytes, MADV_HUGEPAGE);
#endif
    for (size_t started = 1; started < threads; started++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, work, NULL)) return fail("could not start a thread");
    }
    work(&threads);
    printf("%.0f %.0f %.0f %s\n", patterns[0].bytes_per_s, sustained_bytes_per_s, best_operations_per_s, INSTRUCTION);
    return 0;
}
