/* The two searches that come before splitting: for added tokens, and for what NFC might change. */
#include "internal.h"

/* Among sorted strings that agree up to `depth`, the first whose byte there is `byte` or more. */
static size_t lower_bound(const bpe_strings *sorted, size_t low, size_t high, size_t depth,
                          int byte) {
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (string_bytes(sorted, middle)[depth] < byte) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* The index of the longest string that the text starts with, or `sorted->count`. */
static size_t longest_prefix(const bpe_strings *sorted, const uint8_t *text, size_t size) {
    size_t low = 0, high = sorted->count, best = sorted->count;
    for (size_t depth = 0; low < high && depth < size; depth++) {
        low = lower_bound(sorted, low, high, depth, text[depth]);
        high = lower_bound(sorted, low, high, depth, text[depth] + 1);
        if (low < high && string_size(sorted, low) == depth + 1) best = low++;
    }
    return best;
}

size_t bpe_find(const bpe_strings *sorted, const uint8_t *text, size_t size, size_t from,
                size_t *found, size_t capacity) {
    bool can_start[256] = {false};
    int kinds = 0, first = 0;
    for (size_t i = 0; i < sorted->count;
         i = lower_bound(sorted, i, sorted->count, 0, first + 1), kinds++)
        can_start[first = *string_bytes(sorted, i)] = true;

    size_t count = 0;
    while (from < size && count < capacity) {
        if (kinds == 1) { /* They nearly always all start with "<". */
            const uint8_t *next = memchr(text + from, first, size - from);
            from = next ? (size_t)(next - text) : size;
        }
        while (from < size && !can_start[text[from]]) from++;
        size_t index = longest_prefix(sorted, text + from, size - from);
        if (index == sorted->count) {
            from++;
            continue;
        }
        if (found) found[2 * count] = from, found[2 * count + 1] = index;
        count++;
        from += string_size(sorted, index);
    }
    return count;
}

bpe_flagged bpe_find_flagged(const uint8_t *flags, const uint8_t *text, size_t size) {
    bpe_flagged result = {false, 0};
    for (size_t at = 0; at < size;) {
        while (size - at > 16 &&
               !((load64(text + at) | load64(text + at + 8)) & 0x8080808080808080))
            result.last_free = (at += 16) - 1;
        code_point c = read_utf8(text + at, text + size);
        if (flags[c.code]) result.any = true;
        else if (size - at >= 4)
            result.last_free = at; /* Any later, it could be half a character. */
        at += c.width;
    }
    return result;
}
