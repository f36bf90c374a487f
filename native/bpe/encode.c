/* Text to ids and back: scan a batch of pieces, look each up, and merge only those that are new. */
#include <stdlib.h>

#include "cache.h"

/* No pattern looks further past a piece than a contraction and one character, except along a run
 * that then makes up the next piece. */
enum { LOOKAHEAD = 16 };

/* Ids gather on the stack, where a hit may write past its last token, and leave in bulk. */
enum { MAX_STAGED_PIECE = 256, STAGED = 1024, STAGE_ROOM = STAGED + MAX_STAGED_PIECE + BATCH_ROOM * 16 };

typedef struct {
    const bpe *tokenizer;
    const uint8_t *text, *end;
    uint8_t *ids;
    size_t width, capacity;
    bpe_result result;
} encoder;

static size_t fail(encoder *e, bpe_status status, const uint8_t *at) {
    e->result.status = status;
    e->result.at = (size_t)(at - e->text);
    return 0;
}

static void emit(encoder *e, const uint32_t *ids, size_t count) {
    size_t done = e->result.count, width = e->width;
    e->result.count += count;
    if (done >= e->capacity) return;
    count = MIN(count, e->capacity - done);
    uint8_t *out = e->ids + done * width;
    if (width == 4) memcpy(out, ids, count * 4);
    else if (width == 2) for (size_t i = 0; i < count; i++) memcpy(out + 2 * i, &(uint16_t){(uint16_t)ids[i]}, 2);
    else for (size_t i = 0; i < count; i++) memcpy(out + 8 * i, &(uint64_t){ids[i]}, 8);
}

/* A part of a piece that no merge reaches out of. Parts recur far more often than long pieces. */
static size_t encode_fragment(encoder *e, const uint8_t *bytes, size_t size, uint32_t *ids) {
    const bpe *tokenizer = e->tokenizer;
    if (size == 1) {
        *ids = tokenizer->byte_tokens[*bytes];
        return 1;
    }
    size_t count = recall(tokenizer, bytes, size, e->end, MERGED, ids);
    if (!count && (count = tokenizer->merge(tokenizer, bytes, size, ids)))
        remember(tokenizer, bytes, size, e->end, MERGED, ids, count);
    return count;
}

static size_t encode_new_piece(encoder *e, const uint8_t *bytes, size_t size, uint32_t *ids) {
    const bpe *tokenizer = e->tokenizer;
    if (tokenizer->whole_pieces && (*ids = find_token(tokenizer, bytes, size)) != NO_TOKEN) return 1;
    for (size_t at = 0; !tokenizer->has_every_byte && at < size; at++)
        if (tokenizer->byte_tokens[bytes[at]] == NO_TOKEN) return fail(e, BPE_UNKNOWN_BYTE, bytes + at);
    size_t count = 0;
    for (size_t start = 0, stop = 1; start < size; start = stop++) {
        while (stop < size && can_join(tokenizer, bytes, stop, size)) stop++;
        size_t added = stop - start == size ? tokenizer->merge(tokenizer, bytes, size, ids)
                                            : encode_fragment(e, bytes + start, stop - start, ids + count);
        if (!added) return fail(e, BPE_NO_MEMORY, bytes);
        count += added;
    }
    return count;
}

INLINE entry_kind piece_kind(const bpe *tokenizer) { return tokenizer->whole_pieces ? WHOLE : MERGED; }

/* `ids` has room for `size` + LINE_TOKENS. Returns the number of tokens, or 0 on failure. */
static size_t encode_piece(encoder *e, const uint8_t *bytes, size_t size, uint32_t *ids) {
    entry_kind kind = piece_kind(e->tokenizer);
    size_t count = recall(e->tokenizer, bytes, size, e->end, kind, ids);
    if (!count && (count = encode_new_piece(e, bytes, size, ids)))
        remember(e->tokenizer, bytes, size, e->end, kind, ids, count);
    return count;
}

static void encode_huge_piece(encoder *e, const uint8_t *bytes, size_t size) {
    uint32_t *ids = size > BPE_MAX_PIECE ? NULL : malloc((size + LINE_TOKENS) * sizeof *ids);
    if (ids) emit(e, ids, encode_piece(e, bytes, size, ids));
    else fail(e, size > BPE_MAX_PIECE ? BPE_PIECE_TOO_LONG : BPE_NO_MEMORY, bytes);
    free(ids);
}

/* Everything but a hit in the home line. Returns where the stage now ends, or NULL on failure. */
static __attribute__((noinline)) uint32_t *encode_miss(encoder *e, const uint8_t *bytes, size_t size,
                                                       uint32_t *stage, uint32_t *out) {
    if (size > MAX_STAGED_PIECE || out - stage > STAGED) {
        emit(e, stage, (size_t)(out - stage));
        out = stage;
    }
    if (size > MAX_STAGED_PIECE) encode_huge_piece(e, bytes, size);
    else out += encode_piece(e, bytes, size, out);
    return e->result.status ? NULL : out;
}

/* Piece i runs from bounds[i] to bounds[i + 1]. The first loop asks for every line that the second
 * will read, so that the waits for memory overlap. */
static void encode_batch(encoder *e, const size_t *bounds, size_t count) {
    const bpe *tokenizer = e->tokenizer;
    const uint8_t *text = e->text, *end = e->end;
    entry_kind kind = piece_kind(tokenizer);
    struct {
        line_key key;
        line *home;
    } probes[BATCH_ROOM];
    for (size_t i = 0; i < count; i++) {
        line_key key = probes[i].key = key_of(text + bounds[i], bounds[i + 1] - bounds[i], end, kind);
        __builtin_prefetch(probes[i].home = tokenizer->lines + home_line(tokenizer, key));
    }
    uint32_t stage[STAGE_ROOM], *out = stage;
    for (size_t i = 0; i < count; i++) {
        size_t found = read_line(probes[i].home, probes[i].key, out);
        if (LIKELY(found)) out += found;
        else if (!(out = encode_miss(e, text + bounds[i], bounds[i + 1] - bounds[i], stage, out))) return;
    }
    emit(e, stage, (size_t)(out - stage));
}

/* Encodes from `result.at` up to `stop`, and moves `result.at` along. */
static void encode_plain(encoder *e, size_t stop, bool open) {
    size_t bounds[1 + BATCH_ROOM];
    while (!e->result.status && (bounds[0] = e->result.at) < stop) {
        size_t count = e->tokenizer->scan(&e->tokenizer->rules, e->text, bounds[0], stop, bounds + 1);
        if (open) { /* A piece is certain once the one after it is. */
            while (count && bounds[count] + LOOKAHEAD > stop) count--;
            if (count-- < 2) return;
        }
        e->result.at = bounds[count];
        encode_batch(e, bounds, count);
    }
}

bpe_result bpe_encode(const bpe *tokenizer, const uint8_t *text, size_t size, bpe_part *parts,
                      size_t part_count, bool open, void *ids, size_t width, size_t capacity) {
    encoder e = {tokenizer, text, text + size, ids, width, capacity, {BPE_OK, 0, 0}};
    if (!part_count) encode_plain(&e, size, open);
    for (size_t i = 0; i < part_count && !e.result.status; i++) {
        size_t stop = e.result.at + MIN((size_t)parts[i].size, size - e.result.at);
        if (parts[i].token < 0) {
            encode_plain(&e, stop, open && i + 1 == part_count);
        } else {
            emit(&e, &(uint32_t){(uint32_t)parts[i].token}, 1);
            e.result.at = stop;
        }
        parts[i].count = (int64_t)e.result.count;
    }
    return e.result;
}

size_t bpe_split(const bpe *tokenizer, const uint8_t *text, size_t size, size_t *ends) {
    size_t total = 0, batch[BATCH_ROOM];
    for (size_t from = 0; from < size; from = ends[total - 1]) {
        size_t count = tokenizer->scan(&tokenizer->rules, text, from, size, batch);
        memcpy(ends + total, batch, count * sizeof *ends);
        total += count;
    }
    return total;
}

bpe_result bpe_decode(const bpe *tokenizer, const int64_t *ids, size_t count, uint8_t *bytes,
                      size_t capacity) {
    const bpe_strings tokens = tokenizer->tokens;
    size_t total = 0, stored = tokens.offsets[tokens.count];
    for (size_t at = 0; at < count; at++) {
        uint64_t id = (uint64_t)ids[at];
        size_t size = id < tokens.count ? string_size(&tokens, id) : 0;
        if (!size) return (bpe_result){BPE_UNKNOWN_TOKEN, total, at};
        if (size <= 16 && total + 16 <= capacity && tokens.offsets[id] + 16 <= stored)
            memcpy(bytes + total, string_bytes(&tokens, id), 16); /* A fixed size needs no call. */
        else if (total + size <= capacity)
            memcpy(bytes + total, string_bytes(&tokens, id), size);
        total += size;
    }
    return (bpe_result){BPE_OK, total, count};
}
