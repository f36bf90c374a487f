/* The cache from bytes to their tokens: fixed in size, and shared by every thread.
 *
 * An entry is half a cache line, with up to 15 bytes and 3 tokens in it. For anything larger it
 * points to a shelf, and shelves are reused in turn. One or the other has all the bytes, and a hit
 * compares them, so a hash only ever says where to look.
 *
 * Nobody waits. A writer makes a version odd while it works, or gives up if it already is. A reader
 * copies, and calls it a miss unless the version was even and has not moved. */
#ifndef BPE_CACHE_H
#define BPE_CACHE_H

#include <stdatomic.h>

#include "internal.h"

/* A hit writes HIT_IDS ids however few it has, which saves a branch. */
enum { KEY_BYTES = 15, ENTRY_TOKENS = 3, HIT_IDS = 4, SHELF_BYTES = 250 };

/* A head is a version above a count of tokens. */
enum { COUNT_MASK = 0xff, WRITING = 0x100 };

/* With `whole_pieces`, the same bytes may have other tokens as a fragment than as a piece. */
typedef enum { PIECE = 0, FRAGMENT = 0x20 } cache_kind;

/* The bytes and then zeros, or else their hash. The last byte has their number and the kind. */
typedef uint64_t cache_key __attribute__((vector_size(16)));

typedef struct {
    cache_key key;
    uint32_t tokens[ENTRY_TOKENS]; /* With a count of 0, the first is the index of a shelf. */
    _Atomic uint32_t head;
} entry;

typedef struct {
    entry ways[2];
} line;

typedef struct {
    _Atomic uint32_t head;
    uint8_t size, kind;
    uint8_t content[SHELF_BYTES]; /* The bytes, then the tokens. */
} shelf;

_Static_assert(sizeof(line) == 64 && sizeof(shelf) == 256, "these must not straddle cache lines");

struct cache {
    line *lines;
    shelf *shelves;
    size_t line_count, shelf_count; /* The first is a power of two, */
    int hash_shift;                 /* and this leaves as many hashes. */
    uint8_t apart[64];              /* Threads read the above all the time, and write the next. */
    _Atomic size_t shelves_used;
};

/* ---- Versions ---- */

INLINE uint32_t begin_read(_Atomic uint32_t *head) {
    return atomic_load_explicit(head, memory_order_acquire) & ~(uint32_t)WRITING;
}

INLINE bool end_read(_Atomic uint32_t *head, uint32_t seen) {
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(head, memory_order_relaxed) == seen;
}

INLINE bool begin_write(_Atomic uint32_t *head) {
    bool taken = atomic_fetch_or_explicit(head, WRITING, memory_order_acquire) & WRITING;
    atomic_thread_fence(memory_order_release);
    return !taken;
}

INLINE void end_write(_Atomic uint32_t *head, uint32_t count) {
    uint32_t version = atomic_load_explicit(head, memory_order_relaxed) & ~(uint32_t)COUNT_MASK;
    atomic_store_explicit(head, version + WRITING + count, memory_order_release);
}

/* ---- Entries ---- */

/* 16 bytes must be readable. More than KEY_BYTES get a key that no entry has. */
INLINE cache_key short_key(const uint8_t *bytes, size_t size) {
    // clang-format off
#define ONES(n) ((1ULL << 8 * (n)) - 1)
#define LOW(n) {{ONES(n), 0}, {0, n##ULL << 56}}
#define HIGH(n) {{UINT64_MAX, ONES(n % 8)}, {0, n##ULL << 56}}
    static const struct { cache_key keep, size; } by_size[] = {
        LOW(0), LOW(1), LOW(2), LOW(3), LOW(4), LOW(5), LOW(6), LOW(7),
        HIGH(8), HIGH(9), HIGH(10), HIGH(11), HIGH(12), HIGH(13), HIGH(14), HIGH(15), HIGH(16)};
    // clang-format on
    cache_key key;
    memcpy(&key, bytes, sizeof key);
    size = MIN(size, KEY_BYTES + 1);
    return (key & by_size[size].keep) | by_size[size].size;
}

INLINE line *home_line(line *lines, int hash_shift, cache_key key) {
    return lines + ((key[0] ^ key[1]) * 0x9e3779b97f4a7c15 >> hash_shift);
}

/* The only way that can have the key. Half of it is enough to choose by, with no branch. */
INLINE entry *way_for(line *home, cache_key key) {
    return home->ways + (home->ways[1].key[0] == key[0]);
}

/* Whether the entry has the key. If so, `ids` and `count` are what it holds. */
INLINE bool read_entry(entry *e, cache_key key, uint32_t *ids, uint32_t *count) {
    uint32_t head = begin_read(&e->head);
    uint64_t difference = (e->key[0] ^ key[0]) | (e->key[1] ^ key[1]);
    memcpy(ids, (const uint8_t *)e + offsetof(entry, tokens), HIT_IDS * sizeof *ids);
    *count = head & COUNT_MASK;
    return LIKELY(!difference) && LIKELY(end_read(&e->head, head));
}

/* The two ways take turns, so a new key replaces the older one. */
INLINE void write_entry(line *home, cache_key key, const uint32_t *ids, uint32_t count) {
    entry *e = way_for(home, key);
    uint32_t first = begin_read(&home->ways[0].head), second = begin_read(&home->ways[1].head);
    if (e->key[0] != key[0]) e = home->ways + (first / WRITING > second / WRITING);
    if (!begin_write(&e->head)) return;
    e->key = key;
    memcpy(e->tokens, ids, sizeof e->tokens);
    end_write(&e->head, count);
}

/* ---- Shelves ---- */

INLINE bool fits_shelf(size_t size, size_t count) {
    return size + count * sizeof(uint32_t) <= SHELF_BYTES;
}

/* Of at least 4. For so few, a call to memcmp would cost more than the comparison. */
INLINE bool same_bytes(const uint8_t *a, const uint8_t *b, size_t size) {
    if (size < 8) return !((load32(a) ^ load32(b)) | (load32(a + size - 4) ^ load32(b + size - 4)));
    uint64_t difference = load64(a + size - 8) ^ load64(b + size - 8);
    for (size_t at = 0; at + 8 < size; at += 8) difference |= load64(a + at) ^ load64(b + at);
    return !difference;
}

INLINE uint32_t read_shelf(shelf *s, const bpe_job *job, cache_kind kind) {
    uint32_t head = begin_read(&s->head), count = head & COUNT_MASK, size = job->size;
    /* A writer may be at work, so the count is not yet known to belong to these bytes. */
    if (s->size != size || s->kind != kind || count > size || !fits_shelf(size, count)) return 0;
    if (!same_bytes(s->content, job->bytes, size)) return 0;
    for (uint32_t at = 0; at < count; at += HIT_IDS) /* A spare shelf ends the cache. */
        memcpy(job->ids + at, (const uint8_t *)s + offsetof(shelf, content) + size + at * 4,
               HIT_IDS * 4);
    return end_read(&s->head, head) ? count : 0;
}

INLINE void write_shelf(shelf *s, const bpe_job *job, cache_kind kind) {
    if (!begin_write(&s->head)) return;
    s->size = (uint8_t)job->size;
    s->kind = (uint8_t)kind;
    memcpy(s->content, job->bytes, job->size);
    memcpy(s->content + job->size, job->ids, job->count * sizeof *job->ids);
    end_write(&s->head, job->count);
}

/* ---- Either ---- */

/* A job with its place in the cache. Its `ids` have room for HIT_IDS more than its bytes. */
typedef struct {
    bpe_job job;
    cache_key key;
    line *home;
    cache_kind kind;
} query;

/* Finds the place, and asks for its memory. `end` is where the readable bytes end. */
INLINE void locate(struct cache *cache, query *q, const uint8_t *end, cache_kind kind) {
    const uint8_t *bytes = q->job.bytes;
    size_t size = q->job.size;
    uint8_t padded[16] = {0};
    if (size > KEY_BYTES)
        q->key = (cache_key){hash_bytes(bytes, MIN(size, SHELF_BYTES)), 0x1fULL << 56};
    else q->key = short_key(LIKELY(end - bytes >= 16) ? bytes : memcpy(padded, bytes, size), size);
    q->key |= (cache_key){0, (uint64_t)kind << 56};
    q->kind = kind;
    __builtin_prefetch(q->home = home_line(cache->lines, cache->hash_shift, q->key));
}

INLINE bool recall(struct cache *cache, query *q) {
    bpe_job *job = &q->job;
    if (!read_entry(way_for(q->home, q->key), q->key, job->ids, &job->count)) job->count = 0;
    else if (!job->count) job->count = read_shelf(cache->shelves + *job->ids, job, q->kind);
    return job->count;
}

INLINE bool fits_entry(const bpe_job *job) {
    return job->size <= KEY_BYTES && job->count <= ENTRY_TOKENS;
}

/* Many at once, since each turn at `shelves_used` takes its line away from the other threads. */
INLINE void remember(struct cache *cache, const query *const *queries, size_t count) {
    size_t needed = 0;
    for (size_t i = 0; i < count; i++) {
        const bpe_job *job = &queries[i]->job;
        __builtin_prefetch(queries[i]->home, 1);
        needed += !fits_entry(job) && fits_shelf(job->size, job->count);
    }
    size_t turn = 0;
    if (needed)
        turn = atomic_fetch_add_explicit(&cache->shelves_used, needed, memory_order_relaxed) %
               cache->shelf_count;
    for (size_t at = turn; at < MIN(turn + needed, cache->shelf_count); at++) {
        __builtin_prefetch(cache->shelves + at, 1);
        __builtin_prefetch((const uint8_t *)(cache->shelves + at) + sizeof(line), 1);
    }
    for (size_t i = 0; i < count; i++) {
        const query *q = queries[i];
        if (fits_entry(&q->job)) {
            write_entry(q->home, q->key, q->job.ids, q->job.count);
        } else if (fits_shelf(q->job.size, q->job.count)) {
            write_shelf(cache->shelves + turn, &q->job, q->kind);
            write_entry(q->home, q->key, (uint32_t[ENTRY_TOKENS]){(uint32_t)turn}, 0);
            if (++turn == cache->shelf_count) turn = 0;
        }
    }
}

#endif
