/* Ranked byte-level BPE. This header is the whole interface, and cffi reads it as it is.
 *
 * No function writes to a tokenizer except to its cache, so any number of threads may share one.
 * Texts and token ids are never trusted. A bpe_spec is: its maker has checked it. */
#ifndef BPE_H
#define BPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BPE_MAX_TOKENS = 2097151, /* Two ids and a rank share 64 bits. */
    BPE_MAX_MERGES = 4194303,
    BPE_MAX_PIECE = 134217728, /* In bytes. Merging takes about nine times as much memory. */
    BPE_MIN_CACHE = 4096
};

/* What a character can be. A caseless letter is both UPPER and LOWER. */
enum {
    BPE_UPPER = 1,
    BPE_LOWER = 2,
    BPE_NUMBER = 4,
    BPE_SPACE = 8,
    BPE_NEWLINE = 16,
    BPE_OTHER = 32
};

typedef enum { BPE_GPT2, BPE_LLAMA3, BPE_O200K } bpe_family;

/* How a text splits into pieces. */
typedef struct {
    bpe_family family;
    uint32_t digits;        /* The most in one piece: 1, 3, or for GPT-2 alone 0, which is any. */
    bool long_s;            /* Whether U+017F is an "s" where contractions ignore case. */
    const uint8_t *classes; /* Of each of the 0x110000 code points. */
} bpe_rules;

/* String i is bytes[offsets[i]] up to bytes[offsets[i + 1]]. */
typedef struct {
    const uint8_t *bytes;
    const uint32_t *offsets;
    uint32_t count;
} bpe_strings;

/* What its pointers lead to must outlive the tokenizer, except for `merges`. */
typedef struct {
    bpe_rules rules;
    bpe_strings tokens;
    const uint8_t *ordinary; /* For each token, whether plain text can yield it. */
    const uint32_t *merges;  /* (left, right, result) by rank. Of two for a pair, the first wins. */
    uint32_t merge_count;
    bool ranked;       /* No list: two tokens merge if they spell a third, whose id is the rank. */
    bool whole_pieces; /* A piece that spells a token is that token, whatever the merges say. */
    size_t cache_bytes;
    bool portable; /* Leave the processor's vector extensions unused. */
} bpe_spec;

typedef enum {
    BPE_OK,
    BPE_NO_MEMORY,
    BPE_UNKNOWN_BYTE,
    BPE_UNKNOWN_TOKEN,
    BPE_PIECE_TOO_LONG
} bpe_status;

typedef struct {
    bpe_status status;
    size_t count; /* The size of the whole output, of which only what fits was written. */
    size_t at;    /* How much of the input was used, or where the trouble is. */
} bpe_result;

/* A stretch of a text, which is encoded without regard to its neighbours. */
typedef struct {
    int64_t size;
    int64_t token; /* The one token that it stands for, or -1 for plain text. */
    int64_t count; /* Out: the tokens up to its end. */
} bpe_part;

typedef struct bpe bpe;

bpe *bpe_new(const bpe_spec *spec); /* NULL for want of memory. */
void bpe_free(bpe *tokenizer);
const char *bpe_instructions(const bpe *tokenizer);

/* Writes ids of `width` 2, 4 or 8 bytes. With no parts the text is one plain part. If it is `open`,
 * more will follow, and the end of the last part is left unused as far as that could change it. */
bpe_result bpe_encode(const bpe *tokenizer, const uint8_t *text, size_t size, bpe_part *parts,
                      size_t part_count, bool open, void *ids, size_t width, size_t capacity);

bpe_result bpe_decode(const bpe *tokenizer, const int64_t *ids, size_t count, uint8_t *bytes,
                      size_t capacity);

/* Writes where each piece ends, and returns their number. `ends` has room for `size`. */
size_t bpe_split(const bpe *tokenizer, const uint8_t *text, size_t size, size_t *ends);

/* Finds the leftmost, longest occurrences of sorted, distinct, non-empty strings. Writes
 * (offset, index) for up to `capacity` of them, starting at `from`, unless `found` is NULL.
 * Returns their number. */
size_t bpe_find(const bpe_strings *sorted, const uint8_t *text, size_t size, size_t from,
                size_t *found, size_t capacity);

typedef struct {
    bool any;         /* Whether the text has a flagged character. */
    size_t last_free; /* The start of a late character that is not flagged, or else 0. */
} bpe_flagged;

/* `flags` has a byte for each code point, and none of ASCII's is set. */
bpe_flagged bpe_find_flagged(const uint8_t *flags, const uint8_t *text, size_t size);

#endif
