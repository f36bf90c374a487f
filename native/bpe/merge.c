/* Merge the adjacent pair of lowest rank, the leftmost among equals, until none has a rank.
 *
 * A token stays at the position of its first byte. A key is a pair's rank with a position in its
 * low bits, so that one minimum, which compilers vectorise, gives both. */
#include <stdlib.h>

#include "internal.h"

enum { SHORT = 64, FAN = 16, MAX_LEVELS = 8, NO_KEY = NO_RANK * SHORT };

INLINE uint32_t least(const uint32_t keys[FAN]) {
    uint32_t best = UINT32_MAX;
#pragma GCC unroll 1
    for (int i = 0; i < FAN; i++) best = MIN(best, keys[i]);
    return best;
}

INLINE uint32_t first_rank(const bpe *tokenizer, const uint8_t *bytes, size_t at, size_t size) {
    return at + 1 < size ? tokenizer->byte_ranks[bytes[at] << 8 | bytes[at + 1]] : NO_RANK;
}

/* Looks at every pair for every merge, which beats any structure while they fit a few vectors. */
INLINE size_t merge_short(const bpe *tokenizer, const uint8_t *bytes, uint32_t size, uint32_t *ids) {
    uint32_t keys[SHORT];
    uint8_t next[SHORT], previous[SHORT + 1];
    for (int i = 0; i < SHORT; i++) keys[i] = NO_KEY;
    for (uint32_t at = 0; at < size; at++) {
        ids[at] = tokenizer->byte_tokens[bytes[at]];
        keys[at] = first_rank(tokenizer, bytes, at, size) * SHORT + at;
        next[at] = (uint8_t)(at + 1);
        previous[at + 1] = (uint8_t)at;
    }
    for (;;) {
        uint32_t best = least(keys);
        for (uint32_t at = FAN; at < size; at += FAN) best = MIN(best, least(keys + at));
        if (best >= NO_KEY) break;
        uint32_t at = best % SHORT, after = next[next[at]];
        uint32_t id = ids[at] = tokenizer->results[best / SHORT];
        keys[next[at]] = NO_KEY;
        next[at] = (uint8_t)after;
        previous[after] = (uint8_t)at;
        keys[at] = after < size ? pair_rank(tokenizer, id, ids[after]) * SHORT + at : NO_KEY;
        if (at) keys[previous[at]] = pair_rank(tokenizer, ids[previous[at]], id) * SHORT + previous[at];
    }
    size_t count = 0;
    for (uint32_t at = 0; at < size; at = next[at]) ids[count++] = ids[at];
    return count;
}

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
            uint32_t rank = at >= size ? NO_RANK
                            : below    ? least(below + at * FAN) / FAN
                                       : first_rank(tokenizer, bytes, at, size);
            *keys++ = heap_key(rank, at);
        }
    }
    return true;
}

/* A token's id is also kept at its last byte, which with its size leads to both neighbours. */
INLINE size_t merge_long(const bpe *tokenizer, const uint8_t *bytes, size_t size, uint32_t *ids) {
    const bpe_strings *tokens = &tokenizer->tokens;
    heap h;
    if (!heap_build(&h, tokenizer, bytes, size)) return 0;
    for (size_t at = 0; at < size; at++) ids[at] = tokenizer->byte_tokens[bytes[at]];
    for (uint32_t best; (best = least(h.levels[h.height - 1])) / FAN != NO_RANK;) {
        size_t at = best % FAN;
        for (int level = h.height - 2; level >= 0; level--)
            at = at * FAN + least(h.levels[level] + at * FAN) % FAN;
        uint32_t id = tokenizer->results[best / FAN];
        size_t after = at + string_size(tokens, id);
        heap_set(&h, at + string_size(tokens, ids[at]), NO_RANK);
        ids[at] = ids[after - 1] = id;
        if (at) heap_set(&h, at - string_size(tokens, ids[at - 1]), pair_rank(tokenizer, ids[at - 1], id));
        heap_set(&h, at, after < size ? pair_rank(tokenizer, id, ids[after]) : NO_RANK);
    }
    free(h.levels[0]);
    size_t count = 0;
    for (size_t at = 0; at < size; at += string_size(tokens, ids[count++])) ids[count] = ids[at];
    return count;
}

INLINE size_t merge(const bpe *tokenizer, const uint8_t *bytes, size_t size, uint32_t *ids) {
    if (size > SHORT) return merge_long(tokenizer, bytes, size, ids);
    return merge_short(tokenizer, bytes, (uint32_t)size, ids);
}

size_t merge_portable(const bpe *tokenizer, const uint8_t *bytes, size_t size, uint32_t *ids) {
    return merge(tokenizer, bytes, size, ids);
}

#ifdef AVX2
AVX2 size_t merge_avx2(const bpe *tokenizer, const uint8_t *bytes, size_t size, uint32_t *ids) {
    return merge(tokenizer, bytes, size, ids);
}
#endif
