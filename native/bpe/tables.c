/* Making a tokenizer: its look-up tables, its empty cache, and the code that suits the processor.
 */
#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "cache.h"

enum { HUGE_PAGE = 2 << 20 };

/* Zeroed memory that costs nothing until it is touched. These tables are read at random, and huge
 * pages spare them most of their page faults and misses in the TLB. */
static void *map(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}

static size_t cache_size(const struct cache *cache) {
    return cache->line_count * sizeof(line) + (cache->shelf_count + 1) * sizeof(shelf);
}

static bool make_cache(bpe *t, size_t cap) {
    struct cache *cache = t->cache = calloc(1, sizeof *cache);
    if (!cache) return false;
    cache->hash_shift = __builtin_clzll(cap / 2 / sizeof(line)) + 1;
    cache->line_count = (size_t)1 << (64 - cache->hash_shift);
    cache->shelf_count = (cap - cache->line_count * sizeof(line)) / sizeof(shelf) - 1;
    if (!(cache->lines = map(cache_size(cache)))) return false;
    cache->shelves = (shelf *)(cache->lines + cache->line_count);
    /* The first page of text would touch every page of lines. Reading one before writing it would
     * fault twice, and threads would wait for each other to do so. */
    memset(cache->lines, 0, MIN(cache->line_count * sizeof(line), 8 * HUGE_PAGE));
    return true;
}

/* ---- Tokens by their bytes ---- */

/* The slot that has the token, or the free one where it would go. `tag` is what goes above the id.
 */
INLINE uint32_t *spelling_slot(const bpe *t, const uint8_t *bytes, size_t size, uint32_t *tag) {
    uint64_t hash = hash_bytes(bytes, size);
    *tag = (uint32_t)hash << ID_BITS;
    for (size_t at = scale(hash, t->spelling_slots);;
         at = at + 1 < t->spelling_slots ? at + 1 : 0) {
        uint32_t *slot = t->spellings + at, id = *slot ^ *tag;
        if (*slot == UINT32_MAX) return slot;
        if (id < NO_TOKEN && string_size(&t->tokens, id) == size &&
            !memcmp(string_bytes(&t->tokens, id), bytes, size))
            return slot;
    }
}

static uint32_t find_token(const bpe *t, const uint8_t *bytes, size_t size) {
    uint32_t tag;
    return *spelling_slot(t, bytes, size, &tag) & NO_TOKEN;
}

/* A slot, an offset and the bytes are three waits for memory, which the jobs share. */
void find_tokens(const bpe *t, bpe_job *const *jobs, size_t count) {
    const uint32_t *ahead[MAX_PENDING];
    for (size_t i = 0; i < count; i++) {
        uint64_t hash = hash_bytes(jobs[i]->bytes, jobs[i]->size);
        __builtin_prefetch(ahead[i] = t->spellings + scale(hash, t->spelling_slots));
    }
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(ahead[i] =
                               t->tokens.offsets + MIN(*ahead[i] & NO_TOKEN, t->tokens.count));
    for (size_t i = 0; i < count; i++) __builtin_prefetch(t->tokens.bytes + *ahead[i]);
    for (size_t i = 0; i < count; i++)
        jobs[i]->count = (*jobs[i]->ids = find_token(t, jobs[i]->bytes, jobs[i]->size)) != NO_TOKEN;
}

static bool index_tokens(bpe *t, const uint8_t *ordinary) {
    t->spelling_slots = 3 * (size_t)t->tokens.count + 1;
    if (!(t->spellings = malloc(t->spelling_slots * sizeof *t->spellings))) return false;
    memset(t->spellings, 0xff, t->spelling_slots * sizeof *t->spellings);
    for (uint32_t id = 0, tag; id < t->tokens.count; id++) {
        if (!ordinary[id]) continue;
        uint32_t *slot =
            spelling_slot(t, string_bytes(&t->tokens, id), string_size(&t->tokens, id), &tag);
        *slot = tag | id;
    }
    t->has_every_byte = true;
    for (int byte = 0; byte < 256; byte++) {
        t->byte_tokens[byte] = find_token(t, &(uint8_t){(uint8_t)byte}, 1);
        t->has_every_byte &= t->byte_tokens[byte] != NO_TOKEN;
    }
    return true;
}

/* ---- Merges ---- */

static void set_bit(uint8_t *bits, size_t index) { bits[index / 8] |= (uint8_t)(1 << index % 8); }

static void add_merge(bpe *t, const uint32_t merge[3], uint32_t rank) {
    uint32_t left = merge[0], right = merge[1], result = merge[2];
    if (pair_rank(t, left, right) != NO_RANK) return;
    t->results[rank] = result;
    uint64_t key = pair_key(left, right), *entries = t->pairs->entries;
    size_t at = pair_home(t, key) * BUCKET;
    while (entries[at] != UINT64_MAX) at = (at + 1) % (t->pair_buckets * BUCKET);
    entries[at] = key | rank;

    size_t before = string_size(&t->tokens, left), after = string_size(&t->tokens, right);
    const uint8_t *joint = string_bytes(&t->tokens, result) + before;
    if (before + after == 2) t->byte_ranks[narrow_joint(joint)] = rank;
    if (before >= 3 && after >= 3) set_bit(t->wide_joints, wide_joint(joint));
    else set_bit(t->narrow_joints, narrow_joint(joint));
}

static bool index_merges(bpe *t, const uint32_t *merges, size_t count, bool ranked) {
    t->pair_buckets = count * 2 / 3 + 1; /* One bucket in fifteen is then full. */
    t->pairs = map(t->pair_buckets * sizeof *t->pairs);
    t->results = malloc(((ranked ? t->tokens.count : count) + 1) * sizeof *t->results);
    if (!t->pairs || !t->results) return false;
    memset(t->pairs, 0xff, t->pair_buckets * sizeof *t->pairs);
    for (size_t pair = 0; pair < 256 * 256; pair++) t->byte_ranks[pair] = NO_RANK;
    for (size_t i = 0; i < count; i++)
        add_merge(t, merges + 3 * i, ranked ? merges[3 * i + 2] : (uint32_t)i);
    return true;
}

/* A rank file lists no merges. They are all the ways to cut a token into two others. */
static bool derive_merges(bpe *t, const uint8_t *ordinary) {
    uint32_t *merges =
        malloc(((size_t)t->tokens.offsets[t->tokens.count] + 1) * 3 * sizeof *merges);
    if (!merges) return false;
    size_t count = 0;
    for (uint32_t id = 0; id < t->tokens.count; id++) {
        const uint8_t *bytes = string_bytes(&t->tokens, id);
        for (size_t cut = 1, size = string_size(&t->tokens, id); ordinary[id] && cut < size;
             cut++) {
            uint32_t *merge = merges + 3 * count;
            merge[2] = id;
            count += (merge[0] = find_token(t, bytes, cut)) != NO_TOKEN &&
                     (merge[1] = find_token(t, bytes + cut, size - cut)) != NO_TOKEN;
        }
    }
    bool done = index_merges(t, merges, count, true);
    free(merges);
    return done;
}

/* ---- The tokenizer ---- */

bpe *bpe_new(const bpe_spec *spec) {
    bpe *t = calloc(1, sizeof *t);
    if (!t) return NULL;
    t->rules = spec->rules;
    t->tokens = spec->tokens;
    t->whole_pieces = spec->whole_pieces;
    t->scan = scan_portable;
    t->merge = merge_portable;
#ifdef AVX2
    if (!spec->portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
        t->scan = scan_avx2;
        t->merge = merge_avx2;
    }
#endif
    if (make_cache(t, spec->cache_bytes) && index_tokens(t, spec->ordinary) &&
        (spec->ranked ? derive_merges(t, spec->ordinary)
                      : index_merges(t, spec->merges, spec->merge_count, false)))
        return t;
    bpe_free(t);
    return NULL;
}

void bpe_free(bpe *t) {
    if (t->cache && t->cache->lines) munmap(t->cache->lines, cache_size(t->cache));
    free(t->cache);
    if (t->pairs) munmap(t->pairs, t->pair_buckets * sizeof *t->pairs);
    free(t->results);
    free(t->spellings);
    free(t);
}

const char *bpe_instructions(const bpe *t) {
    return t->scan == scan_portable ? "portable" : "avx2";
}
