/* Seeded vocabularies and texts for the sanitizers: fuzz SEED VOCABULARIES.
 *
 * Every buffer is allocated at its exact size, so that one byte too many is caught. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bpe.h"

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { MAX_TOKENS = 700, MAX_TOKEN_SIZE = 40, TEXTS = 30, MISSING = 0x04 };

static _Thread_local uint64_t state;

static size_t below(size_t bound) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (size_t)(state >> 33) % bound;
}

static void *exact_copy(const void *source, size_t size) {
    return memcpy(malloc(size), source, size);
}

static uint8_t *make_text(size_t size) {
    static const char *const bits[] = {"a",
                                       "b",
                                       "ab",
                                       "A",
                                       " ",
                                       " ",
                                       "\n",
                                       "\t",
                                       "1",
                                       "!",
                                       "/",
                                       "'",
                                       "'s",
                                       "'LL",
                                       "<a>",
                                       "<",
                                       "\xc5\xbf",
                                       "\xc3\xa9",
                                       "\xe4\xb8\xad",
                                       "\xe2\x80\x83",
                                       "\xcc\x81",
                                       "\xf0\x9f\x98\x80",
                                       "\xf4\x8f\xbf\xbf",
                                       "\xf4\x90\x80\x80",
                                       "\xed\xa0\x80",
                                       "\xf0\x9f",
                                       "\xe4",
                                       "\x80",
                                       "\xff"};
    uint8_t *text = malloc(size);
    size_t kinds = 1 + below(sizeof bits / sizeof *bits), noise = below(4) ? 0 : 1 + below(20);
    for (size_t at = 0; at < size;) {
        const char *bit = bits[below(kinds)];
        for (size_t repeats = below(40) ? 1 : below(400); repeats--;)
            for (const char *c = bit; *c && at < size; c++)
                text[at++] = noise && !below(noise) ? (uint8_t)below(256) : (uint8_t)*c;
    }
    return text;
}

/* The bytes, and then merges of neighbours in a text. */
static bpe_spec make_spec(const uint8_t *classes) {
    static uint8_t bytes[MAX_TOKENS * MAX_TOKEN_SIZE], ordinary[MAX_TOKENS];
    static uint32_t offsets[MAX_TOKENS + 1], merges[3 * MAX_TOKENS], ids[4000];
    uint32_t count = 256, merge_count = 0;
    for (uint32_t id = 0; id < count; id++) bytes[id] = (uint8_t)id, offsets[id + 1] = id + 1;
    uint8_t *text = make_text(4000);
    size_t length = 4000;
    for (size_t at = 0; at < length; at++) ids[at] = text[at] == MISSING ? 'a' : text[at];
    free(text);
    for (size_t tries = below(MAX_TOKENS - 256); tries--;) {
        size_t at = below(length - 1), end = offsets[count];
        uint32_t left = ids[at], right = ids[at + 1], id = 256;
        size_t first = offsets[left + 1] - offsets[left],
               size = first + offsets[right + 1] - offsets[right];
        if (size > MAX_TOKEN_SIZE) continue;
        memcpy(bytes + end, bytes + offsets[left], first);
        memcpy(bytes + end + first, bytes + offsets[right], size - first);
        while (id < count && (offsets[id + 1] - offsets[id] != size ||
                              memcmp(bytes + offsets[id], bytes + end, size)))
            id++;
        if (id == count) offsets[++count] = (uint32_t)(end + size);
        memcpy(merges + 3 * merge_count++, (uint32_t[]){left, right, id}, 12);
        size_t kept = 0;
        for (size_t i = 0; i < length; i++)
            ids[kept++] =
                i + 1 < length && ids[i] == left && ids[i + 1] == right ? (i++, id) : ids[i];
        if ((length = kept) < 2) break;
    }
    memset(ordinary, 1, count);
    ordinary[MISSING] = below(3) > 0;
    bpe_family family = (bpe_family)below(3);
    uint32_t digits = family == BPE_GPT2 ? (uint32_t)below(2) : 1 + 2 * (uint32_t)below(2);
    return (bpe_spec){
        .rules = {family, digits, below(2), classes},
        .tokens = {exact_copy(bytes, offsets[count]), exact_copy(offsets, 4 * (count + 1)), count},
        .ordinary = exact_copy(ordinary, count),
        .merges = exact_copy(merges, 12 * merge_count),
        .merge_count = merge_count,
        .ranked = !below(3),
        .whole_pieces = below(2),
        .cache_bytes = BPE_MIN_CACHE + (below(2) ? below(100000) : 0),
    };
}

static uint8_t *make_classes(void) {
    uint8_t *classes = malloc(0x110000);
    for (size_t code = 0; code < 0x110000; code++) {
        static const uint8_t any[] = {BPE_UPPER,  BPE_LOWER, BPE_UPPER | BPE_LOWER,
                                      BPE_NUMBER, BPE_SPACE, BPE_OTHER};
        classes[code] = code < 128 ? BPE_OTHER : any[code % sizeof any];
    }
    memset(classes + 'A', BPE_UPPER, 26);
    memset(classes + 'a', BPE_LOWER, 26);
    memset(classes + '0', BPE_NUMBER, 10);
    memset(classes + '\t', classes[' '] = BPE_SPACE, 5);
    classes['\n'] = classes['\r'] = BPE_SPACE | BPE_NEWLINE;
    return classes;
}

static void check_searches(const uint8_t *classes, const uint8_t *text, size_t size) {
    bpe_strings sorted = {(const uint8_t *)"<<a><a>aab", (uint32_t[]){0, 1, 4, 8, 10},
                          3 + (uint32_t)below(2)};
    size_t capacity = below(9), *found = malloc(2 * capacity * sizeof *found);
    for (size_t count = bpe_find(&sorted, text, size, below(size + 1), found, capacity); count--;) {
        const uint32_t *span = sorted.offsets + found[2 * count + 1];
        CHECK(!memcmp(text + found[2 * count], sorted.bytes + span[0], span[1] - span[0]));
    }
    free(found);
    CHECK(bpe_find_flagged(classes, text, size).last_free <= size);
}

static void check_round_trip(const bpe *tokenizer, const uint8_t *text, size_t size, int64_t *ids,
                             size_t count) {
    size_t room = below(2) ? size : below(size + 1);
    uint8_t *back = malloc(room);
    CHECK(bpe_decode(tokenizer, ids, count, back, room).count == size);
    CHECK(room < size || !memcmp(back, text, size));
    int64_t wild = below(2) ? -1 - (int64_t)below(9) : MAX_TOKENS + (int64_t)below(1 << 30);
    CHECK(bpe_decode(tokenizer, &wild, 1, back, room).status == BPE_UNKNOWN_TOKEN);
    free(back);
}

/* The start of the text as an open one, and then the rest, in narrower ids and too little room. */
static void check_in_two(const bpe *tokenizer, const uint8_t *text, size_t size, const int64_t *ids,
                         size_t count) {
    size_t cut = below(size + 1), room = below(count + 1);
    uint8_t *start = exact_copy(text, cut);
    uint16_t *first = malloc(2 * room);
    bpe_result a = bpe_encode(tokenizer, start, cut, NULL, 0, true, first, 2, room);
    for (size_t i = 0; i < a.count && i < room; i++) CHECK(first[i] == ids[i]);
    uint32_t *second = malloc(4 * (count - a.count + 1));
    bpe_part parts[] = {{0, 7, 0}, {(int64_t)(size - a.at), -1, 0}};
    bpe_result b = bpe_encode(tokenizer, text + a.at, size - a.at, parts, 2, false, second, 4,
                              count - a.count + 1);
    CHECK(a.count + b.count == count + 1 && parts[1].count == (int64_t)b.count && *second == 7);
    for (size_t i = a.count; i < count; i++) CHECK(second[1 + i - a.count] == ids[i]);
    free(start), free(first), free(second);
}

typedef struct {
    const bpe_spec *spec;
    const bpe *fast, *portable;
    uint64_t seed;
} trial;

static void *check_texts(void *argument) {
    const trial *t = argument;
    state = t->seed;
    for (int round = 0; round < TEXTS; round++) {
        size_t size = below(round % 10 ? 300 : 30000), *ends = malloc(size * sizeof *ends);
        uint8_t *text = make_text(size);
        int64_t *ids = malloc(8 * size), *others = malloc(8 * size);
        bpe_result a = bpe_encode(t->fast, text, size, NULL, 0, false, ids, 8, size);
        bpe_result b = bpe_encode(t->portable, text, size, NULL, 0, false, others, 8, size);
        CHECK(a.status == b.status && a.at == b.at);
        if (a.status) {
            CHECK(a.status == BPE_UNKNOWN_BYTE && text + a.at == memchr(text, MISSING, size));
        } else {
            CHECK(a.count == b.count && !memcmp(ids, others, 8 * a.count));
            check_round_trip(t->fast, text, size, ids, a.count);
            check_in_two(t->fast, text, size, ids, a.count);
        }
        CHECK(!size || ends[bpe_split(t->fast, text, size, ends) - 1] == size);
        check_searches(t->spec->rules.classes, text, size);
        free(ends), free(text), free(ids), free(others);
    }
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    uint8_t *classes = make_classes();
    int rounds = atoi(arguments[2]);
    for (int round = 0; round < rounds; round++) {
        state = (uint64_t)atoi(arguments[1]) << 32 | (uint64_t)round;
        bpe_spec spec = make_spec(classes);
        bpe *fast = bpe_new(&spec);
        spec.portable = true;
        bpe *portable = bpe_new(&spec);
        trial trials[] = {{&spec, fast, portable, state}, {&spec, fast, portable, ~state}};
        pthread_t other;
        CHECK(fast && portable && !pthread_create(&other, NULL, check_texts, trials));
        check_texts(trials + 1);
        pthread_join(other, NULL);
        bpe_free(fast), bpe_free(portable);
        free((void *)spec.tokens.bytes), free((void *)spec.tokens.offsets);
        free((void *)spec.ordinary), free((void *)spec.merges);
    }
    free(classes);
    printf("%d vocabularies\n", rounds);
}
