/* The same patterns over 64 bytes of ASCII at once, as arithmetic on masks with a bit for each
 * byte.
 *
 * A window always begins where a piece does, so nothing carries over from the one before. It gives
 * only the boundaries that later bytes cannot move, and scan.c takes any piece that it leaves.
 * Bit i is byte i: `mask << 1` reads "comes after", and `mask >> 1` "comes before". */
#include "internal.h"

#ifdef AVX2
#include <immintrin.h>

enum { WINDOW = 64 };

typedef uint64_t mask;

typedef struct {
    __m256i low, high;
} window;

typedef struct {
    mask upper, letter, digit, space, blank, newline, other, apostrophe, slash;
} classes;

AVX2 INLINE mask top_bits(__m256i low, __m256i high) {
    return (uint32_t)_mm256_movemask_epi8(low) | (mask)(uint32_t)_mm256_movemask_epi8(high) << 32;
}

AVX2 INLINE mask equal(window w, char byte) {
    __m256i wanted = _mm256_set1_epi8(byte);
    return top_bits(_mm256_cmpeq_epi8(w.low, wanted), _mm256_cmpeq_epi8(w.high, wanted));
}

/* Moves the range to the top of the signed bytes, where one comparison finds it. */
AVX2 INLINE mask within(window w, char first, char last) {
    __m256i shift = _mm256_set1_epi8((char)(127 - last));
    __m256i below = _mm256_set1_epi8((char)(126 - last + first));
    return top_bits(_mm256_cmpgt_epi8(_mm256_add_epi8(w.low, shift), below),
                    _mm256_cmpgt_epi8(_mm256_add_epi8(w.high, shift), below));
}

AVX2 INLINE classes classify(window w) {
    classes c;
    c.upper = within(w, 'A', 'Z');
    c.letter = c.upper | within(w, 'a', 'z');
    c.digit = within(w, '0', '9');
    c.blank = equal(w, ' ');
    c.space = c.blank | within(w, '\t', '\r');
    c.newline = equal(w, '\n') | equal(w, '\r');
    c.other = ~(c.letter | c.digit | c.space);
    c.apostrophe = equal(w, '\'');
    c.slash = equal(w, '/');
    return c;
}

INLINE mask run_starts(mask runs) { return runs & ~(runs << 1); }

/* From each seed to the end of its run: adding the seed carries through the rest. */
INLINE mask fill_forward(mask seeds, mask runs) { return (runs & ~(runs + seeds)) | seeds; }

/* From each seed back to the start of its run. */
INLINE mask fill_back(mask seeds, mask runs) {
    for (int step = 1; step < WINDOW; step *= 2) {
        seeds |= seeds >> step & runs;
        runs &= runs >> step;
    }
    return seeds;
}

INLINE mask gpt2_starts(const bpe_rules *rules, classes c) {
    mask words = run_starts(c.letter) | run_starts(c.digit) | run_starts(c.other);
    mask cut_out = rules->digits ? c.digit : 0;
    mask last_space = c.space & ~(c.space | cut_out) >> 1;
    return (words & ~(c.blank << 1)) | cut_out | run_starts(c.space) | last_space;
}

INLINE mask llama3_starts(const bpe_rules *rules, classes c, bool o200k) {
    mask trail = fill_forward(c.newline & c.other << 1, o200k ? c.newline | c.slash : c.newline);
    mask punctuation = run_starts(c.other & ~trail) & ~(c.blank << 1);

    mask level = c.space & ~c.newline, last_space = level & ~c.space >> 1;
    mask indent = run_starts(fill_back(last_space, level));
    mask spaces = run_starts(c.space & ~trail) | indent | last_space;

    mask words = run_starts(c.letter) & ~((punctuation | level) << 1);
    if (o200k) words |= c.upper & (c.letter & ~c.upper) << 1;

    mask numbers = c.digit;
    if (rules->digits == 3) {
        mask third = c.digit & c.digit << 1 & c.digit << 2;
        for (mask group = numbers = run_starts(c.digit); (group = group << 3 & third);)
            numbers |= group;
    }
    return punctuation | spaces | words | numbers;
}

/* A contraction is a piece where one starts anyway. For o200k it is the end of the word before. */
INLINE mask with_contractions(const bpe_rules *rules, const uint8_t *bytes, classes c, mask starts,
                              bool suffix) {
    mask candidates = c.apostrophe & c.letter >> 1 & (suffix ? c.letter << 1 : starts);
    while (candidates) {
        mask first = candidates & -candidates;
        size_t size = contraction(rules, bytes + __builtin_ctzll(first), bytes + WINDOW);
        candidates ^= first;
        if (!size) continue;
        mask after = first << size, inside = after - (suffix ? first : first << 1);
        starts = (starts & ~inside) | after;
        if (suffix) candidates &= ~after; /* A word takes only one. */
    }
    return starts;
}

/* The starts of pieces after the first, as far as they are certain. */
AVX2 INLINE mask window_starts(const bpe_rules *rules, const uint8_t *bytes, bpe_family family) {
    window w = {_mm256_loadu_si256((const void *)bytes),
                _mm256_loadu_si256((const void *)(bytes + 32))};
    mask foreign = top_bits(w.low, w.high), ascii = (foreign - 1) & ~foreign;
    classes c = classify(w);
    mask starts =
        family == BPE_GPT2 ? gpt2_starts(rules, c) : llama3_starts(rules, c, family == BPE_O200K);
    starts = with_contractions(rules, bytes, c, starts, family == BPE_O200K);

    /* A boundary depends on two bytes after it, or on the whole run of white space that it is in.
     */
    mask solid = ascii & ~c.space;
    mask before_last_run = solid ? UINT64_MAX >> __builtin_clzll(solid) << 1 : 0;
    return starts & ascii >> 2 & before_last_run;
}

/* For each value of a byte, where its bits are set. */
static uint8_t places[256][8];

__attribute__((constructor)) static void fill_places(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, count = 0; bit < 8; bit++)
            if (byte >> bit & 1) places[byte][count++] = (uint8_t)bit;
}

/* Writes where the bits are set, and up to 8 values more: a loop over them would be mispredicted.
 */
AVX2 INLINE size_t list_bits(mask bits, uint32_t base, uint32_t *out) {
    __m256i start = _mm256_set1_epi32((int)base);
    size_t count = 0;
    for (int i = 0; i < WINDOW / 8; i++, bits >>= 8) {
        __m256i found = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)places[bits & 0xff]));
        _mm256_storeu_si256((void *)(out + count), _mm256_add_epi32(found, start));
        start = _mm256_add_epi32(start, _mm256_set1_epi32(8));
        count += (size_t)__builtin_popcountll(bits & 0xff);
    }
    return count;
}

AVX2 INLINE size_t scan(const bpe_rules *rules, const uint8_t *text, size_t size, uint32_t *ends,
                        bpe_family family) {
    size_t count = 0;
    for (uint32_t at = 0; batch_goes_on(count, at, size);) {
        bool worth_it = size - at >= WINDOW && !(load32(text + at) & 0x80808080);
        mask starts = worth_it ? window_starts(rules, text + at, family) : 0;
        if (starts) {
            count += list_bits(starts, at, ends + count);
            at += (uint32_t)(63 - __builtin_clzll(starts));
        } else {
            ends[count++] = at = piece_end(rules, text, at, size);
        }
    }
    return count;
}

AVX2 size_t scan_avx2(const bpe_rules *rules, const uint8_t *text, size_t size,
                      uint32_t ends[BATCH_ROOM]) {
    switch (rules->family) { /* A constant, so that each gets a loop of its own. */
    case BPE_GPT2: return scan(rules, text, size, ends, BPE_GPT2);
    case BPE_LLAMA3: return scan(rules, text, size, ends, BPE_LLAMA3);
    default: return scan(rules, text, size, ends, BPE_O200K);
    }
}
#endif
