/* The splitting patterns as hand-written matchers, one character at a time.
 *
 * Each takes the alternatives of its pattern in order. The patterns themselves are in schemes.py.
 */
#include "internal.h"

enum { LETTER = BPE_UPPER | BPE_LOWER };

typedef const uint8_t *position;

typedef struct {
    unsigned is; /* Its classes. The end of the text has none. */
    position next;
} character;

INLINE character peek(const bpe_rules *rules, position at, position end) {
    if (at == end) return (character){0, end};
    code_point found = read_utf8(at, end);
    return (character){rules->classes[found.code], at + found.width};
}

/* [classes]* */
INLINE position run(const bpe_rules *rules, position at, position end, unsigned classes) {
    for (character c; (c = peek(rules, at, end)).is & classes;) at = c.next;
    return at;
}

/* \p{N}{1,digits} */
static position number(const bpe_rules *rules, position at, position end) {
    if (!rules->digits) return run(rules, at, end, BPE_NUMBER);
    character c;
    for (uint32_t i = 0; i < rules->digits && (c = peek(rules, at, end)).is & BPE_NUMBER; i++)
        at = c.next;
    return at;
}

/* \s*[\r\n]+|\s+(?!\S)|\s+, of which GPT-2 lacks the first */
static position spaces(const bpe_rules *rules, position start, position end) {
    position at = start, last = start, after_newline = NULL;
    character c;
    for (; (c = peek(rules, at, end)).is & BPE_SPACE; last = at, at = c.next)
        if (c.is & BPE_NEWLINE) after_newline = c.next;
    if (rules->family != BPE_GPT2 && after_newline) return after_newline;
    /* SmolLM cuts out each digit first, so to its pattern a digit is the end of the text. */
    bool cut = rules->family == BPE_GPT2 && rules->digits && c.is & BPE_NUMBER;
    return at == end || cut || last == start ? at : last;
}

static position gpt2_piece(const bpe_rules *rules, position at, position end) {
    size_t size = contraction(rules, at, end);
    if (size) return at + size;
    position body = at + (*at == ' ');
    character c = peek(rules, body, end);
    if (c.is & LETTER) return run(rules, c.next, end, LETTER);
    if (c.is & BPE_OTHER) return run(rules, c.next, end, BPE_OTHER);
    if (c.is & BPE_NUMBER && (body == at || !rules->digits)) return number(rules, body, end);
    return spaces(rules, at, end);
}

/* [upper]*[lower]+|[upper]+[lower]*, then any contraction */
static position cased_word(const bpe_rules *rules, position at, position end) {
    position after_caseless = NULL;
    character c;
    for (; (c = peek(rules, at, end)).is & BPE_UPPER; at = c.next)
        if (c.is & BPE_LOWER) after_caseless = c.next;
    if (c.is & BPE_LOWER) at = run(rules, c.next, end, BPE_LOWER);
    else if (after_caseless) at = after_caseless; /* The first alternative, after backtracking. */
    return at + contraction(rules, at, end);
}

/* Llama 3, Qwen and o200k, which differ only in their words and in what trails punctuation. */
static position llama3_piece(const bpe_rules *rules, position at, position end) {
    bool o200k = rules->family == BPE_O200K;
    size_t size = o200k ? 0 : contraction(rules, at, end);
    if (size) return at + size;
    character first = peek(rules, at, end);
    if (first.is & BPE_NUMBER) return number(rules, at, end);

    position body = first.is & (LETTER | BPE_NEWLINE) ? at : first.next;
    if (peek(rules, body, end).is & LETTER)
        return o200k ? cased_word(rules, body, end) : run(rules, body, end, LETTER);

    body = at + (*at == ' ');
    position tail = run(rules, body, end, BPE_OTHER);
    if (tail == body) return spaces(rules, at, end);
    while (tail < end && (*tail == '\r' || *tail == '\n' || (o200k && *tail == '/'))) tail++;
    return tail;
}

uint32_t piece_end(const bpe_rules *rules, const uint8_t *text, uint32_t start, size_t size) {
    position at = text + start, end = text + size;
    at = rules->family == BPE_GPT2 ? gpt2_piece(rules, at, end) : llama3_piece(rules, at, end);
    return (uint32_t)MIN((size_t)(at - text), UINT32_MAX);
}

size_t scan_portable(const bpe_rules *rules, const uint8_t *text, size_t size,
                     uint32_t ends[BATCH_ROOM]) {
    size_t count = 0;
    for (uint32_t at = 0; batch_goes_on(count, at, size);)
        ends[count++] = at = piece_end(rules, text, at, size);
    return count;
}
