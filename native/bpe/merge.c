/* Merge the adjacent pair of lowest rank, the leftmost among equals, until none has a rank.
 *
 * A token stays at the position of its first byte. A key is a pair's rank with a position in its
 * low bits, so that one minimum, which compilers vectorise, gives both. */
#include <stdlib.h>

#include "internal.h"

enum { FAN = 16 };

INLINE uint32_t least(const uint32_t keys[FAN]) {
    uint32_t best = UINT32_MAX;
#pragma GCC unroll 1
    for (int i = 0; i < FAN; i++) best = MIN(best, keys[i]);
    return best;
}

/* ---- Short jobs: look at every pair for every merge ---- */

/* Each merge waits for memory twice, first for its result and then for the ranks of its two new
 * pairs. So jobs advance side by side in lanes: all ask for what they need, and then all use it. */
enum { LANES = 16, SLOTS = 64, SHORT = SLOTS - 2, NO_KEY = NO_RANK * SLOTS };

typedef struct {
    /* The bytes are in slots 1 to size. Those on either side hold NO_TOKEN, which never merges. */
    uint32_t keys[SLOTS], ids[SLOTS];
    uint8_t next[SLOTS], previous[SLOTS];
    bpe_job *job;
    uint32_t best;
    struct {
        uint64_t key;
        uint32_t home, slot;
    } pairs[2];
} lane;

INLINE void lane_start(const bpe *tokenizer, lane *l, bpe_job *job) {
    const uint8_t *bytes = job->bytes;
    uint32_t size = job->size;
    l->job = job;
    for (int slot = 0; slot < SLOTS; slot++) {
        l->keys[slot] = NO_KEY;
        l->next[slot] = (uint8_t)(slot + 1);
        l->previous[slot] = (uint8_t)(slot - 1);
    }
    for (uint32_t slot = 1; slot < size; slot++) {
        l->ids[slot] = tokenizer->byte_tokens[bytes[slot - 1]];
        l->keys[slot] = tokenizer->byte_ranks[narrow_joint(bytes + slot)] * SLOTS + slot;
    }
    l->ids[size] = tokenizer->byte_tokens[bytes[size - 1]];
    l->ids[0] = l->ids[size + 1] = NO_TOKEN;
}

INLINE bool lane_choose(const bpe *tokenizer, lane *l) {
    uint32_t best = least(l->keys);
    for (uint32_t slot = FAN; slot < l->job->size; slot += FAN)
        best = MIN(best, least(l->keys + slot));
    l->best = best;
    if (best >= NO_KEY) return false;
    __builtin_prefetch(tokenizer->results + best / SLOTS);
    return true;
}

INLINE void lane_join(const bpe *tokenizer, lane *l) {
    uint32_t slot = l->best % SLOTS, before = l->previous[slot], after = l->next[l->next[slot]];
    uint32_t id = l->ids[slot] = tokenizer->results[l->best / SLOTS];
    l->keys[l->next[slot]] = NO_KEY;
    l->next[slot] = (uint8_t)after;
    l->previous[after] = (uint8_t)slot;
    uint32_t slots[2] = {before, slot}, others[2] = {l->ids[before], l->ids[after]};
    uint64_t keys[2] = {pair_key(others[0], id), pair_key(id, others[1])};
    for (int i = 0; i < 2; i++) { /* Any bucket will do for a pair that is in none. */
        uint32_t home =
            (uint32_t)pair_home(tokenizer, keys[i]) & -(uint32_t)(others[i] != NO_TOKEN);
        __builtin_prefetch(tokenizer->pairs + home);
        l->pairs[i].key = keys[i];
        l->pairs[i].home = home;
        l->pairs[i].slot = slots[i];
    }
}

INLINE void lane_rank(const bpe *tokenizer, lane *l) {
    for (int i = 0; i < 2; i++) {
        uint32_t slot = l->pairs[i].slot;
        l->keys[slot] = rank_from(tokenizer, l->pairs[i].key, l->pairs[i].home) * SLOTS + slot;
    }
}

INLINE void lane_finish(const lane *l) {
    uint32_t count = 0, size = l->job->size, *ids = l->job->ids;
    for (uint32_t slot = 1; slot <= size; slot = l->next[slot]) ids[count++] = l->ids[slot];
    l->job->count = count;
}

/* ---- Long jobs: a heap ---- */

enum { MAX_LEVELS = 8 };

/* A heap whose leaves stay in text order, and whose every node holds the least of its FAN children.
 * It has no stale entries, and merges that sweep along a run stay in the processor's cache. */
typedef struct {
    uint32_t *levels[MAX_LEVELS];
    int height;
} heap;

INLINE uint32_t heap_key(uint32_t rank, size_t at) { return rank * FAN + (uint32_t)(at % FAN); }

INLINE void heap_set(heap *h, size_t at, uint32_t rank) {
    for (int level = 0; level < h->height && h->levels[level][at] != heap_key(rank, at); level++) {
        h->levels[level][at] = heap_key(rank, at);
        at /= FAN;
        rank = least(h->levels[level] + at * FAN) / FAN;
    }
}

INLINE bool heap_build(heap *h, const bpe *tokenizer, const uint8_t *bytes, size_t size) {
    uint32_t *keys = malloc((size + size / (FAN - 1) + 2 * FAN * MAX_LEVELS) * sizeof *keys);
    if (!keys) return false;
    for (h->height = 0; size > 1; size = (size + FAN - 1) / FAN) {
        const uint32_t *below = h->height ? h->levels[h->height - 1] : NULL;
        h->levels[h->height++] = keys;
        for (size_t at = 0; at < size || at % FAN; at++) {
            uint32_t rank = NO_RANK;
            if (below && at < size) rank = least(below + at * FAN) / FAN;
            else if (at + 1 < size) rank = tokenizer->byte_ranks[narrow_joint(bytes + at + 1)];
            *keys++ = heap_key(rank, at);
        }
    }
    return true;
}

/* A token's id is also kept at its last byte, which with its size leads to both neighbours. */
INLINE bool merge_long(const bpe *tokenizer, bpe_job *job) {
    const uint8_t *bytes = job->bytes;
    uint32_t *ids = job->ids;
    size_t size = job->size;
    const bpe_strings *tokens = &tokenizer->tokens;
    heap h;
    if (!heap_build(&h, tokenizer, bytes, size)) return false;
    for (size_t at = 0; at < size; at++) ids[at] = tokenizer->byte_tokens[bytes[at]];
    for (uint32_t best; (best = least(h.levels[h.height - 1])) / FAN != NO_RANK;) {
        size_t at = best % FAN;
        for (int level = h.height - 2; level >= 0; level--)
            at = at * FAN + least(h.levels[level] + at * FAN) % FAN;
        uint32_t id = tokenizer->results[best / FAN];
        size_t after = at + string_size(tokens, id);
        heap_set(&h, at + string_size(tokens, ids[at]), NO_RANK);
        ids[at] = ids[after - 1] = id;
        if (at)
            heap_set(&h, at - string_size(tokens, ids[at - 1]),
                     pair_rank(tokenizer, ids[at - 1], id));
        heap_set(&h, at, after < size ? pair_rank(tokenizer, id, ids[after]) : NO_RANK);
    }
    free(h.levels[0]);
    uint32_t count = 0;
    for (size_t at = 0; at < size; at += string_size(tokens, ids[count++])) ids[count] = ids[at];
    job->count = count;
    return true;
}

/* ---- Both ---- */

INLINE bool merge(const bpe *tokenizer, bpe_job *const *jobs, size_t count) {
    lane storage[LANES], *lanes[LANES];
    for (size_t i = 0; i < LANES; i++) lanes[i] = storage + i;
    for (size_t started = 0, busy = 0; started < count || busy;) {
        while (started < count && busy < LANES) {
            bpe_job *job = jobs[started++];
            if (job->size <= SHORT) lane_start(tokenizer, lanes[busy++], job);
            else if (!merge_long(tokenizer, job)) return false;
        }
        for (size_t i = 0; i < busy;) {
            lane *l = lanes[i];
            if (lane_choose(tokenizer, l)) {
                i++;
                continue;
            }
            lane_finish(l);
            lanes[i] = lanes[--busy];
            lanes[busy] = l;
        }
        for (size_t i = 0; i < busy; i++) lane_join(tokenizer, lanes[i]);
        for (size_t i = 0; i < busy; i++) lane_rank(tokenizer, lanes[i]);
    }
    return true;
}

bool merge_portable(const bpe *tokenizer, bpe_job *const *jobs, size_t count) {
    return merge(tokenizer, jobs, count);
}

#ifdef AVX2
AVX2 bool merge_avx2(const bpe *tokenizer, bpe_job *const *jobs, size_t count) {
    return merge(tokenizer, jobs, count);
}
#endif
