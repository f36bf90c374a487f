/* What the kernel's files share. */
#ifndef BPE_INTERNAL_H
#define BPE_INTERNAL_H

#include <string.h>

#include "bpe.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs GCC or Clang, and a little-endian processor."
#endif

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#endif

enum { ID_BITS = 21, RANK_BITS = 22, NO_TOKEN = BPE_MAX_TOKENS, NO_RANK = BPE_MAX_MERGES };

/* ---- Bytes ---- */

INLINE uint64_t load64(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

INLINE uint32_t load32(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

INLINE uint64_t mix(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)(a ^ 0x9e3779b97f4a7c15) * (b ^ 0xd6e8feb86659fd93);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Of at least one byte. It reads none beyond them. */
INLINE uint64_t hash_bytes(const uint8_t *bytes, size_t size) {
    if (size < 4)
        return mix((uint64_t)bytes[0] << 16 | (uint64_t)bytes[size / 2] << 8 | bytes[size - 1],
                   size);
    if (size < 8) return mix((uint64_t)load32(bytes) << 32 | load32(bytes + size - 4), size);
    uint64_t hash = size;
    for (size_t at = 0; at + 8 < size; at += 8) hash = mix(load64(bytes + at), hash);
    return mix(load64(bytes + size - 8), hash);
}

/* A hash as an index below `count`, which need not be a power of two. */
INLINE size_t scale(uint64_t hash, size_t count) {
    return (size_t)((__uint128_t)hash * count >> 64);
}

INLINE size_t string_size(const bpe_strings *strings, size_t index) {
    return strings->offsets[index + 1] - strings->offsets[index];
}

INLINE const uint8_t *string_bytes(const bpe_strings *strings, size_t index) {
    return strings->bytes + strings->offsets[index];
}

typedef struct {
    uint32_t code, width;
} code_point;

/* The character at `at`, which is before `end`. A byte that starts none is U+FFFD. */
INLINE code_point read_utf8(const uint8_t *at, const uint8_t *end) {
    if (LIKELY(*at < 0x80)) return (code_point){*at, 1};
    uint32_t word = 0, code;
    if (LIKELY(end - at >= 4)) word = load32(at);
    else memcpy(&word, at, (size_t)(end - at));
    if ((word & 0xc0c0f0) == 0x8080e0) {
        code = (word & 0xf) << 12 | (word & 0x3f00) >> 2 | (word >> 16 & 0x3f);
        if (code >= 0x800 && code >> 11 != 0xd800 >> 11) return (code_point){code, 3};
    } else if ((word & 0xc0e0) == 0x80c0) {
        code = (word & 0x1f) << 6 | (word >> 8 & 0x3f);
        if (code >= 0x80) return (code_point){code, 2};
    } else if ((word & 0xc0c0c0f8) == 0x808080f0) {
        code = (word & 7) << 18 | (word & 0x3f00) << 4 | (word >> 10 & 0xfc0) | (word >> 24 & 0x3f);
        if (code >= 0x10000 && code < 0x110000) return (code_point){code, 4};
    }
    return (code_point){0xfffd, 1};
}

/* ---- scan.c and scan_avx2.c: where pieces end ---- */

enum { BATCH = 512, BATCH_ROOM = BATCH + 64 + 8, MAX_SPAN = 8 * BPE_MAX_PIECE };

/* Writes the ends of up to about BATCH pieces, and returns how many. It stops after any that ends
 * beyond MAX_SPAN. An end that does not fit is UINT32_MAX, which makes too long a piece anyway. */
typedef size_t scanner(const bpe_rules *rules, const uint8_t *text, size_t size,
                       uint32_t ends[BATCH_ROOM]);
scanner scan_portable, scan_avx2;

uint32_t piece_end(const bpe_rules *rules, const uint8_t *text, uint32_t start, size_t size);

INLINE bool batch_goes_on(size_t count, size_t at, size_t size) {
    return count < BATCH && at < MIN(size, MAX_SPAN);
}

/* The size of the 's, 't, 'm, 'd, 're, 've or 'll at `at`, or 0. */
INLINE size_t contraction(const bpe_rules *rules, const uint8_t *at, const uint8_t *end) {
    if (end - at < 2 || *at != '\'') return 0;
    int fold = rules->family == BPE_GPT2 ? 0 : 0x20, first = at[1] | fold;
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return 2;
    if (end - at < 3) return 0;
    if (fold && rules->long_s && at[1] == 0xc5 && at[2] == 0xbf) return 3;
    int second = at[2] | fold;
    return (first == 'l' ? second == 'l' : (first == 'r' || first == 'v') && second == 'e') ? 3 : 0;
}

/* ---- merge.c: from bytes to tokens ---- */

/* Some bytes whose tokens are wanted. */
typedef struct {
    const uint8_t *bytes;
    uint32_t *ids; /* With room for a token for each byte. */
    uint32_t size;
    uint32_t count; /* Of tokens: 0 until they are known. */
} bpe_job;

/* Does all the jobs, or returns false for want of memory. */
typedef bool merger(const bpe *tokenizer, bpe_job *const *jobs, size_t count);
merger merge_portable, merge_avx2;

/* ---- tables.c: the vocabulary, arranged for look-up ---- */

enum { MAX_PENDING = 64, BUCKET = 4, JOINT_BITS = 1 << 20 };

typedef struct {
    uint64_t entries[BUCKET]; /* left, right and rank; all ones if free */
} pair_bucket;

struct bpe {
    bpe_rules rules;
    bpe_strings tokens;
    bool whole_pieces, has_every_byte;
    scanner *scan;
    merger *merge;

    struct cache *cache;

    pair_bucket *pairs;
    size_t pair_buckets;
    uint32_t *results;   /* By rank. */
    uint32_t *spellings; /* Ordinary tokens by their bytes: an id under 11 bits of the hash. */
    size_t spelling_slots;

    uint32_t byte_tokens[256];
    uint32_t byte_ranks[256 * 256]; /* Every merge starts with these, so they skip the hash. */

    /* Where a merge can join its two sides. See can_join. */
    uint8_t narrow_joints[256 * 256 / 8], wide_joints[JOINT_BITS / 8];
};

/* Finishes those of up to MAX_PENDING jobs that spell a token. */
void find_tokens(const bpe *tokenizer, bpe_job *const *jobs, size_t count);

INLINE uint64_t pair_key(uint32_t left, uint32_t right) {
    return ((uint64_t)left << ID_BITS | right) << RANK_BITS;
}

INLINE size_t pair_home(const bpe *tokenizer, uint64_t key) {
    return scale((key >> RANK_BITS) * 0x9e3779b97f4a7c15, tokenizer->pair_buckets);
}

/* Whether a pair merges is a coin toss to the processor, so a bucket is searched with no branch. */
INLINE uint32_t rank_from(const bpe *tokenizer, uint64_t key, size_t home) {
    uint64_t best = NO_RANK;
    for (size_t at = home;; at = at + 1 < tokenizer->pair_buckets ? at + 1 : 0) {
        const uint64_t *entries = tokenizer->pairs[at].entries;
        for (int i = 0; i < BUCKET; i++) best = MIN(best, entries[i] ^ key);
        bool full = entries[BUCKET - 1] != UINT64_MAX;
        if (LIKELY(best + full <= NO_RANK)) return (uint32_t)best; /* Found, or not further on. */
    }
}

INLINE uint32_t pair_rank(const bpe *tokenizer, uint32_t left, uint32_t right) {
    uint64_t key = pair_key(left, right);
    return rank_from(tokenizer, key, pair_home(tokenizer, key));
}

INLINE size_t narrow_joint(const uint8_t *at) { return (size_t)at[-1] << 8 | at[0]; }

INLINE size_t wide_joint(const uint8_t *at) {
    uint64_t around = (uint64_t)load32(at - 3) << 32 | load32(at - 1);
    return scale(around * 0x9e3779b97f4a7c15, JOINT_BITS);
}

INLINE bool has_bit(const uint8_t *bits, size_t index) { return bits[index / 8] >> index % 8 & 1; }

/* False only if no merge can ever join the byte before `at` to the one at it, so that the two sides
 * can be merged and cached apart. A merge whose sides both have three bytes is known by a hash of
 * those six, which tells one pair of CJK characters from another; any other by the two that meet.
 */
INLINE bool can_join(const bpe *tokenizer, const uint8_t *bytes, size_t at, size_t size) {
    bool narrow = has_bit(tokenizer->narrow_joints, narrow_joint(bytes + at));
    return narrow |
           (at >= 3 && at + 3 <= size && has_bit(tokenizer->wide_joints, wide_joint(bytes + at)));
}

#endif
