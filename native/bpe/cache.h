/* The cache from a piece's bytes to its tokens: fixed in size, and shared by every thread.
 *
 * A short piece takes one cache line, tokens included. A longer one takes a shelf of four. An entry
 * holds all the bytes of its piece and a hit compares them, so a hash only ever says where to look.
 *
 * Nobody waits. A writer makes an entry's version odd while it works, or gives up if it already is.
 * A reader copies the entry, and calls it a miss unless the version was even and has not moved. */
#ifndef BPE_CACHE_H
#define BPE_CACHE_H

#include <stdatomic.h>

#include "internal.h"

enum { LINE_BYTES = 15, LINE_TOKENS = 11, SHELF_BYTES = 250 };

/* A head is a version above a count of tokens, which is 0 in an entry that was never written. */
enum { COUNT_MASK = 0xff, WRITING = 0x100 };

/* Where the tokens of a whole piece may differ from those of its bytes merged, both are kept. */
typedef enum { MERGED = 0, WHOLE = 0x20 } entry_kind;

/* The bytes, then zeros, and in the last byte their number and the kind. */
typedef struct {
    uint64_t low, high;
} line_key;

typedef struct line {
    line_key key;
    uint32_t tokens[LINE_TOKENS];
    _Atomic uint32_t head;
} line;

typedef struct shelf {
    _Atomic uint32_t head;
    uint8_t size, kind;
    uint8_t content[SHELF_BYTES]; /* The bytes, then the tokens. */
} shelf;

_Static_assert(sizeof(line) == 64 && sizeof(shelf) == 256, "entries must not straddle cache lines");

INLINE bool is_unchanged(_Atomic uint32_t *head, uint32_t seen) {
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(head, memory_order_relaxed) == (seen & ~(uint32_t)WRITING);
}

INLINE bool begin_write(_Atomic uint32_t *head) {
    bool free = !(atomic_fetch_or_explicit(head, WRITING, memory_order_acquire) & WRITING);
    atomic_thread_fence(memory_order_release);
    return free;
}

INLINE void end_write(_Atomic uint32_t *head, size_t count) {
    uint32_t version = atomic_load_explicit(head, memory_order_relaxed) & ~(uint32_t)COUNT_MASK;
    atomic_store_explicit(head, version + WRITING + (uint32_t)count, memory_order_release);
}

/* An entry may be in its home or the place beside it. The first to come, which tend to be the most
 * frequent, get the home and lose it only now and then. Returns 0 for the home and 1 for beside. */
INLINE size_t place_to_write(_Atomic uint32_t *home, _Atomic uint32_t *beside) {
    if (!atomic_load_explicit(home, memory_order_relaxed)) return 0;
    uint32_t writes = atomic_load_explicit(beside, memory_order_relaxed) / (2 * WRITING);
    if (writes % 8 != 7) return 1;
    atomic_fetch_add_explicit(beside, 2 * WRITING, memory_order_relaxed);
    return 0;
}

/* ---- Lines ---- */

/* `end` is where the readable bytes end. Too long a piece gets a key that no line has. */
INLINE line_key key_of(const uint8_t *bytes, size_t size, const uint8_t *end, entry_kind kind) {
    static const uint8_t ones_then_zeros[32] = {255, 255, 255, 255, 255, 255, 255, 255,
                                                255, 255, 255, 255, 255, 255, 255};
    uint8_t padded[16];
    if (UNLIKELY(end - bytes < 16)) bytes = memcpy(memset(padded, 0, 16), bytes, size);
    const uint8_t *keep = ones_then_zeros + LINE_BYTES - MIN(size, LINE_BYTES);
    uint64_t last = MIN(size, LINE_BYTES + 1) | kind;
    return (line_key){load64(bytes) & load64(keep), (load64(bytes + 8) & load64(keep + 8)) | last << 56};
}

INLINE size_t home_line(const bpe *tokenizer, line_key key) {
    return scale(mix(key.low, key.high), tokenizer->line_count);
}

/* Returns the number of tokens, or 0. Writes LINE_TOKENS ids either way, to save a branch. */
INLINE size_t read_line(line *entry, line_key key, uint32_t *ids) {
    uint32_t head = atomic_load_explicit(&entry->head, memory_order_acquire);
    uint64_t difference = (entry->key.low ^ key.low) | (entry->key.high ^ key.high);
    memcpy(ids, entry->tokens, sizeof entry->tokens);
    return LIKELY(!difference && is_unchanged(&entry->head, head)) ? head & COUNT_MASK : 0;
}

INLINE void write_line(line *entry, line_key key, const uint32_t *ids, size_t count) {
    if (!begin_write(&entry->head)) return;
    entry->key = key;
    memcpy(entry->tokens, ids, sizeof entry->tokens);
    end_write(&entry->head, count);
}

/* ---- Shelves ---- */

INLINE bool fits_shelf(size_t size, size_t count) { return size + count * sizeof(uint32_t) <= SHELF_BYTES; }

INLINE size_t read_shelf(shelf *entry, const uint8_t *bytes, size_t size, entry_kind kind, uint32_t *ids) {
    uint32_t head = atomic_load_explicit(&entry->head, memory_order_acquire);
    size_t count = head & COUNT_MASK;
    /* A writer may be at work, so the count is not yet known to belong to these bytes. */
    if (entry->size != size || entry->kind != kind || count > size || !fits_shelf(size, count)) return 0;
    if (memcmp(entry->content, bytes, size)) return 0;
    memcpy(ids, entry->content + size, count * sizeof *ids);
    return is_unchanged(&entry->head, head) ? count : 0;
}

INLINE void write_shelf(shelf *entry, const uint8_t *bytes, size_t size, entry_kind kind,
                        const uint32_t *ids, size_t count) {
    if (!begin_write(&entry->head)) return;
    entry->size = (uint8_t)size;
    entry->kind = (uint8_t)kind;
    memcpy(entry->content, bytes, size);
    memcpy(entry->content + size, ids, count * sizeof *ids);
    end_write(&entry->head, count);
}

/* ---- Either ---- */

/* `ids` has room for `size` + LINE_TOKENS, here and in `remember`. */
INLINE size_t recall(const bpe *tokenizer, const uint8_t *bytes, size_t size, const uint8_t *end,
                     entry_kind kind, uint32_t *ids) {
    size_t count = 0;
    if (size <= LINE_BYTES) {
        line_key key = key_of(bytes, size, end, kind);
        size_t home = home_line(tokenizer, key);
        count = read_line(tokenizer->lines + home, key, ids);
        if (!count) count = read_line(tokenizer->lines + (home ^ 1), key, ids);
    }
    if (!count && size > LINE_TOKENS && fits_shelf(size, 1)) {
        size_t home = scale(hash_bytes(bytes, size), tokenizer->shelf_count);
        count = read_shelf(tokenizer->shelves + home, bytes, size, kind, ids);
        if (!count) count = read_shelf(tokenizer->shelves + (home ^ 1), bytes, size, kind, ids);
    }
    return count;
}

INLINE void remember(const bpe *tokenizer, const uint8_t *bytes, size_t size, const uint8_t *end,
                     entry_kind kind, const uint32_t *ids, size_t count) {
    if (size <= LINE_BYTES && count <= LINE_TOKENS) {
        line_key key = key_of(bytes, size, end, kind);
        line *lines = tokenizer->lines;
        size_t at = home_line(tokenizer, key);
        write_line(lines + (at ^ place_to_write(&lines[at].head, &lines[at ^ 1].head)), key, ids, count);
    } else if (fits_shelf(size, count)) {
        shelf *shelves = tokenizer->shelves;
        size_t at = scale(hash_bytes(bytes, size), tokenizer->shelf_count);
        at ^= place_to_write(&shelves[at].head, &shelves[at ^ 1].head);
        write_shelf(shelves + at, bytes, size, kind, ids, count);
    }
}

#endif
